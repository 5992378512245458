from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from quantkit.errors import QuantkitError
from quantkit.methods.quantize import quantize
from quantkit.schemes import Scheme
from quantkit.weight import QuantizedWeight

PADDLE = load_file(Path(__file__).parent / "data" / "paddle_public.safetensors")


@pytest.mark.parametrize("case", sorted({key.split("/")[0] for key in PADDLE}))
def test_absmax_gives_real_paddle_bytes(case, device):
    source, qweight, scale = (
        PADDLE[f"{case}/{part}"].to(device) for part in ("weight", "qweight", "scale")
    )
    bits, group, _, arch, *tag = case.split("-")
    bits, group, arch = int(bits[3:]), -1 if group == "pc" else int(group[1:]), int(arch[2:])
    ours = quantize(source.t(), bits, group, "absmax")
    theirs = QuantizedWeight.from_paddle(qweight, scale, bits, group, arch)
    our_bytes, our_scale = ours.to_paddle(arch)
    assert torch.equal(our_scale.view(torch.int16), scale.view(torch.int16))
    assert torch.equal(ours.dequantize(), theirs.dequantize())
    assert torch.equal(theirs.to_paddle(arch)[0], qweight)
    if tag != ["zeros"]:
        assert torch.equal(our_bytes, qweight)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((16, 80), {}, "multiple of 16 and K of 64"),
        ((16, 64), {"zero_point": True}, "no zero points"),
        ((16, 64), {"group_size": 32}, "groups of 32"),
    ],
)
def test_what_paddle_cannot_hold_is_refused(shape, options, message):
    with pytest.raises(QuantkitError, match=message):
        quantize(torch.randn(shape), **options).to_paddle()


def test_paddle_bytes_with_the_wrong_options_are_refused():
    qweight, scale = quantize(torch.randn(32, 256), 4, 64).to_paddle()
    with pytest.raises(QuantkitError, match="check bits and group_size"):
        QuantizedWeight.from_paddle(qweight, scale, 4, 128)


@pytest.mark.parametrize("bits", [4, 8])
def test_views_and_joins_keep_the_values(bits):
    w = quantize(torch.randn(3, 13, 100), bits, 32, zero_point=True)
    dense, first = w.dequantize(), w.expert(1)
    ids = torch.tensor([[12, 0], [5, 5]])
    assert torch.equal(w.rows(4, 99).dequantize(), dense[:, 4:])
    assert torch.equal(first.lookup(ids), dense[1][ids])
    assert first.lookup(ids[:0]).shape == (0, 2, 100)
    assert torch.equal(QuantizedWeight.cat([first, first]).dequantize(), dense[1].repeat(2, 1))


def test_parts_that_disagree_are_refused():
    w = quantize(torch.randn(8, 256))
    with pytest.raises(QuantkitError, match=r"scales .* must be \[8, 4\]"):
        QuantizedWeight(w.qweight, w.scales, None, w.shape, Scheme.of(4, 64))
    with pytest.raises(QuantkitError, match="needs zero points"):
        QuantizedWeight(w.qweight, w.scales, None, w.shape, Scheme.of(4, 128, True))
