"""Imports point down the table of docs/extending.md."""

import re
from pathlib import Path

import pytest

import quantkit

PACKAGE = Path(quantkit.__file__).parent
TOP_DOWN = [
    *("cli", "verification", "generation", "hf", "vllm", "quantization", "formats", "calibration"),
    *("running", "decoding", "fusion", "models", "nn", "checkpoint", "methods", "ops", "runtime"),
    *("csrc", "schemes"),
]


def imports(paths):
    """The folders and top-level modules of quantkit that these files import."""
    text = "".join(path.read_text(encoding="utf-8") for path in paths)
    found = re.findall(r"from quantkit(?:\.(\w+)[\w.]* import| import ([\w, ]+))", text)
    return {name for module, names in found for name in re.findall(r"\w+", module or names)}


def test_every_folder_has_a_place():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} <= set(TOP_DOWN)


@pytest.mark.parametrize("folder", TOP_DOWN)
def test_a_folder_imports_only_those_below_it(folder):
    barred = {*TOP_DOWN[: TOP_DOWN.index(folder)], "cli", "vllm"} - {folder}
    assert not imports((PACKAGE / folder).rglob("*.py")) & barred


def test_plain_data_imports_no_folder():
    modules = [path for path in PACKAGE.glob("*.py") if not path.name.startswith("_")]
    weight = PACKAGE / "weight.py"
    assert not imports(set(modules) - {weight}) & set(TOP_DOWN)
    # The one upward import: the public methods `to_paddle` and `from_paddle` make it when called.
    assert imports([weight]) & set(TOP_DOWN) == {"schemes", "formats"}
    upward = re.findall(r".*quantkit\.formats.*", weight.read_text(encoding="utf-8"))
    assert upward == ["        from quantkit.formats import paddle"] * 2
