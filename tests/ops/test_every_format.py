"""Each op on the formats of version 2, with any codes and scales, against float64."""

import pytest
import torch
import torch.nn.functional as F

from quantkit import QuantizedWeight, ops
from quantkit.ops.linear.op import gated_linear
from quantkit.schemes import Scheme
from quantkit.verification.layout import values
from tests.ops.linear.test_linear import any_gpu, assert_matches_float64  # noqa: F401
from tests.ops.test_moe import CLAMPED, assert_right, place, routed  # noqa: F401
from tests.support import random_weight

pytestmark = pytest.mark.filterwarnings("ignore:quantkit")
DEFAULTS = ["mxfp4", "nl4", "nvfp4", "int6", "int5", "int3"]
OTHERS = ["mxfp4", "nl4-pc", "nvfp4", "int6-g32-zp", "int5-pc-zp", "int3-g64-zp"]


def weight(name, device, *shape, dtype=torch.bfloat16):
    return random_weight(*shape, Scheme.parse(name), dtype=dtype).to(device)


@pytest.mark.parametrize("name", dict.fromkeys(DEFAULTS + OTHERS))
def test_dequantizing_and_looking_up_are_exact(name, device):
    for dtype, k in ((torch.bfloat16, 576), (torch.float32, 203)):
        w, ids = weight(name, device, 37, k), torch.randint(37, (50,), device=device)
        expected = values(w.to("cpu")).to(device, dtype)
        assert torch.equal(ops.dequantize(w, dtype).view(torch.uint8), expected.view(torch.uint8))
        assert torch.equal(ops.ragged_embed(ids, w, dtype=dtype), expected[ids])


@pytest.mark.parametrize("name", DEFAULTS)
def test_whole_lines_in_bfloat16(name, any_gpu):  # noqa: F811
    w = weight(name, any_gpu, 192, 2880)
    for m in (1, 7, 15, 150):
        x = torch.randn(m, 2880, device=any_gpu, dtype=torch.bfloat16)
        assert_matches_float64(ops.linear(x, w), x, w)


@pytest.mark.parametrize("name", OTHERS)
@pytest.mark.parametrize(
    ("n", "k", "dtype"), [(131, 203, torch.float16), (3, 1100, torch.bfloat16)]
)
def test_odd_shapes(name, n, k, dtype, any_gpu):  # noqa: F811
    w, bias = weight(name, any_gpu, n, k), torch.randn(n, device=any_gpu, dtype=dtype)
    for m in (2, 33):
        x = torch.randn(m, k, device=any_gpu, dtype=dtype)
        assert_matches_float64(ops.linear(x, w, bias), x, w, bias)


@pytest.mark.parametrize("name", ["nvfp4", "int6", "int3"])
def test_gate_and_up_in_one(name, device):
    w = weight(name, device, 256, 320, dtype=torch.float16)
    for m in (1, 20):
        x = torch.randn(m, 320, device=device).half()
        gate, up = F.linear(x.double(), w.dequantize(torch.float32).double()).chunk(2, -1)
        y = gated_linear(x, w, None, "silu").double()
        torch.testing.assert_close(y, F.silu(gate) * up, atol=0.002, rtol=0.003)


@pytest.mark.parametrize(
    ("name", "options"), [("mxfp4", CLAMPED), ("nvfp4", {}), ("int5", CLAMPED)], ids=str
)
def test_experts(name, options, place):  # noqa: F811
    gate_up, down = weight(name, place, 4, 192, 320), weight(name, place, 4, 320, 96)
    for tokens in (1, 600 if place == "cuda" else 30):
        x, ids, shares = routed(tokens, 2, gate_up)
        assert_right(x, gate_up, down, ids, shares, **options)


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])
def test_scales_at_an_odd_address(name, device):
    w, x = weight(name, device, 192, 2880), torch.randn(15, 2880, device=device).bfloat16()
    scales = F.pad(w.scales.flatten(), (1, 0))[1:].view_as(w.scales)
    odd = QuantizedWeight(w.qweight, scales, None, w.shape, w.scheme, None, w.tensor_scales)
    assert torch.equal(ops.linear(x, odd), ops.linear(x, w))


def test_tensor_scales_pass_through_the_registered_op(device):
    w, x = weight("nvfp4", device, 40, 100), torch.randn(3, 100, device=device, requires_grad=True)
    linear = torch.compile(ops.linear, fullgraph=True, backend="aot_eager")
    ours, dense = linear(x, w), F.linear(x, w.dequantize(torch.float32))
    torch.testing.assert_close(ours, dense)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (ours, dense)))
