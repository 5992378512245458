"""`ops.moe`: each token through its chosen experts' gated MLPs, and the weighted sum of those."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from quantkit.errors import QuantkitError, warn_once
from quantkit.ops import packed
from quantkit.ops.activation import check_activation
from quantkit.ops.dequantize import stored_columns
from quantkit.ops.dispatch import autocast, is_traced, needs_gradient, register
from quantkit.ops.linear import cpu
from quantkit.ops.moe import cuda
from quantkit.ops.moe.gate import Gate
from quantkit.ops.operands import check_beside, check_floats, describe
from quantkit.runtime.gpu import has_kernels
from quantkit.weight import QuantizedWeight

ExpertProduct = Callable[[Tensor, int], Tensor]


def moe(
    x: Tensor,
    gate_up: QuantizedWeight,
    down: QuantizedWeight,
    topk_ids: Tensor,
    topk_weights: Tensor,
    activation: str = "silu",
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    interleaved: bool = False,
    limit: float = math.inf,
    alpha: float = 1.0,
    up_offset: float = 0.0,
) -> Tensor:
    """y[m] = the sum over t of topk_weights[m, t] * expert topk_ids[m, t] of x[m], for x [M, K].

    `gate_up` is [E, 2I, K], with the gate's rows first or, if `interleaved`, at even places. `down`
    is [E, K, I]. An expert gives down(activation(gate) * (up + up_offset)), after cutting gate at
    `limit` and up at both ±limit. silu is gate * sigmoid(alpha * gate). An id out of range adds 0.
    """
    gate = Gate(activation, interleaved, float(limit), float(alpha), float(up_offset))
    x, gate_up_bias, down_bias = autocast(x, gate_up_bias, down_bias)
    check_activation(activation)
    _check("gate_up", x, gate_up, topk_ids, gate_up_bias)
    packed.check_is_weight(down)
    experts, n, _ = gate_up.shape
    if x.ndim != 2 or n % 2 or len(down.shape) != 3 or down.shape[::2] != (experts, n // 2):
        raise QuantkitError(
            "moe takes x [M, K], gate_up [E, 2I, K] and down [E, K, I], not "
            f"{list(x.shape)}, {list(gate_up.shape)} and {list(down.shape)}"
        )
    if down.device != x.device:
        raise QuantkitError(f"x is on {x.device} and down on {down.device}; move one with .to()")
    check_beside("down_bias", down_bias, x, down.shape[:2])
    check_floats("topk_weights", topk_weights)
    check_beside("topk_weights", topk_weights, x, topk_ids.shape, any_float=True)
    if not limit > 0 or (alpha != 1 and activation != "silu"):
        raise QuantkitError(
            f"the limit must be positive and alpha goes with silu, not so in {gate}"
        )
    biases = gate_up_bias, down_bias
    if needs_gradient(x, topk_weights, *biases) or down.order is not None:
        h = gate(expert_linear(x, gate_up, topk_ids, gate_up_bias))
        return combine(expert_linear(h, down, topk_ids, down_bias), topk_ids, topk_weights, experts)
    x = x if gate_up.order is None else x.index_select(-1, gate_up.order)
    if not is_traced(x):
        return _run_moe(x, gate_up, down, topk_ids, topk_weights, *biases, gate)
    weights = *packed.operands(gate_up), *packed.operands(down)
    y: Tensor = MOE(x, *weights, topk_ids, topk_weights, *biases, *gate)
    return y


def expert_linear(x: Tensor, w: QuantizedWeight, ids: Tensor, bias: Tensor | None) -> Tensor:
    """[M, T, N]: x[m], or x[m, t], through expert ids[m, t]. An id out of range gives zeros."""
    x, bias = autocast(x, bias)
    _check("the weight", x, w, ids, bias)
    x = x if w.order is None else x.index_select(-1, w.order)
    if needs_gradient(x, bias) or is_traced(x):
        y: Tensor = _EXPERT_LINEAR(x, *packed.operands(w), ids, bias)
        return y
    return _run_linear(x, w, ids, bias)


def combine(results: Tensor, ids: Tensor, weights: Tensor, experts: int) -> Tensor:
    """The weighted sum of `expert_linear`'s results, in float32."""
    weights = torch.where((ids >= 0) & (ids < experts), weights.float(), 0.0)
    return (results * weights[..., None]).sum(1).to(results.dtype)


