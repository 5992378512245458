import pytest
import torch

import quantkit
from quantkit import ops
from quantkit.checkpoint import writer
from quantkit.quantization import writing
from quantkit.verification.kernels import kernel_faults
from tests.support import INDEX, SHARD, UP, flip_bit, plain_source, read_all, rewrite


@pytest.fixture
def source(tmp_path):
    return plain_source(tmp_path / "source")


@pytest.fixture
def checkpoint(source, tmp_path):
    quantkit.quantize_checkpoint(source, tmp_path / "out")
    return tmp_path / "out"


def only_fault(checkpoint, against=None):
    report = quantkit.verify(checkpoint, against, device="cpu")
    assert not report.ok
    (fault,) = report.faults
    return fault


def test_figures_match_float64(checkpoint, source, device):
    report = quantkit.verify(checkpoint, source, device=device)
    assert report.faults == [] and report.ok
    assert ("kernels" in report.checks) == (device == "cuda")
    assert report.tensors[0].relative_error > report.tensors[1].relative_error
    for found in report.tensors:
        dense = read_all(source)[found.name].double()
        error = quantkit.load_weights(checkpoint)[found.name].dequantize(torch.float32) - dense
        assert found.max_error == pytest.approx(error.abs().max().item(), rel=1e-5)
        assert found.relative_error == pytest.approx((error.norm() / dense.norm()).item(), rel=1e-5)
        sqnr = 10 * (dense.square().sum() / error.square().sum()).log10()
        assert found.sqnr_db == pytest.approx(sqnr.item(), rel=1e-5)


@pytest.mark.parametrize("name", [UP, UP + "_scale", "layers.0.norm.weight"])
def test_a_flipped_bit(checkpoint, name):
    flip_bit(checkpoint / SHARD, name)
    assert only_fault(checkpoint).startswith(f"{name} in {SHARD}")


def test_a_missing_shard(source, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_BYTES", 4000)
    quantkit.quantize_checkpoint(source, tmp_path / "out")
    shard = sorted((tmp_path / "out").glob("*.safetensors"))[1]
    shard.unlink()
    assert f"{shard.name} is missing" in only_fault(tmp_path / "out", source)


@pytest.mark.parametrize("file", [INDEX, "config.json", "tokenizer.json"])
def test_a_missing_file(checkpoint, file):
    (checkpoint / file).unlink()
    assert f"{file} is missing" in only_fault(checkpoint)


def test_a_missing_scale(checkpoint):
    rewrite(checkpoint / SHARD, lambda tensors, _: tensors.pop(UP + "_scale"))
    assert f"{UP}_scale is missing" in only_fault(checkpoint)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (UP, lambda w: w[[*range(68), 69, 68]], "channel 68"),
        (UP, lambda w: w * 1.25, "differs from its source"),
        (UP, lambda w: w.index_fill(0, torch.tensor(5), torch.nan), "channel 5"),
        (UP, lambda w: w.index_fill(0, torch.tensor(5), torch.inf), "channel 5"),
        (UP, lambda w: w[1:], "the source has BF16 [69, 200]"),
        ("layers.0.norm.weight", lambda w: w.nextafter(w + 1), "differs from its source"),
        ("extra", lambda _: torch.ones(1), "not in the checkpoint"),
    ],
)
def test_another_source(checkpoint, source, name, change, message):
    rewrite(source / "model.safetensors", lambda t, _: t.update({name: change(t.get(name))}))
    fault = only_fault(checkpoint, source)
    assert fault.startswith(name) and message in fault


def test_a_faulty_quantizer_cannot_vouch_for_itself(source, tmp_path, monkeypatch):
    def faulty(weight, *args, **kwargs):
        doubled = weight.clone()
        doubled[0] *= 1 + (len(weight) == 70)
        return right(doubled, *args, **kwargs)

    right = writing.round_channels
    monkeypatch.setattr(writing, "round_channels", faulty)
    quantkit.quantize_checkpoint(source, tmp_path / "out")
    assert quantkit.verify(tmp_path / "out", device="cpu").ok
    assert "channel 0" in only_fault(tmp_path / "out", source)


@pytest.mark.parametrize(("op", "word"), [("dequantize", "dequantization"), ("linear", "matmul")])
def test_a_kernel_that_is_wrong_in_one_place(monkeypatch, device, op, word):
    weight = quantkit.quantize(torch.randn(70, 200, device=device).half())
    assert kernel_faults("w", weight) == []
    right = getattr(ops, op)

    def wrong(*args):
        result = right(*args)
        result[-1, -1] += 1
        return result

    monkeypatch.setattr(ops, op, wrong)
    faults = kernel_faults("w", weight)
    assert len(faults) == 3 and all(word in fault for fault in faults)
