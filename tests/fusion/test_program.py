"""Fused programs against the ATen ops that they were traced from."""

import random

import pytest
import torch
import torch.nn.functional as F

import quantkit
from quantkit.fusion import matmuls
from quantkit.fusion.index import Index
from quantkit.fusion.kernels import FusedKernel
from quantkit.fusion.lowering import FORMULAS
from quantkit.fusion.program import Program
from quantkit.fusion.script import Script
from quantkit.fusion.tape import NotReplayable, Tape
from quantkit.ops.packed import weight_type
from quantkit.runtime.compiler import compile_kernel
from quantkit.runtime.gpu import Gpu


def rms(x):
    return (x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def norms(x, y):
    total = x + rms(y) * (1 + y[0, 0].float()).to(x.dtype)
    return total, rms(total)


def rotary(x, y):
    x, swapped = rms(x).transpose(0, 1), y.transpose(0, 1)
    pairs = torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
    return x * swapped.cos() + torch.cat((-x[..., 24:], x[..., :24]), -1) * swapped.sin() + pairs


def masks(x, y):
    steps = torch.arange(2, 50, device=x.device)
    seen = ((steps > 7) & ~(steps >= 40) | (steps == 3)).logical_and(x != y).logical_or(x < -1)
    filled = torch.where(seen, x, torch.full_like(y, 2)).masked_fill(x <= 0, -torch.inf)
    return filled.maximum(y.minimum(torch.zeros_like(y))).clamp(-1, 1) * x.new_ones(()) + seen


def functions(x, y):
    x, y = x.float(), y.float().abs() + 1
    smooth = F.softplus(x, 2, 1) + F.gelu(x) - F.gelu(x, approximate="tanh") + F.silu(x).relu()
    return (
        smooth
        + (1 - x.erf()) / y.sqrt()
        + y.log() * y.log1p().pow(1.5)
        + y.reciprocal()
        + x.exp().tanh().sigmoid()
    )


def torch_norms(x, y):
    return F.layer_norm(x, (48,), y[0, 0], y[0, 1]).softmax(-1) + x.amax(-1, keepdim=True)


def recurrence(x, y):
    state = x.float()[..., None] * y.float()[..., None, :]
    return (state * state.sum(-2, keepdim=True)).sum(-2)


def in_place(x, y):
    old, h = x * 2, y + 1
    x[:, 1:] = x[:, :-1].clone()
    h *= old
    h[0].zero_()
    return old + h, x + torch.tensor(3.0, device=x.device)


def adapter(x, y):
    return x + F.linear(
        F.linear(x.float(), y[0].float()), y[1].float().T.contiguous(), y[2, 0].float()
    ).to(x.dtype)


def router(x, y):
    scores = F.linear(rms(x[0, :1]), y.flatten(0, 1)).float().div(7).softmax(-1).topk(4).values
    return (y[1, :4] * (scores / scores.sum(-1, keepdim=True)).T).sum(0)


def routed_block(x, y):
    """The norm and the sum before it are needed besides the scores."""
    hidden = x[0, :1] + y[0, :1]
    normed = rms(hidden)
    return hidden, normed, F.linear(normed, y.flatten(0, 1))


CASES = {norms: 1, rotary: 1, masks: 1, functions: 1, torch_norms: 1, recurrence: 2, in_place: 7}
CASES |= {adapter: 2, router: 3, routed_block: 1}


def traced(function, *inputs):
    with (tape := Tape(inputs[0].device, inputs)):
        outputs = Script(inputs[0].device).record(lambda: function(*inputs))
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    return tape, Program(tape.nodes, [tape.view(t) for t in outputs], inputs[0].device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)
def test_a_program_repeats_its_code_on_other_values(function, dtype, device):
    x, y = (torch.randn(3, 5, 48, device=device, dtype=dtype) for _ in range(2))
    _tape, program = traced(function, x, y)
    assert len(program.steps) <= CASES[function]
    x.normal_(), y.normal_()
    own_x = x.clone()
    expected = function(own_x, y)
    tolerance = 1e-5 if dtype == torch.float32 else 1e-2
    expected = list(expected) if isinstance(expected, tuple) else [expected]
    torch.testing.assert_close(program.run(), expected, rtol=tolerance, atol=10 * tolerance)
    assert torch.equal(x, own_x)


@pytest.mark.parametrize("width", [7, 1000, 5120, 20000, 40000])
def test_rows_of_any_width(width, device):
    x, y = (torch.randn(1, 3, width, device=device).half() for _ in range(2))
    torch.testing.assert_close(
        traced(norms, x, y)[1].run(), list(norms(x, y)), rtol=4e-3, atol=4e-3
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(7, 100), (7, 2, 1000)])
def test_top_k_ranks_as_torch_does(shape, dtype, device):
    x = torch.randn(shape, device=device).to(dtype)
    x[0, ..., 5], x[1, ..., 5:], x[2] = torch.nan, torch.inf, 0
    program = traced(lambda x: tuple(x.neg().topk(8)), x)[1]
    values, indices = program.run()
    torch.testing.assert_close(values, x.neg().topk(8).values, rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(-x.gather(-1, indices), values, rtol=0, atol=0, equal_nan=True)
    assert indices[2].flatten()[:8].tolist() == list(range(8)) and len(program.steps) == 1


def test_the_sum_over_experts_joins_the_next_kernel(device):
    gate_up, down = (
        quantkit.quantize(torch.randn(6, n, 64, device=device).half() / 8) for n in (128, 64)
    )
    x, shares = torch.randn(1, 64, device=device).half(), torch.rand(1, 4, device=device)
    ids = torch.tensor([[4, -1, 0, 6]], device=device)

    def block(x):
        return rms(x + quantkit.ops.moe(x, gate_up, down, ids, shares))

    _tape, program = traced(block, x)
    x.normal_()
    torch.testing.assert_close(program.run(), [block(x)], rtol=4e-3, atol=4e-3)
    assert len(program.steps) == 2 and program.steps[0].output.shape == (1, 4, 64)


@pytest.mark.parametrize("shape", [(2880, 2880), (5001, 512), (136, 20008)], ids=str)
def test_one_row_times_a_large_dense_weight(shape, device):
    w, x = (torch.randn(rows, shape[1], device=device).half() / 200 for rows in (shape[0], 1))
    bias = torch.randn(shape[0], device=device).half()

    def turned(y):  # it reads each value twice
        return (y + torch.cat([y[:, 8:], y[:, :8]], 1)).tanh()

    program = traced(lambda x: turned(F.linear(rms(x), w, bias)), x)[1]
    expected = turned(F.linear(rms(x).double(), w.double(), bias.double()))
    torch.testing.assert_close(program.run(), [expected.half()], rtol=4e-3, atol=4e-3)
    norm, product, _ = (step.op.program for step in program.steps)
    assert (norm.rows, product.rows) == (1, shape[0])
    assert [s.kind for s in product.statements] == ["load", "load", "mul", "Sum"]


@pytest.mark.parametrize("scheme", ["int4-zp", "nvfp4", "mxfp4"])
def test_a_program_knows_its_matmuls_kernels_ahead(scheme, monkeypatch):
    monkeypatch.setattr(matmuls, "describe", lambda index: Gpu(90, 132, 227 << 10))
    w = quantkit.quantize(torch.randn(64, 128).half(), scheme=scheme)
    program = traced(lambda x: quantkit.ops.linear(x, w), torch.randn(1, 128).half())[1]
    (spec,) = matmuls.matmul_specs(program.steps, 0)
    assert weight_type(w.scheme, w.dtype, 64, 128) in spec.instance


def test_the_generated_code_compiles_without_a_gpu():
    pytest.importorskip("cuda.bindings")
    x, y = (torch.randn(3, 5, 48).bfloat16() for _ in range(2))
    ops = set()
    for function in (rotary, masks, functions, torch_norms, router, routed_block):
        tape, program = traced(function, x, y)
        ops |= {node.op for node in tape.nodes}
        for spec in (
            step.op.specs[0] for step in program.steps if isinstance(step.op, FusedKernel)
        ):
            assert "error" not in compile_kernel(spec.source, spec.instance, "sm_80")[1]
    assert ops - FORMULAS.keys() == {torch.ops.aten.mm.default, torch.ops.aten.topk.default}


@pytest.mark.parametrize(
    "function", [lambda x: x * x.max().item(), lambda x: x[x > 0], lambda x: x * x.tolist()[0]]
)
def test_code_that_reads_values_is_refused(function, device):
    with pytest.raises(NotReplayable):
        traced(function, torch.randn(8, device=device))


def test_tracing_leaves_other_state_as_it_was(device):
    state = torch.ones(8, device=device)
    traced(lambda x: x + state.fill_(1), state * 2)
    with pytest.raises(NotReplayable, match="state of its own"):
        traced(state.add_, state * 2)
    assert state.eq(1).all()


def test_index_arithmetic_is_integer_arithmetic():
    draw, sizes = random.Random(0), {"r": 30, "u": 12, "v": 4}
    grid = dict(
        zip(sizes, torch.meshgrid(*map(torch.arange, sizes.values()), indexing="ij"), strict=True)
    )
    for _ in range(150):
        pool = [(Index.variable(name, size), grid[name]) for name, size in sizes.items()]
        for _ in range(12):
            (a, x), (b, y), n = draw.choice(pool), pool[-1], draw.choice([2, 3, 4, 6, 8, 12, 48])
            results = (a * n + b, x * n + y), (b // n, y // n), (b % n, y % n), (b + n, y + n)
            pool.append(draw.choice([*results, (b // n * n + b % n, y)]))
            index, values = pool[-1]
            assert (index.evaluate(grid) == values).all() and values.max() <= index.top
