import math

import pytest
import torch
import torch.nn.functional as F

from quantkit import QuantkitError, ops, quantize
from quantkit.ops.moe import cuda
from quantkit.runtime.gpu import Gpu

pytestmark = pytest.mark.filterwarnings("ignore:quantkit")
CLAMPED = dict(interleaved=True, limit=1.5, alpha=1.702, up_offset=1.0)


@pytest.fixture(
    params=["cpu", *(pytest.param(d, marks=pytest.mark.gpu) for d in ("cuda", "sm_89"))]
)
def place(request, monkeypatch):
    """A device. For `sm_89`, tiles are chosen as if the GPU were one of those."""
    if request.param == "sm_89":
        monkeypatch.setattr(cuda, "describe", lambda index: Gpu(89, 128, 99 << 10))
    return "cpu" if request.param == "cpu" else "cuda"


def mixture(experts, hidden, inner, device, dtype=torch.bfloat16, **scheme):
    shapes = (experts, 2 * inner, hidden), (experts, hidden, inner)
    dense = (torch.randn(shape, device=device) / shape[2] ** 0.5 for shape in shapes)
    return [quantize(w.to(dtype), **scheme) for w in dense]


def routed(tokens, chosen, gate_up):
    x = torch.randn(tokens, gate_up.shape[2], device=gate_up.device, dtype=gate_up.dtype)
    weights, ids = torch.rand(tokens, gate_up.shape[0], device=x.device).topk(chosen)
    return x, ids, weights


def exact(x, gate_up, down, ids, weights, activation="silu", **options):
    first, second = (w.dequantize(torch.float32).double() for w in (gate_up, down))
    y, limit = (
        torch.zeros(len(x), down.shape[1], device=x.device).double(),
        options.get("limit", math.inf),
    )
    for e in ids.unique().tolist():
        if not 0 <= e < len(first):
            continue
        tokens, slots = torch.where(ids == e)
        h = x[tokens].double() @ first[e].T
        h = h + options["gate_up_bias"][e] if "gate_up_bias" in options else h
        gate, up = (h[:, ::2], h[:, 1::2]) if options.get("interleaved") else h.chunk(2, 1)
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit) + options.get("up_offset", 0)
        silu = gate / (1 + (-options.get("alpha", 1) * gate).exp())
        out = ((silu if activation == "silu" else F.gelu(gate)) * up) @ second[e].T
        out = out + options["down_bias"][e] if "down_bias" in options else out
        y = y.index_add(0, tokens, out * weights[tokens, slots, None].double())
    return y


def assert_right(x, gate_up, down, ids, weights, **options):
    found = ops.moe(x, gate_up, down, ids, weights, **options)
    expected = exact(x, gate_up, down, ids, weights, **options)
    # torch's CPU kernels round each scale's product, and the gate's inputs, to 16 bits too.
    allowed = 0.005 if x.is_cuda else 0.009
    assert (found - expected).norm() <= allowed * expected.norm()
    assert ((found - expected).norm(dim=1) <= 4 * allowed * expected.norm(dim=1)).all()
    assert torch.equal(ops.moe(x, gate_up, down, ids, weights, **options), found)


@pytest.mark.parametrize(
    ("dtype", "scheme"),
    [
        (torch.bfloat16, dict(bits=4)),
        (torch.float16, dict(bits=4, group_size=32, zero_point=True)),
        (torch.bfloat16, dict(bits=8)),
        (torch.float16, dict(bits=8, group_size=64, zero_point=True)),
    ],
    ids=str,
)
def test_every_scheme_at_any_count_of_tokens(dtype, scheme, place):
    gate_up, down = mixture(8, 384, 192, place, dtype, **scheme)
    for tokens in (1, 3, 600) if place == "cuda" else (1, 40):
        x, ids, weights = routed(tokens, 2, gate_up)
        assert_right(x, gate_up, down, ids, weights)


