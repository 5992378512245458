"""docs/recipes.md, run as printed with the real libraries. Tiny models stand in for downloads."""

import copy
import json
import re
import shlex

import pytest
import torch
import transformers
from typer.testing import CliRunner

import quantkit
from quantkit.cli import app
from tests import zoo
from tests.language import dense_copy, language_model
from tests.test_manual import MODEL, ROOT

pytestmark = pytest.mark.filterwarnings("ignore")
MODEL_INT4 = "build/smol-int4"
PAGE = (ROOT / "docs" / "recipes.md").read_text(encoding="utf-8")
SECTIONS = dict(re.findall(r"^## (.*?)\n(.*?)(?=^## |\Z)", PAGE, re.MULTILINE | re.DOTALL))


@pytest.fixture(autouse=True)
def in_a_folder_with_the_readmes_checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    language_model(tmp_path / MODEL, max_position_embeddings=1024)
    quantkit.quantize_checkpoint(MODEL, "build/smol-int4", group_size=64)


def run(section, stdin="w1 w2\nw3\n"):
    """The names that its code leaves, and under "printed" what each command printed."""
    names = {"printed": []}
    for language, code in re.findall(r"```(\w+)\n(.*?)```", SECTIONS[section], re.DOTALL):
        if language == "python":
            exec(code, names)
            continue
        for line in code.splitlines():
            arguments = shlex.split(line.rpartition("| ")[2])[1:]
            result = CliRunner().invoke(app, arguments, stdin, catch_exceptions=False)
            assert result.exit_code == 0, result.output
            names["printed"].append(result.output)
    return names


def test_every_recipe_has_a_test():
    source = (ROOT / "tests" / "test_recipes.py").read_text(encoding="utf-8")
    assert set(re.findall(r'run\("(.*?)"\)', source)) >= SECTIONS.keys()


def test_quantize_while_loading():
    run("Quantize while loading")
    assert quantkit.verify("build/saved-int4", MODEL).ok


def test_fine_tune():
    names = run("Fine-tune, merge, ship")
    ids, models = names["ids"], [quantkit.load(name) for name in ("build/tuned", MODEL_INT4)]
    tuned, before = (model(ids, labels=ids).loss for model in models)
    assert tuned < before - 0.5 and names["classifier"].score.out_features == 3


def test_hugging_face():
    assert run("Hugging Face")["model"].config._attn_implementation == "eager"


def test_evaluate(tmp_path, monkeypatch):
    """A local task takes the place of the download."""
    lm_eval = pytest.importorskip("lm_eval")
    rows = [dict(q=f"w{n} w{n + 1}", a=["w7", "w8 w9"], gold=n % 2) for n in range(8)]
    (tmp_path / "task.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = dict(task="local", dataset_path="json", test_split="train", doc_to_target="gold")
    task |= dict(output_type="multiple_choice", doc_to_text="{{q}}", doc_to_choice="{{a}}")
    task["dataset_kwargs"] = dict(data_files="task.jsonl", cache_dir=str(tmp_path / "cache"))
    task["metric_list"] = [dict(metric="acc")]
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    evaluate = lm_eval.simple_evaluate

    def evaluate_locally(model, arguments, _, **options):
        manager = lm_eval.tasks.TaskManager(include_defaults=False)
        return evaluate(model, arguments, [dict(task)], task_manager=manager, **options)

    monkeypatch.setattr(lm_eval, "simple_evaluate", evaluate_locally)
    ours = run("Evaluate")["results"]
    theirs = evaluate_locally(
        "hf", f"pretrained={dense_copy(tmp_path / MODEL_INT4)}", None, device="cpu"
    )
    scores = [
        [float(a[0][0]) for row in r["samples"]["local"] for a in row["resps"]]
        for r in (ours, theirs)
    ]
    assert len(scores[0]) == 16 and scores[0] == pytest.approx(scores[1], abs=1e-3)


def test_embed(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    modules = library.sentence_transformer.modules
    zoo.build("BertForMaskedLM").bert.save_pretrained("bert")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, pad_token="<end>")
    tokenizer.save_pretrained("bert")
    parts = [modules.Transformer("bert"), modules.Pooling(96, "cls"), modules.Dense(96, 8)]
    original = library.SentenceTransformer(modules=parts)
    original.save("sentence-transformers/all-MiniLM-L6-v2", create_model_card=False)
    found = torch.from_numpy(run("Embed")["embeddings"])
    expected = torch.from_numpy(original.encode(["A cat sleeps.", "A dog barks."]))
    assert 0 < (found - expected).norm() < 0.01 * expected.norm()


def test_any_module():
    pytest.importorskip("diffusers")
    names = run("Any module")
    torch.manual_seed(0)
    dense = names["build"]()
    quantkit.save(packed := quantkit.quantize_model(copy.deepcopy(dense), 8), "again")
    with torch.device("meta"):
        skeleton = names["build"]()
    inputs = torch.randn(1, 4, 8, 8), torch.tensor([500]), torch.tensor([7])
    found = quantkit.load_into(skeleton, "again", "cpu")(*inputs).sample
    assert torch.equal(found, packed(*inputs).sample)
    assert 0 < (found - dense(*inputs).sample).norm() < 0.02 * found.norm()


def test_chat():
    chat, once = run("Chat")["printed"]
    assert (chat.count("stopped by"), once.count("stopped by")) == (2, 1)
