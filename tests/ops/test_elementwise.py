import math

import pytest
import torch

from quantkit import QuantkitError, ops

EXACT = {
    "silu": lambda z: z * z.sigmoid(),
    "gelu": lambda z: z * torch.special.ndtr(z),
    "gelu_tanh": lambda z: z / 2 * (1 + (math.sqrt(2 / math.pi) * (z + 0.044715 * z**3)).tanh()),
}
SHAPES = [(1, 2, 2), (1, 2, 4), (1, 2, 8), (1, 0, 4), (3, 0), (7,), (5, 1001), (4, 128, 3072)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_bias_gelu(shape, dtype, device, assert_rounds):
    x, bias = (3 * torch.randn(s, dtype=dtype, device=device) for s in (shape, shape[-1]))
    assert_rounds(ops.bias_gelu(x, bias), EXACT["gelu_tanh"](x.double() + bias))
    assert_rounds(ops.bias_gelu(x), EXACT["gelu_tanh"](x.double()))


def test_the_negative_tail_survives_and_extremes_stay_finite(device):
    x = torch.tensor([-3.7, -4.0, -6e4, 6e4], dtype=torch.float16, device=device)
    exact = EXACT["gelu_tanh"](x.double())
    torch.testing.assert_close(ops.bias_gelu(x).double(), exact, rtol=4e-3, atol=0)


@pytest.mark.parametrize("activation", EXACT)
@pytest.mark.parametrize("width", [64, 203])
def test_gated_halves_of_one_tensor(activation, width, dtype, device, assert_rounds):
    gate, up = torch.randn(2, 9, 2 * width, dtype=dtype, device=device).chunk(2, -1)
    assert_rounds(ops.gated(gate, up, activation), EXACT[activation](gate.double()) * up)


def test_any_view_gives_the_same(device, awkward_views):
    x, up = torch.randn(2, 6, 64, dtype=torch.float16, device=device)
    for view in awkward_views(x):
        torch.testing.assert_close(ops.gated(view, up), ops.gated(x, up))
        torch.testing.assert_close(ops.gated(up, view), ops.gated(up, x))
        torch.testing.assert_close(ops.bias_gelu(view, view[0]), ops.bias_gelu(x, x[0]))


def test_bad_operands_are_named():
    x = torch.ones(2, 4)
    with pytest.raises(QuantkitError, match=r"bias must be \[4\] torch.float32"):
        ops.bias_gelu(x, torch.ones(4).half())
    with pytest.raises(QuantkitError, match=r"up must be \[2, 4\]"):
        ops.gated(x, x[0])
    with pytest.raises(QuantkitError, match=r"torch\.int64"):
        ops.bias_gelu(x.long())


@pytest.mark.gpu
def test_offsets_past_2_to_the_32():
    x = torch.randn(65540, 65536, dtype=torch.float16, device="cuda")
    assert torch.equal(ops.bias_gelu(x, x[0])[-2:], ops.bias_gelu(x[-2:], x[0]))
    torch.testing.assert_close(ops.rms_norm(x)[-2:], ops.rms_norm(x[-2:]))
    ids = torch.tensor([65539], dtype=torch.int32, device="cuda")
    assert torch.equal(ops.ragged_embed(ids, x), x[-1:])
    last = ops.rotary(x[-1].clone().view(1, 4, 128, 128))[0]
    torch.testing.assert_close(ops.rotary(x.view(-1, 4, 128, 128))[0][-1:], last)
