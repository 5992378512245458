import pytest
import torch

from quantkit import QuantizedWeight, ops, quantize
from quantkit.errors import QuantkitError
from quantkit.schemes import GROUP_SIZES, Scheme
from quantkit.weight import FLOAT_DTYPES


def same_bits(a, b):
    return a.shape == b.shape and torch.equal(a.cpu().view(torch.uint8), b.cpu().view(torch.uint8))


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("group_size", GROUP_SIZES)
@pytest.mark.parametrize("zero_point", [False, True])
def test_every_scheme_equals_float64_bit_for_bit(bits, group_size, zero_point, device):
    scheme = Scheme.of(bits, group_size, zero_point)
    shapes = [(80, 576), (1, 1), (37, 203)]  # a short group; the least; N and K off every tile
    for index, (n, k) in enumerate(shapes):
        codes = torch.randint(2**bits, (n, k), dtype=torch.uint8)
        scales = torch.randn(n, scheme.groups(k)) * torch.logspace(-7, 1, n)[:, None]
        scales = scales.to(FLOAT_DTYPES[(index + bits + zero_point) % 3])
        zeros = torch.randint(2**bits, scales.shape, dtype=torch.uint8) if zero_point else None
        group = torch.arange(k) // scheme.group_width(k)
        centered = codes.double() - (zeros[:, group] if zero_point else 2 ** (bits - 1))
        expected = (centered * scales[:, group].double()).float()
        w = QuantizedWeight.from_codes(codes, scales, zeros, scheme).to(device)
        for dtype in FLOAT_DTYPES:
            assert same_bits(ops.dequantize(w, dtype), expected.to(dtype))


def test_experts_and_strided_or_misaligned_parts(device):
    w = quantize(torch.randn(3, 10, 256, device=device), zero_point=True)
    shifted = torch.cat([w.qweight.new_zeros(1), w.qweight.flatten()])[1:].view_as(w.qweight)
    scales, zeros = (t.mT.contiguous().mT for t in (w.scales, w.zeros))
    odd = QuantizedWeight(shifted, scales, zeros, w.shape, w.scheme)
    assert same_bits(ops.dequantize(odd), w.dequantize())


def test_it_compiles_as_one_graph(device):
    w = quantize(torch.randn(16, 128, device=device))
    compiled = torch.compile(
        lambda: ops.dequantize(w, torch.float16), fullgraph=True, backend="aot_eager"
    )
    assert same_bits(compiled(), w.dequantize(torch.float16))


def test_other_dtypes_are_refused():
    with pytest.raises(QuantkitError, match=r"not torch\.int8"):
        ops.dequantize(quantize(torch.randn(4, 64)), torch.int8)


@pytest.mark.gpu
def test_offsets_past_2_to_the_32():
    part = quantize(torch.randn(1028, 65536, device="cuda", dtype=torch.bfloat16), 8, 128)
    w = QuantizedWeight.cat([part] * 64)
    assert w.qweight.numel() > 2**32
    assert torch.equal(ops.dequantize(w)[-1028:], part.dequantize())
    for m in (1, 32):
        x = torch.randn(m, 65536, device="cuda", dtype=torch.bfloat16) / 256
        expected = (x.double() @ part.dequantize().double().t()).to(x.dtype)
        torch.testing.assert_close(ops.linear(x, w)[:, -1028:], expected, atol=1e-3, rtol=1e-2)