def by_expert(x: Tensor, ids: Tensor, shape: tuple[int, ...], product: ExpertProduct) -> Tensor:
    """`expert_linear` as one product for each expert that has tokens. `shape` is [E, N]."""
    ordered, pairs = ids.flatten().sort(stable=True)
    counts = Counter(ordered.tolist())
    copies = 1 if x.ndim == 3 else max(ids.shape[1], 1)  # x has a row for each pair, or each token
    parts = x.flatten(0, -2).index_select(0, pairs // copies).split_with_sizes([*counts.values()])
    outputs = [
        product(part, e) if 0 <= e < shape[0] else x.new_zeros(len(part), shape[1])
        for e, part in zip(counts, parts, strict=True)
    ]
    y = torch.cat(outputs) if outputs else x.new_empty(0, shape[1])
    return torch.empty_like(y).index_copy_(0, pairs, y).view(*ids.shape, shape[1])


def _by_every_expert(
    x: Tensor, ids: Tensor, shape: tuple[int, ...], product: ExpertProduct
) -> Tensor:
    """As `by_expert`, for a graph, in which the host cannot look at the ids."""
    y = x.new_zeros(*ids.shape, shape[1])
    for expert in range(shape[0]):
        results = product(x.flatten(0, -2), expert).view(len(x), -1, shape[1])
        y = torch.where(ids[..., None] == expert, results, y)
    return y


def _check(name: str, x: Tensor, w: QuantizedWeight, ids: Tensor, bias: Tensor | None) -> None:
    packed.check_is_weight(w)
    check_floats("x", x)
    if len(w.shape) != 3 or x.shape[-1] != w.shape[2] or x.device != w.device:
        raise QuantkitError(f"{name} must be [E, N, {x.shape[-1]}] on {x.device}, not {w}")
    is_index = isinstance(ids, Tensor) and ids.dtype in (torch.int32, torch.int64) and ids.ndim == 2
    if not is_index or ids.device != x.device or x.shape[:-1] not in (ids.shape[:1], ids.shape):
        raise QuantkitError(
            f"the ids must be int32 or int64 [{len(x)}, T] on {x.device}, not {describe(ids)}"
        )
    check_beside(f"the bias of {name}", bias, x, w.shape[:2])


def _uses_kernels(x: Tensor, w: QuantizedWeight, ids: Tensor) -> bool:
    if not (ids.numel() and has_kernels(x)):
        return False
    if x.itemsize != 2 or w.shape[0] > cuda.MOST_EXPERTS:
        warn_once(
            "experts run one at a time, since the grouped kernels take float16 or bfloat16 "
            f"and up to {cuda.MOST_EXPERTS} experts"
        )
        return False
    return True


def _run_linear(x: Tensor, w: QuantizedWeight, ids: Tensor, bias: Tensor | None) -> Tensor:
    if _uses_kernels(x, w, ids):
        return cuda.expert_linear(x, w, ids, bias)

    def product(rows: Tensor, expert: int) -> Tensor:
        matrix, own_bias = w.expert(expert), None if bias is None else bias[expert]
        if has_kernels(x):
            return F.linear(rows, stored_columns(matrix, x.dtype), own_bias)
        return cpu.linear(rows, matrix, own_bias)

    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        return _by_every_expert(x, ids, w.shape, product)
    return by_expert(x, ids, w.shape, product)


def _run_moe(
    x: Tensor,
    gate_up: QuantizedWeight,
    down: QuantizedWeight,
    ids: Tensor,
    weights: Tensor | None,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    gate: Gate,
) -> Tensor:
    if _uses_kernels(x, gate_up, ids):
        return cuda.moe(x, gate_up, down, ids, weights, gate_up_bias, down_bias, gate)
    h = gate(_run_linear(x, gate_up, ids, gate_up_bias))
    results = _run_linear(h, down, ids, down_bias)
    return results if weights is None else combine(results, ids, weights, down.shape[0])


def moe_from_operands(x: Tensor, *flat: Any) -> Tensor:
    """With None for the weights, it leaves the sum to its caller, and gives [M, T, K]."""
    gate_up, down = packed.from_operands(*flat[:6]), packed.from_operands(*flat[6:12])
    ids, weights, gate_up_bias, down_bias = flat[12:16]
    return _run_moe(x, gate_up, down, ids, weights, gate_up_bias, down_bias, Gate(*flat[16:]))


def _input_gradient(grad: Tensor, *flat: Any) -> Tensor:
    w, ids = packed.from_operands(*flat[:-1]), flat[-1]
    shape = w.shape[0], w.shape[2]
    return by_expert(grad, ids, shape, lambda g, e: g @ stored_columns(w.expert(e), g.dtype))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:4], inputs[7])
    ctx.sizes, ctx.x_is_shared = inputs[4:7], inputs[0].ndim == 2


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    *tensors, ids = ctx.saved_tensors
    grads: list[Tensor | None] = [None] * 9
    if ctx.needs_input_grad[0]:
        of_pairs = _INPUT_GRADIENT(grad, *tensors, *ctx.sizes, ids)
        grads[0] = of_pairs.sum(1) if ctx.x_is_shared else of_pairs
    if ctx.needs_input_grad[8]:
        chosen = ids.view(1, -1) == torch.arange(len(tensors[1]), device=ids.device)[:, None]
        grads[8] = chosen.to(grad.dtype) @ grad.flatten(0, 1)
    return tuple(grads)


MOE = register(
    f"moe(Tensor x, {packed.SCHEMA}, {packed.SCHEMA.replace(',', '2,')}2, Tensor ids, "
    "Tensor weights, Tensor? bias, Tensor? bias2, str? activation, bool interleaved, float limit, "
    "float alpha, float up_offset) -> Tensor",
    moe_from_operands,
    fake=lambda x, *flat: x.new_empty(x.shape[0], flat[7].shape[1]),
)
_EXPERT_LINEAR = register(
    f"expert_linear(Tensor x, {packed.SCHEMA}, Tensor ids, Tensor? bias) -> Tensor",
    lambda x, *flat: _run_linear(x, packed.from_operands(*flat[:6]), *flat[6:]),
    fake=lambda x, *flat: x.new_empty(*flat[6].shape, flat[1].shape[1]),
)
_INPUT_GRADIENT = register(
    f"expert_input_gradient(Tensor grad, {packed.SCHEMA}, Tensor ids) -> Tensor",
    _input_gradient,
    fake=lambda grad, *flat: grad.new_empty(*flat[6].shape, flat[3]),
)
torch.library.register_autograd(_EXPERT_LINEAR, _backward, setup_context=_save)
