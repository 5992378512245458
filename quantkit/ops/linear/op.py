"""`ops.linear`: x times a packed weight, plus bias, through an activation."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from quantkit.errors import QuantkitError
from quantkit.ops import packed
from quantkit.ops.activation import ACTIVATIONS, check_activation
from quantkit.ops.dequantize import stored_columns
from quantkit.ops.dispatch import autocast, is_traced, register
from quantkit.ops.elementwise import gated
from quantkit.ops.linear import cpu, cuda, fp8
from quantkit.ops.operands import check_beside
from quantkit.runtime.gpu import has_kernels
from quantkit.weight import FLOAT_DTYPES, QuantizedWeight


def linear(
    x: Tensor,
    w: QuantizedWeight,
    bias: Tensor | None = None,
    activation: str | None = None,
    *,
    compute: str | None = None,
) -> Tensor:
    """activation(x @ w.T + bias) for x [..., K], summed in float32 and returned in x's dtype.

    `activation` is None, "relu", "gelu", "gelu_tanh" or "silu". Gradients reach x and the bias.
    `compute="fp8"` rounds x to 8 bits where it has enough rows to gain by that.
    """
    if compute is not None:
        fp8.check_compute(compute)
    x, bias = autocast(x, bias)
    if isinstance(w, QuantizedWeight) and w.order is not None:
        _check(x, w, bias, activation)
        x = x.index_select(-1, w.order)
    y: Tensor
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        _check(x, w, bias, activation)
        y = ACTIVATIONS[activation](OPS[compute](x, *packed.operands(w), bias, None))
    elif is_traced(x):
        packed.check_is_weight(w)
        check_activation(activation)
        # The op checks x itself, and each look at it would slow a dry run.
        if torch.compiler.is_compiling() or type(x) is not Tensor:
            _check(x, w, bias, activation)
        y = OPS[compute](x, *packed.operands(w), bias, activation)
    else:
        y = _run(x, w, bias, activation, compute)
    return y


def gated_linear(
    x: Tensor, w: QuantizedWeight, bias: Tensor | None, activation: str, compute: str | None = None
) -> Tensor:
    """activation(gate) * up, where w holds the gate's channels, then up's. For eager inference."""
    is_fp8 = compute is not None and fp8.applies(x, w.scheme)
    if x.is_cuda and (plan := cuda.find_plan(x, w, activation, True, is_fp8)):
        _check_bias(bias, x, w)
        x = x if w.order is None else x.index_select(-1, w.order)
        return cuda.launch(plan, x, w, bias)
    gate, up = linear(x, w, bias, compute=compute).chunk(2, -1)
    return gated(gate, up, activation)


def _check(x: Tensor, w: QuantizedWeight, bias: Tensor | None, activation: str | None) -> None:
    packed.check_is_weight(w)
    check_activation(activation)
    if len(w.shape) != 2:
        raise QuantkitError(f"linear takes one [N, K] matrix, not {list(w.shape)}; pick an expert")
    _check_input(x, w.shape[1], w.device)
    _check_bias(bias, x, w)


def _check_input(x: Tensor, k: int, device: torch.device) -> None:
    if not x.ndim or x.size(-1) != k or x.dtype not in FLOAT_DTYPES:
        raise QuantkitError(
            f"x must be [..., {k}] in float16, bfloat16 or float32, not {list(x.shape)} {x.dtype}"
        )
    if x.device != device:
        raise QuantkitError(f"x is on {x.device} and the weight on {device}; move one with .to()")


def _check_bias(bias: Tensor | None, x: Tensor, w: QuantizedWeight) -> None:
    if bias is not None:
        check_beside("bias", bias, x, w.shape[:1])


def _run(
    x: Tensor, w: QuantizedWeight, bias: Tensor | None, activation: str | None, compute: str | None
) -> Tensor:
    packed.check_is_weight(w)
    is_fp8 = compute is not None and fp8.applies(x, w.scheme)
    # Bad input has no plan, so the checks below still see it.
    if x.is_cuda and (plan := cuda.find_plan(x, w, activation, False, is_fp8)):
        _check_bias(bias, x, w)
        return cuda.launch(plan, x, w, bias)
    _check(x, w, bias, activation)
    if is_fp8:
        y = cpu.linear(fp8.rounded(x), w, None if bias is None else bias.float())
        return ACTIVATIONS[activation](y).to(x.dtype)
    if has_kernels(x):
        return ACTIVATIONS[activation](F.linear(x, stored_columns(w, x.dtype), bias))
    return ACTIVATIONS[activation](cpu.linear(x, w, bias))


def _save_weight(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    if inputs[2].requires_grad or inputs[-1] is not None:
        raise QuantkitError("quantkit::linear has no gradient for scales or through an activation")
    ctx.save_for_backward(*inputs[1:4])
    ctx.sizes = inputs[4:7]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    grads: list[Tensor | None] = [None] * 9
    if ctx.needs_input_grad[0]:
        grads[0] = grad @ torch.ops.quantkit.dequantize(*ctx.saved_tensors, *ctx.sizes, grad.dtype)
    if ctx.needs_input_grad[7]:
        grads[7] = grad.reshape(-1, grad.shape[-1]).sum(0)
    return tuple(grads)


def _blank_result(
    x: Tensor, qweight: Tensor, scales: Tensor, extra: Any, k: int, *_: Any
) -> Tensor:
    """It also runs if just one operand is on the meta device."""
    _check_input(x, k, scales.device)
    return x.new_empty((*x.shape[:-1], scales.shape[0]))


def _register(name: str, compute: str | None) -> Any:
    op = register(
        f"{name}(Tensor x, {packed.SCHEMA}, Tensor? bias, str? activation) -> Tensor",
        run=lambda x, *rest: _run(x, packed.from_operands(*rest[:-2]), rest[-2], rest[-1], compute),
        fake=_blank_result,
    )
    torch.library.register_autograd(op, _backward, setup_context=_save_weight)
    return op


OPS = {None: _register("linear", None), fp8.FP8: _register("linear_fp8", fp8.FP8)}  # by `compute`