@pytest.mark.parametrize(
    ("hidden", "inner", "options"),
    [(200, 100, {}), (203, 101, CLAMPED), (136, 70, dict(activation="gelu")), (256, 128, CLAMPED)],
    ids=str,
)
def test_biases_gates_and_widths_that_need_padding(hidden, inner, options, place):
    gate_up, down = mixture(5, hidden, inner, place)
    biases = (torch.randn(w.shape[:2], device=place).bfloat16() for w in (gate_up, down))
    options = options | dict(zip(("gate_up_bias", "down_bias"), biases, strict=True))
    for tokens in (2, 1100 if place == "cuda" else 30):
        x, ids, weights = routed(tokens, 3, gate_up)
        assert_right(x, gate_up, down, ids.int(), weights.bfloat16(), **options)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, CLAMPED], ids=str)
@pytest.mark.parametrize(("hidden", "inner"), [(2048, 768), (1500, 700)])
def test_one_wave_of_small_experts(hidden, inner, options):
    gate_up, down = mixture(9, hidden, inner, "cuda")
    x, ids, weights = routed(1, 8, gate_up)
    assert_right(x, gate_up, down, ids, weights, **options)


@pytest.mark.parametrize("tokens", [2, 400])
def test_any_routing(tokens, place):
    gate_up, down = mixture(512, 64, 64, place)
    x, ids, weights = routed(tokens, 4, gate_up)
    absent = torch.where(ids % 3 == 0, ids, torch.where(ids % 3 == 1, -1 - ids, 512 + ids * 2**32))
    assert_right(x, gate_up, down, absent, torch.where(absent == ids, weights, torch.nan))
    for routing in (ids, torch.full_like(ids, 511), ids[:, :1].expand(-1, 4), ids.clamp(max=7)):
        assert_right(x, gate_up, down, routing, weights)
    assert not ops.moe(x, gate_up, down, torch.full_like(ids, 512), weights).any()
    assert ops.moe(x[:0], gate_up, down, ids[:0], weights[:0]).shape == (0, 64)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 8, 64, 512, 4096])
def test_a_real_shape_in_a_graph_whose_routing_changes(tokens):
    gate_up, down = mixture(128, 2048, 768, "cuda")
    x, ids, weights = routed(tokens, 8, gate_up)
    ops.moe(x, gate_up, down, ids, weights)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = ops.moe(x, gate_up, down, ids, weights)
    ids.copy_(routed(tokens, 8, gate_up)[1])[::2, 0] = 5
    graph.replay()
    expected = exact(x, gate_up, down, ids, weights)
    assert (y - expected).norm() < 0.005 * expected.norm()


@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_and_compiling(compiled, device):
    gate_up, down = mixture(4, 128, 64, device, torch.float16)
    x, ids, weights = routed(20, 2, gate_up)
    ids[3, 1], bias = 9, torch.randn(4, 128, device=device).half()
    moe = torch.compile(ops.moe, fullgraph=True, backend="aot_eager") if compiled else ops.moe
    expected = exact(x, gate_up, down, ids, weights)
    assert (moe(x, gate_up, down, ids, weights) - expected).norm() < 0.005 * expected.norm()
    inputs = [t.requires_grad_() for t in (x, weights, bias)]
    found, expected = (
        torch.autograd.grad(
            f(x, gate_up, down, ids, weights, down_bias=bias).square().sum(), inputs
        )
        for f in (moe, exact)
    )
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() < 0.01 * theirs.norm()


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("x", lambda x: x[:, :60], r"gate_up must be \[E, N, 60\]"),
        ("down", lambda w: w.expert(0), r"down \[E, K, I\]"),
        ("down", lambda w: w.dequantize(), "quantize it first"),
        ("topk_ids", lambda ids: ids.float(), "ids must be int32 or int64"),
        ("topk_weights", lambda w: w[:, :1], r"topk_weights must be \[5, 2\]"),
        ("activation", lambda _: "swish", "activation must be"),
        ("limit", lambda _: 0, "limit must be positive"),
    ],
)
def test_bad_input_is_named(name, change, message):
    gate_up, down = mixture(4, 64, 64, "cpu")
    x, ids, weights = routed(5, 2, gate_up)
    arguments = dict(x=x, gate_up=gate_up, down=down, topk_ids=ids, topk_weights=weights)
    with pytest.raises(QuantkitError, match=message):
        ops.moe(**arguments | {name: change(arguments.get(name))})
