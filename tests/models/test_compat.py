"""The private names of transformers and PEFT are all in compat.py, and all still exist."""

import ast
import re
from functools import cache
from pathlib import Path

import peft
import pytest
import torch
import transformers

import quantkit

PACKAGE = Path(quantkit.__file__).parent
COMPAT = PACKAGE / "models" / "compat.py"
DOCUMENTED_MODULES = {
    "peft",
    "transformers",
    "transformers.cache_utils",
    "transformers.generation.streamers",
    "transformers.masking_utils",
    "transformers.pytorch_utils",
    "transformers.quantizers",
    "transformers.quantizers.auto",
    "transformers.quantizers.base",
    "transformers.utils",
    "transformers.utils.quantization_config",
}
OTHERS = [path for path in sorted(PACKAGE.rglob("*.py")) if path != COMPAT]


@cache
def their_private_names():
    """Attributes, in the code that all models share."""
    folders = "", "integrations/", "generation/", "quantizers/", "tuners/", "tuners/lora/", "utils/"
    roots = [Path(library.__file__).parent for library in (transformers, peft)]
    files = [path for root in roots for folder in folders for path in root.glob(f"{folder}*.py")]
    text = "".join(path.read_text(encoding="utf-8") for path in files)
    return set(re.findall(r"(?:\.|def )(_[a-z]\w*)", text))


def private_names(path):
    """Those that a module reads or sets on other objects, as attributes or by a string."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        name = node.value if isinstance(node, ast.Constant) else None
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "super()"):
            name = node.attr
        if isinstance(name, str) and re.fullmatch(r"_[a-z]\w*", name):
            yield name


def test_every_private_name_still_exists():
    import quantkit.models.compat  # noqa: F401 - its imports fail by themselves

    models = Path(transformers.__file__).parent / "models"
    of_models = (models / "llama4" / "modeling_llama4.py").read_text(encoding="utf-8")
    in_some_releases = {"_apply_post_expert_norm", "_commit_hash"}  # used only where they exist
    used = set(private_names(COMPAT)) - in_some_releases
    assert len(used) > 5
    assert [n for n in used - their_private_names() if n not in of_models] == []


@pytest.mark.parametrize("path", OTHERS, ids=lambda path: str(path.relative_to(PACKAGE)))
def test_no_other_module_uses_one(path):
    torchs = {*dir(torch.nn.Module()), *dir(torch.Tensor), *dir(torch)}
    not_attributes = {"_scale", "_asdict", "_replace", "_fields", "_getframe"}  # ours and Python's
    not_attributes.add("_class_name")  # a field of diffusers' config.json
    if path.name != "compat.py":
        assert not set(private_names(path)) & their_private_names() - torchs - not_attributes
    imported = re.findall(
        r"^ *(?:from|import) ((?:transformers|peft)[\w.]*)", path.read_text(), re.M
    )
    assert set(imported) <= DOCUMENTED_MODULES
