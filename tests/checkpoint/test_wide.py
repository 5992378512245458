import pytest
import torch

import quantkit
from quantkit.checkpoint import blocks, wide
from tests.support import UP, contents, plain_source, rewrite, saved_model


@pytest.mark.parametrize("scheme", ["int4-g32", "int4-pc-zp", "int8-pc", "int8-g128-zp"])
def test_slabs_give_the_bytes_of_whole_rows(tmp_path, monkeypatch, scheme):
    source = saved_model(tmp_path / "source", "gpt2")  # its weights are transposed
    plain = plain_source(tmp_path / "plain", experts=torch.randn(2, 7, 300))
    for folder, pattern in ((source, "*.mlp.*.weight"), (plain, "*")):
        whole, slabs = (tmp_path / f"{folder.name}-{way}" for way in ("whole", "slabs"))
        quantkit.quantize_checkpoint(folder, whole, overrides={pattern: scheme})
        expected = quantkit.verify(whole, folder, device="cpu").tensors
        with monkeypatch.context() as patch:
            patch.setattr(wide, "SLAB", 128)
            quantkit.quantize_checkpoint(folder, slabs, overrides={pattern: scheme})
            report = quantkit.verify(slabs, folder, device="cpu")
        assert contents(slabs) == contents(whole) and report.ok
        assert [t.max_error for t in report.tensors] == [t.max_error for t in expected]


def test_a_fault_in_a_later_slab_is_placed(tmp_path, monkeypatch):
    monkeypatch.setattr(wide, "SLAB", 128)
    quantkit.quantize_checkpoint(source := plain_source(tmp_path / "source"), tmp_path / "out", 8)
    rewrite(source / "model.safetensors", lambda t, _: t[UP][9, 150].add_(0.1))
    (fault,) = quantkit.verify(tmp_path / "out", source, device="cpu").faults
    assert "channel 9, input 150" in fault


def test_short_rows_count_with_their_padding():
    first = next(blocks.blocks((4_000_000, 1), False, torch.device("cpu")))
    assert (first.stop - first.start) * 128 <= 1 << 20
