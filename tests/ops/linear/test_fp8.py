"""`compute="fp8"` against float64, with e4m3 worked out from its definition."""

import pytest
import torch
import torch.nn.functional as F

import quantkit
from quantkit import ops
from quantkit.errors import warn_once
from quantkit.ops.linear import cuda, tiles
from quantkit.ops.linear.op import gated_linear

pytestmark = pytest.mark.filterwarnings("ignore:quantkit. on a CPU")
M = 256


def in_e4m3(x):
    """Three bits after the leading one, down to steps of 2^-9. Ties go to even."""
    largest = x.abs().amax(-1, keepdim=True).float()
    scaled = (x * (torch.full_like(largest, 448) / largest)).double()
    step = (scaled.abs().log2().floor().clamp(min=-6) - 3).exp2()
    return (scaled / step).round() * step * largest / 448


def product(x, w, bias=None):
    y = in_e4m3(x) @ w.dequantize(torch.float32).double().t()
    return y if bias is None else y + bias


def error(found, expected):
    return ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).max()


def weight(n, k, device, dtype=torch.bfloat16, **scheme):
    spread = torch.rand(n, 1) + torch.rand(k // 64 + 1).repeat_interleave(64)[:k]
    return quantkit.quantize((torch.randn(n, k) * spread / 30).to(device, dtype), **scheme)


@pytest.mark.parametrize(
    ("m", "n", "k", "dtype", "scheme"),
    [
        (M, 256, 1024, torch.bfloat16, {}),
        (M + 77, 1001, 203, torch.float16, dict(zero_point=True)),
        (2049, 576, 576, torch.bfloat16, dict(group_size=64)),
        (M, 64, 17000, torch.float16, dict(group_size=-1, zero_point=True)),
    ],
)
def test_it_multiplies_the_rounded_rows_by_the_exact_weights(device, m, n, k, dtype, scheme):
    w, bias = weight(n, k, device, dtype, **scheme), torch.randn(n).to(device, dtype)
    x = (torch.randn(1, m, k + 3) * torch.rand(m, 1) * 9).to(device, dtype)[..., 3:]
    y = ops.linear(x, w, bias, "gelu", compute="fp8")
    assert y.dtype == dtype and error(y, F.gelu(product(x, w, bias))) < 0.005
    assert torch.equal(y, ops.linear(x, w, bias, "gelu", compute="fp8"))


@pytest.mark.gpu
@pytest.mark.parametrize("index", range(2 * len(tiles.FP8_COSTS)))
def test_every_tile(index, monkeypatch):
    def choose(m, layer, gpu):
        return list(tiles.fp8_tiles(layer, gpu))[index]

    monkeypatch.setattr(cuda, "choose_tile", choose)
    monkeypatch.setattr(cuda, "_plan", cuda._plan.__wrapped__)
    w, x = weight(4104, 1408 + 128 * (index // 2 % 2), "cuda"), torch.randn(1500, 1536).bfloat16()
    x = x[:, : w.shape[1]].cuda()
    assert error(ops.linear(x, w, compute="fp8"), product(x, w)) < 0.005


@pytest.mark.parametrize("compute", [None, "fp8"])
@pytest.mark.parametrize("m", [20, 100, M + 9])
def test_a_gate(device, m, compute):
    w, x = weight(2 * 348, 512, device), torch.randn(m, 512).to(device, torch.bfloat16)
    bias = torch.randn(2 * 348).to(x)
    exact = x.double() @ w.dequantize(torch.float32).double().t() + bias
    gate, up = (product(x, w, bias) if compute and m >= M else exact).chunk(2, -1)
    assert error(gated_linear(x, w, bias, "silu", compute), F.silu(gate) * up) < 0.01


def test_zeros_outliers_and_nan_stay_in_their_rows(device):
    w, x = weight(128, 256, device), torch.randn(M, 256).to(device, torch.bfloat16)
    x[0], x[1, 7], x[2, 9], x[3, 200] = 0, -1e30, torch.nan, torch.inf
    y = ops.linear(x, w, compute="fp8")
    assert not y[0].any() and y[2:4].isnan().all()
    assert error(y[1], x[1].double() @ w.dequantize(torch.float32).double().t()) < 0.005
    assert error(y[4:], product(x[4:], w)) < 0.005


@pytest.mark.parametrize("group_size", [128, -1])
def test_the_largest_sums_stay_in_range(device, group_size):
    """Each product is as large as it can be, and they all have one sign."""
    dense = torch.linspace(0.01, 3, 64)[:, None].repeat(1, 14336)
    dense[:, ::128] = 0
    w = quantkit.quantize(dense.to(device, torch.bfloat16), 4, group_size, zero_point=True)
    x = torch.ones(M, 14336).to(device, torch.bfloat16)
    assert error(ops.linear(x, w, compute="fp8"), product(x, w)) < 0.01


@pytest.mark.parametrize("exponents", [(-30, 10), (10, -30), (-12, 0)])
def test_scales_may_differ_by_any_factor(device, exponents):
    sizes = torch.logspace(*exponents, 32, base=2).repeat(128, 1)
    sizes[::3], sizes[:, 5], sizes[1] = sizes[::3, torch.randperm(32)], 0, 0
    dense = torch.randn(128, 4096) * sizes.repeat_interleave(128, 1)
    w, x = quantkit.quantize(dense.to(device, torch.bfloat16)), torch.randn(M, 4096)
    x = x.to(device, torch.bfloat16)
    y, expected = ops.linear(x, w, compute="fp8").t(), product(x, w).t()
    assert not y[1].any() and error(y[2:], expected[2:]) < 0.005


def test_few_rows_and_other_schemes_keep_16_bits(device):
    w, x = weight(128, 256, device), torch.randn(M, 256).to(device, torch.bfloat16)
    assert torch.equal(ops.linear(x[1:], w, compute="fp8"), ops.linear(x[1:], w))
    w = weight(128, 256, device, bits=8)
    warn_once.cache_clear()
    with pytest.warns(UserWarning, match="without fp8.*int8-pc"):
        assert torch.equal(ops.linear(x, w, compute="fp8"), ops.linear(x, w))
    with pytest.raises(quantkit.QuantkitError, match="compute must be 'fp8'"):
        ops.linear(x, w, compute="int8")


def test_it_is_traced_as_itself_and_passes_gradients_straight_through(device):
    w, x = weight(128, 256, device), torch.randn(M, 256).to(device, torch.bfloat16)
    expected = ops.linear(x, w, compute="fp8")
    compiled = torch.compile(ops.linear, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(x, w, compute="fp8"), expected)
    y = ops.linear(x.requires_grad_(), w, compute="fp8")
    y.sum().backward()
    assert torch.equal(y, expected) and error(x.grad, w.dequantize(torch.float32).sum(0)) < 0.01
