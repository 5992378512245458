"""The manual's examples, run as printed. A tiny local model takes the place of the download."""

import re
import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

from quantkit.cli import app
from tests.language import language_model

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def run_commands(page):
    """Those that name the example checkpoint, and how many they were."""
    lines = re.split(r"\n| && ", "".join(blocks(page, "sh")))
    commands = [shlex.split(line) for line in lines if "build/smol-int4" in line]
    for program, *arguments in commands:
        assert Path(program).name == "quantkit"
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
    return len(commands)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["README", "api", "generation", "ecosystem"])
def test_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    language_model(tmp_path / MODEL, max_position_embeddings=512)
    assert run_commands(PAGES[0]) >= 2
    page = next(page for page in PAGES if page.stem == name)
    if page != PAGES[0]:
        run_commands(page)
    # The recipes for other runtimes have tests of their own.
    examples = [code for code in blocks(page, "python") if not re.search("paddle|onnx", code)]
    assert examples
    for code in examples:
        exec(code, {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", prose):
        target = page.parent / file if file else page
        assert target.is_file()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]
