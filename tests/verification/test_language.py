from functools import partial

import pytest
import torch

import quantkit
from quantkit.calibration import sampling
from quantkit.calibration.options import Calibration
from quantkit.checkpoint.sources.source import open_source
from quantkit.decoding import fast_path
from quantkit.fusion import lowering
from quantkit.models.opening import as_model
from quantkit.models.skeleton import Skeleton
from quantkit.ops.linear import cpu
from quantkit.quality import divergence
from quantkit.verification import language
from tests.language import LENGTH, language_model, write_text

DOWN = "model.layers.0.mlp.down_proj.weight"


def quantized(folder, kind="Llama", dtype=torch.float32, change=None, **options):
    source = language_model(folder / "source", kind, dtype, change)
    quantkit.quantize_checkpoint(source, folder / "out", device="cpu", **options)
    return folder / "out", source


@pytest.mark.parametrize("kind", ["Llama", "Mamba", "GptOss"])
def test_quality_needs_no_text(tmp_path, device, kind):
    output, source = quantized(tmp_path, kind, torch.bfloat16, bits=8)
    report = quantkit.verify(output, source, quality=True, device=device)
    assert (report.faults, report.grade, report.advice) == ([], "sound", None)
    assert report.checks[-2:] == ["quality", "running"] and report.quality.kl > 0
    assert ("GPU" in " ".join(report.unchecked)) == (device == "cpu")


def test_its_text_is_not_that_of_calibration(tmp_path):
    output, _ = quantized(tmp_path)
    checkpoint, cpu = quantkit.load_weights(output), torch.device("cpu")
    opened = language.Weights.of_checkpoint(checkpoint, Skeleton.of(checkpoint.config()), cpu, "")
    check = language.LanguageCheck([opened], opened, set(), None, cpu)
    check.measure(False)
    seen = sampling.sample_windows(check.models[1], 64, LENGTH, Calibration(cpu)).tolist()
    assert not any(window in seen for window in check.windows.tolist())


def test_a_large_loss_is_graded_and_advised_on_but_fails_only_by_max_kl(tmp_path):
    output, source = quantized(
        tmp_path, change=lambda model: model.model.norm.weight.mul_(6), embeddings=8
    )
    report = quantkit.verify(output, source, quality=True, device="cpu")
    assert (report.ok, report.grade) == (True, "degraded")
    assert report.advice == f"quantkit quantize {source} OUTPUT --group-size 64 --embeddings 8"
    assert not quantkit.verify(output, source, quality=True, max_kl=0.1, device="cpu").ok


def test_advice_is_int8_throughout_where_dense_tables_make_that_as_small(tmp_path):
    source = language_model(
        tmp_path / "source", vocab_size=4000, change=lambda model: model.model.norm.weight.mul_(6)
    )
    quantkit.quantize_checkpoint(source, output := tmp_path / "out", device="cpu")
    report = quantkit.verify(output, source, quality=True, device="cpu")
    assert report.advice.endswith("OUTPUT --bits 8 --embeddings 8")


@pytest.mark.parametrize("embeddings", [None, 4])
def test_a_share_estimates_what_keeping_that_weight_at_int8_saves(tmp_path, embeddings):
    def outliers(model):
        model.get_parameter(DOWN)[:, ::32] *= 5

    output, source = quantized(tmp_path, change=outliers, embeddings=embeddings)
    write_text(file := tmp_path / "text.txt", 8 * 32)
    report = quantkit.verify(output, source, text=file, report=tmp_path / "a.html", device="cpu")
    top = sorted(report.tensors, key=lambda tensor: -tensor.loss_share)[:3]
    assert DOWN in [tensor.name for tensor in top]
    assert f"--set {DOWN}=int8" in (tmp_path / "a.html").read_text()
    options = dict(embeddings=embeddings, overrides={tensor.name: "int8" for tensor in top})
    quantkit.quantize_checkpoint(source, output, overwrite=True, **options)
    kl = quantkit.verify(output, source, text=file, device="cpu").quality.kl
    assert kl < report.quality.kl / 2
    assert 1 - kl / report.quality.kl == pytest.approx(sum(t.loss_share for t in top), rel=0.3)


@pytest.mark.parametrize(("rows", "words"), [(1, "in decode steps"), (16, "over a prompt")])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_fault_in_one_of_the_matmul_kernels(tmp_path, monkeypatch, dtype, rows, words):
    output, source = quantized(tmp_path, dtype=dtype)

    def wrong(right, x, *args):
        return right(x, *args) * (1.1 if x.shape[-2] == rows else 1)

    monkeypatch.setattr(cpu, "linear", partial(wrong, cpu.linear))
    assert words in quantkit.verify(output, source, quality=True, device="cpu").faults[0]


@pytest.mark.filterwarnings("ignore:quantkit")
@pytest.mark.parametrize(("factor", "words"), [(1.08, "in decode steps"), (2, "the fused step")])
def test_a_fault_in_the_fusion(tmp_path, monkeypatch, factor, words):
    output, source = quantized(tmp_path, dtype=torch.bfloat16)
    monkeypatch.setattr(fast_path, "is_fast", lambda _: True)  # a CPU runs the ops' references
    assert quantkit.verify(output, source, quality=True, device="cpu").ok
    if factor < 2:  # as if the fast path's own comparison had missed it
        monkeypatch.setattr("quantkit.decoding.decoder._distance", lambda *_: 0)
    wrong = lowering.Primitive("", lambda a, b: a + b * factor)
    monkeypatch.setitem(lowering.PRIMITIVES, "add", wrong)
    assert words in quantkit.verify(output, source, quality=True, device="cpu").faults[0]


@pytest.mark.filterwarnings("ignore:quantkit")
def test_compute_measures_what_the_loaded_model_loses_on_a_long_prompt(tmp_path, fast):
    dtype = torch.float32 if fast == "cpu" else torch.float16
    output, source = quantized(tmp_path, dtype=dtype, embeddings=4)
    quantkit.convert(output, dense := tmp_path / "dense")
    text, place = tmp_path / "text.txt", torch.device(fast)
    write_text(text)
    foretold = quantkit.verify(output, dense, text=text, compute="fp8", device=place).quality.kl
    original = language.Weights.of_source(as_model(open_source(dense)), torch.device("cpu"), "")
    check = language.LanguageCheck([original], None, set(), text, place)
    with torch.no_grad():
        plain, rounded = (
            quantkit.load(output, fast, compute=compute)(check.windows).logits[:, :-1].float()
            for compute in (None, "fp8")
        )
    assert foretold > 0
    assert divergence(plain, rounded).mean().item() == pytest.approx(foretold, rel=0.1)
    report = quantkit.verify(output, source, text=text, compute="fp8", device=fast)
    assert report.ok and report.quality.kl != quantkit.verify(output, source, text=text).quality.kl
    with pytest.raises(quantkit.QuantkitError, match="add --quality"):
        quantkit.verify(output, compute="fp8")
