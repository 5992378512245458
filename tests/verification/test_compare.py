import json
import math
from dataclasses import asdict
from html.parser import HTMLParser

import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from typer.testing import CliRunner

import quantkit
from quantkit import Candidate, Quality, QuantkitError
from quantkit.cli.commands import app
from quantkit.running.causal import CausalRunner
from quantkit.verification import language
from tests.language import LENGTH, language_model, write_text
from tests.support import flip_bit, saved_model

MARKUP = '<img src=x onerror="alert(1)">&'


def quantized(source, folder, **options):
    quantkit.quantize_checkpoint(source, folder, device="cpu", method="rtn", **options)
    return folder


@pytest.fixture
def tries(tmp_path):
    source = language_model(tmp_path / "source")
    four, eight = quantized(source, tmp_path / MARKUP), quantized(source, tmp_path / "8", bits=8)
    return source, four, eight


@pytest.mark.parametrize("memory", [0, 1 << 40])
def test_scores_are_those_of_the_dense_exports(tries, tmp_path, device, memory, monkeypatch):
    monkeypatch.setattr(language, "free_bytes", lambda device: memory)
    source, *ours = tries
    quantkit.convert(ours[0], theirs := tmp_path / "theirs", "compressed-tensors")
    write_text(text := tmp_path / "text.txt", 16 * LENGTH)
    found = quantkit.compare(source, [*ours, theirs], text=text, device=device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    ids = tokenizer.encode(text.read_text(), add_special_tokens=False)
    ids = torch.tensor(ids[: 16 * LENGTH]).view(16, LENGTH)

    def predictions(folder):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64)
        return model(ids).logits[:, :-1].detach().log_softmax(-1)

    p = predictions(source)
    for checkpoint, row in zip([*ours, ours[0]], found.checkpoints, strict=True):
        quantkit.convert(checkpoint, tmp_path / "dense", "dense", overwrite=True)
        q = predictions(tmp_path / "dense")
        assert row.quality.kl == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), rel=0.01)
        loss = -q.gather(2, ids[:, 1:, None]).mean()
        assert row.quality.perplexity == pytest.approx(math.exp(loss), rel=1e-3)
        assert row.speed > 0 and row.stored_bytes < found.original.stored_bytes


def test_the_original_runs_once(tries, monkeypatch):
    runs, advance = [], CausalRunner.advance

    def counted(self, index, *rest):
        runs.append((self.weights.folder, index))
        return advance(self, index, *rest)

    monkeypatch.setattr(CausalRunner, "advance", counted)
    write_text(text := tries[0].parent / "text.txt", 16 * LENGTH)
    quantkit.compare(tries[0], tries[1:], text=text, device="cpu")
    assert len(runs) == len(set(runs)) and {folder for folder, _ in runs} == set(tries)


@pytest.mark.parametrize("kind", ["bert", "t5"])
def test_other_kinds_of_model_get_verifys_figures(kind, tmp_path):
    source = saved_model(tmp_path / "source", kind)
    both = [quantized(source, tmp_path / str(bits), bits=bits) for bits in (4, 8)]
    found = quantkit.compare(source, both, report=tmp_path / "page.html", device="cpu")
    alone = quantkit.verify(both[1], source, quality=True, device="cpu")
    assert asdict(found.checkpoints[1].quality) == pytest.approx(asdict(alone.quality))
    assert found.checkpoints[0].loss()[1] > found.checkpoints[1].loss()[1]
    assert found.speed_unit == "inputs/s" and found.checkpoints[0].speed > 0


def test_one_is_beaten_only_on_every_count():
    def candidate(size=100, kl=0.1, top1=0.9, speed=50):
        return Candidate("", size, 4, Quality(9, 10.0, kl=kl, top1=top1), speed=speed)

    assert candidate(kl=0.05).beats(candidate()) and candidate(size=99, speed=48).beats(candidate())
    assert candidate(speed=60).beats(candidate()) and not candidate(speed=52).beats(candidate())
    assert candidate(size=100.1, kl=0.05).beats(candidate())
    for worse in (dict(size=101), dict(top1=0.8), dict(speed=40)):
        assert not candidate(kl=0.05, **worse).beats(candidate())


def test_the_command_prints_json_and_writes_a_page_and_cards(tries, tmp_path):
    page, card = tmp_path / "page.html", tries[1] / "README.md"
    assert f"load({json.dumps(MARKUP)})" in (before := ModelCard.load(card).text)
    flags = ["--json", "--card", "--report", page, "--device", "cpu"]
    result = CliRunner().invoke(app, list(map(str, ["compare", *tries, *flags])))
    rows = json.loads(result.stdout)["checkpoints"]
    assert [row["name"] for row in rows] == list(map(str, tries[1:]))
    assert len(rows[0]["replies"]) == 3
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed(page.read_text())
    assert "img" not in tags and tags.count("circle") == 2 and f"1. {tries[1]}" in texts
    after = ModelCard.load(card)
    scores = {result.metric_type: result.metric_value for result in after.data.eval_results}
    assert scores["kl"] == pytest.approx(rows[0]["quality"]["kl"], rel=1e-3)
    assert after.text == before and quantkit.verify(tries[1], device="cpu").ok
    quantized(tries[0], tries[1], bits=8, overwrite=True)
    assert not ModelCard.load(card).data.eval_results


def test_bad_input_is_named(tries, tmp_path):
    source, four, eight = tries
    with pytest.raises(QuantkitError, match="a list"):
        quantkit.compare(source, four)
    with pytest.raises(QuantkitError, match="quantiz"):
        quantkit.compare(source, [source])
    with pytest.raises(QuantkitError, match="vocabulary"):
        quantkit.compare(language_model(tmp_path / "other", vocab_size=4000), [four])
    flip_bit(next(eight.glob("*.safetensors")), "model.norm.weight")
    with pytest.raises(QuantkitError, match="damaged"):
        quantkit.compare(source, [four, eight])


def test_a_card_keeps_its_own_results_and_letters(tries, tmp_path):
    source, four, _ = tries
    write_text(text := tmp_path / "text.txt")
    (card := four / "README.md").write_bytes(legacy := "café".encode("cp1252"))
    with pytest.raises(QuantkitError, match="not UTF-8"):
        quantkit.compare(source, [four], text=text, card=True, device="cpu")
    assert card.read_bytes() == legacy
    theirs = "{task: {type: t}, dataset: {name: M, type: mmlu}, metrics: [{type: acc, value: 1}]}"
    card.write_text(f"---\nmodel-index: [{{name: m, results: [{theirs}]}}]\n---\n")
    for _ in range(2):
        quantkit.compare(source, [four], text=text, card=True, device="cpu")
    metrics = [result.metric_type for result in ModelCard.load(card).data.eval_results]
    assert metrics.count("acc") == metrics.count("kl") == 1


def test_a_folder_counts_once_and_another_original_is_named(tries, tmp_path):
    write_text(text := tmp_path / "text.txt")
    other = language_model(tmp_path / "other", num_hidden_layers=1)
    found = quantkit.compare(other, [tries[2], f"{tries[2]}/"], text=text, device="cpu")
    assert len(found.checkpoints) == 1 and "num_hidden_layers differs" in found.notes[-1]
