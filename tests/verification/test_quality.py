import math
from html.parser import HTMLParser

import pytest
import torch

import quantkit
from quantkit import QuantkitError
from quantkit.calibration import results as calibrated
from quantkit.methods.gptq import Rounded
from tests.language import LENGTH, dense_copy, language_model, log_probs, write_text
from tests.support import SHARD, flip_bit, plain_source, rewrite

DOWN = "model.layers.1.mlp.down_proj.weight"


def prepare(folder, kind="Llama", method="rtn", dtype=torch.bfloat16):
    source, text, output = folder / "source", folder / "text.txt", folder / "out"
    language_model(source, kind, dtype)
    ids = write_text(text)
    options = dict(method=method, calibration=text if method == "gptq" else None)
    quantkit.quantize_checkpoint(source, output, embeddings=8, device="cpu", **options)
    return output, source, text, ids[: 16 * LENGTH].view(16, LENGTH)


@pytest.mark.parametrize("kind", ["Llama", "GPT2", "Gemma2", "Mixtral"])
def test_figures_are_those_of_the_dense_models(kind, tmp_path, device):
    output, source, text, windows = prepare(tmp_path, kind)
    p, q = log_probs(source, windows), log_probs(dense_copy(output), windows)
    report = quantkit.verify(output, source, text=text, device=device)
    quality = report.quality
    assert report.ok and quality.tokens == 16 * (LENGTH - 1)
    for ours, scores in ((quality.original_perplexity, p), (quality.perplexity, q)):
        assert ours == pytest.approx(math.exp(-scores.gather(2, windows[:, 1:, None]).mean()), 1e-4)
    assert quality.kl == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), 1e-3)
    agreement = (p.argmax(-1) == q.argmax(-1)).double().mean().item()
    assert quality.top1 == pytest.approx(agreement, abs=3e-3)


def test_max_kl_is_a_gate(tmp_path):
    output, source, text, _ = prepare(tmp_path)
    alone = quantkit.verify(output, text=text).quality
    both = quantkit.verify(output, source, text=text).quality
    assert alone.kl is None and alone.perplexity == both.perplexity
    assert quantkit.verify(output, source, text=text, max_kl=both.kl * 1.01).ok
    (fault,) = quantkit.verify(output, source, text=text, max_kl=both.kl * 0.99).faults
    assert "above the limit" in fault
    for options, message in (
        (dict(text=text, max_kl=1), "pass --against and --text"),
        (dict(against=source, text=text, max_kl=math.nan), "number from 0 up"),
        (dict(text=tmp_path / "lost.txt"), "no text file"),
        (dict(report=output / SHARD), r"end its name in \.html"),
        (dict(report=tmp_path / "lost" / "a.html"), "folder that exists"),
    ):
        with pytest.raises(QuantkitError, match=message):
            quantkit.verify(output, **options)
    flip_bit(output / SHARD, DOWN)
    report = quantkit.verify(output, source, text=text, max_kl=9)
    assert not report.ok and report.quality is None


@pytest.mark.parametrize("factor", [1.02, -1, math.nan])
def test_calibrated_weights_fail_against_another_source(factor, tmp_path, device):
    output, source, _, _ = prepare(tmp_path, method="gptq")
    assert quantkit.verify(output, source, device=device).ok
    rewrite(source / "model.safetensors", lambda tensors, _: tensors[DOWN].mul_(factor))
    report = quantkit.verify(output, source, device=device)
    assert [fault.split()[0] for fault in report.faults] == [DOWN]
    assert report.tensors[0].name == DOWN and not report.tensors[0].within_bound


def test_misplaced_channels_fail_though_record_and_checksums_agree(tmp_path, monkeypatch):
    channels = calibrated.Results._channels

    def swapped(self, name):
        parts = channels(self, name)
        return Rounded(*(torch.cat([p[:2].flip(0), p[2:]]) if name == DOWN else p for p in parts))

    monkeypatch.setattr(calibrated.Results, "_channels", swapped)
    output, source, _, _ = prepare(tmp_path, method="gptq")
    (fault,) = quantkit.verify(output, source).faults
    assert fault.startswith(DOWN) and "channel 0, where gptq allows" in fault


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.texts.append(data)


def test_the_page_holds_the_verdict_the_map_and_the_quality(tmp_path):
    output, source, text, _ = prepare(tmp_path)
    path = tmp_path / "report.html"
    report = quantkit.verify(output, source, text=text, max_kl=0, report=path)
    page = Page(path)
    assert {"FAILED", report.faults[0], f"{report.quality.top1:.1%}"} <= set(page.texts)
    titles = {value for name, value in page.attributes if name == "title"}
    assert titles == {f"{tensor.name}, {tensor.scheme}" for tensor in report.tensors}
    assert not {name for name, _ in page.attributes} & {"src", "href"}


def test_names_stay_text_on_the_page(tmp_path):
    name = '<script>a()</script>.0."><img src=x>&amp;.weight'
    source = plain_source(tmp_path / "source", **{name: torch.randn(8, 64)})
    quantkit.quantize_checkpoint(source, output := tmp_path / "<i>out")
    flip_bit(output / SHARD, name)
    quantkit.verify(output, source, report=(path := tmp_path / "report.html"))
    page = Page(path)
    assert name in page.texts and not page.tags & {"script", "img", "i"}


def test_an_imported_checkpoint_is_gated_by_its_predictions(tmp_path):
    source, text = language_model(tmp_path / "source"), tmp_path / "text.txt"
    write_text(text)
    ours, theirs, imported = (tmp_path / name for name in ("ours", "theirs", "imported"))
    quantkit.quantize_checkpoint(source, ours, dtype="float16", device="cpu")
    quantkit.convert(ours, theirs, "compressed-tensors")
    quantkit.convert(theirs, imported, "quantkit")
    kl = quantkit.verify(ours, source, text=text).quality.kl
    report = quantkit.verify(imported, source, text=text, max_kl=kl * 1.05)
    assert report.ok and "source" not in report.checks
    assert not quantkit.verify(imported, source, text=text, max_kl=kl * 0.95).ok
    with pytest.raises(QuantkitError, match="add --text"):
        quantkit.verify(imported, source)
    with pytest.raises(QuantkitError, match="another vocabulary"):
        quantkit.verify(imported, language_model(tmp_path / "other", vocab_size=200), text=text)


def test_a_text_of_a_few_words_gives_a_warning(tmp_path):
    output, _, text, _ = prepare(tmp_path)
    write_text(text, 3)
    with pytest.warns(UserWarning, match="only 3 tokens"):
        assert quantkit.verify(output, text=text).quality.tokens == 2
