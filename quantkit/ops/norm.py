"""`ops.layer_norm`, `ops.rms_norm` and `ops.dropout_add_layer_norm`: one kernel, three ways in."""

import functools
import math
from ctypes import Structure, c_float, c_int64, c_uint32, c_void_p
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantkit.errors import QuantkitError
from quantkit.ops import philox
from quantkit.ops.dispatch import define
from quantkit.ops.operands import address, as_rows, check_beside, check_floats, vector_length
from quantkit.runtime.launch import KernelSpec, fields, instantiate, launch_over
from quantkit.sizes import ceil_div

_MODES = ("upscale_in_train", "downscale_in_infer")


def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    begin_axis: int = -1,
    return_stats: bool = False,
) -> Any:
    """y = weight * (x - mean) / sqrt(variance + eps) + bias, over the axes from `begin_axis` on.

    `return_stats` gives (y, mean, variance), the last two in float32 and the variance without eps.
    """
    check_floats("x", x)
    if not -x.ndim <= begin_axis < x.ndim:
        raise QuantkitError(f"x has {x.ndim} axes, so begin_axis cannot be {begin_axis}")
    row = x.shape[begin_axis:]
    if len(row) > 1:
        weight, bias = (
            t.flatten() if t is not None and t.shape == row else t for t in (weight, bias)
        )
    flat = x.flatten(begin_axis)
    y, *stats = _normalize(_NormInputs(flat, weight, bias, eps, wants_stats=return_stats))
    y = y if len(row) == 1 else y.view(x.shape)
    return (y, *stats) if return_stats else y


def rms_norm(
    x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, residual: Tensor | None = None
) -> Any:
    """y = weight * x / sqrt(mean(x^2) + eps), over the last axis.

    With a `residual`, that is taken of r = x + residual, and the result is (y, r).
    """
    outputs = _normalize(_NormInputs(x, weight, None, eps, residual, centered=False))
    return outputs[0] if residual is None else tuple(outputs)


def dropout_add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    p: float = 0.0,
    eps: float = 1e-5,
    *,
    x_bias: Tensor | None = None,
    training: bool = True,
    mode: str = "upscale_in_train",
    generator: torch.Generator | None = None,
    return_mask: bool = False,
    return_stats: bool = False,
) -> tuple[Tensor, ...]:
    """(layer_norm(r), r) for r = residual + dropout(x + x_bias).

    The mode "upscale_in_train" divides by 1 - p in training; "downscale_in_infer" multiplies by it
    outside training. On request, the uint8 mask (1 is kept), then mean and variance follow.
    """
    check_floats("x", x)
    check_floats("residual", residual)
    if not 0 <= p <= 1:
        raise QuantkitError(f"p must lie between 0 and 1, not {p}")
    if mode not in _MODES:
        raise QuantkitError(f"the mode must be one of {_MODES}, not {mode!r}")
    if mode == "upscale_in_train":
        factor = 1 / (1 - p) if training and p < 1 else 1.0
    else:
        factor = 1.0 if training else 1.0 - p
    seed = None
    if training and p > 0:  # drawn on the device, so that each replay of a graph gets a new one
        source: dict[str, Any] = {} if generator is None else {"generator": generator}
        seed = torch.randint(2**63 - 1, (1,), device=x.device, **source)
    wants_mask = return_mask and seed is not None
    call = _NormInputs(
        x, weight, bias, eps, residual, x_bias, seed, p, factor, wants_mask, return_stats
    )
    outputs = _normalize(call)
    if return_mask and seed is None:
        outputs.insert(2, x.new_ones(x.shape, dtype=torch.uint8))
    return tuple(outputs)


class _NormInputs(NamedTuple):
    """The registered op's arguments. It returns those of y, r, mask, mean, variance that apply."""

    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    residual: Tensor | None = None
    x_bias: Tensor | None = None
    seed: Tensor | None = None
    p: float = 0.0
    factor: float = 1.0
    wants_mask: bool = False
    wants_stats: bool = False
    centered: bool = True


def _normalize(call: _NormInputs) -> list[Tensor]:
    x = call.x
    check_floats("x", x)
    check_beside("weight", call.weight, x, x.shape[-1:], any_float=True)
    check_beside("bias", call.bias, x, x.shape[-1:], any_float=True)
    check_beside("residual", call.residual, x, x.shape)
    check_beside("x_bias", call.x_bias, x, x.shape[-1:])
    if not call.eps >= 0:
        raise QuantkitError(f"eps must not be negative, and is {call.eps}")
    return _norm(*call)


def _reference(*arguments: Any) -> list[Tensor]:
    call = _NormInputs(*arguments)
    x, r, extras = call.x, call.x.float(), []
    if call.residual is not None:
        r = (r if call.x_bias is None else r + call.x_bias) * call.factor
        if call.seed is not None:
            keep = philox.keep_mask(call.seed, math.prod(x.shape[:-1]), x.shape[-1], call.p)
            r = torch.where(keep.view(x.shape), r, 0.0)
        extras.append((r + call.residual).to(x.dtype))
        r = extras[0].float()
        if call.wants_mask:
            extras.append(keep.view(x.shape).to(torch.uint8))
    if call.centered:
        r = r - (mean := r.mean(-1, keepdim=True))
    variance = r.square().mean(-1, keepdim=True)
    y = r * torch.rsqrt(variance + call.eps)
    y = y if call.weight is None else y * call.weight
    y = y if call.bias is None else y + call.bias
    if call.wants_stats:
        extras += [mean.squeeze(-1), variance.squeeze(-1)]
    return [output.contiguous() for output in (y.to(x.dtype), *extras)]


def _allocate(call: _NormInputs) -> list[Tensor | None]:
    x = call.x
    stats = (x.new_empty(x.shape[:-1], dtype=torch.float32) for _ in range(2))
    return [
        x.new_empty(x.shape),
        None if call.residual is None else x.new_empty(x.shape),
        x.new_empty(x.shape, dtype=torch.uint8) if call.wants_mask else None,
        *(stats if call.wants_stats else (None, None)),
    ]


def row_threads(width: int, length: int, few_rows: bool) -> int:
    """Few rows wait for latency, so each is spread as thinly as it can be."""
    vectors = width // length
    wanted = vectors if few_rows else max(min(vectors, 16), ceil_div(width, 16))
    return min(1 << (wanted - 1).bit_length(), 1024)


class _Arguments(Structure):
    _fields_ = (
        *fields(c_void_p, "x x_bias residual weight bias seed y new_residual mask mean variance"),
        *fields(c_int64, "x_stride residual_stride rows"),
        *fields(c_float, "eps factor"),
        ("threshold", c_uint32),
    )


@functools.cache
def kernel_spec(
    dtype: torch.dtype, parameters: torch.dtype, width: int, length: int, threads: int, *flags: bool
) -> KernelSpec:
    block = max(threads, 128)
    instance = instantiate("norm", dtype, parameters, width, length, threads, block, *flags)
    return KernelSpec("norm.cuh", instance, _Arguments, block)


def _launch(*arguments: Any) -> list[Tensor]:
    call = _NormInputs(*arguments)
    outputs, width = _allocate(call), call.x.shape[-1]
    x = as_rows(call.x, width)
    residual = None if call.residual is None else as_rows(call.residual, width)
    dtypes = {t.dtype for t in (call.weight, call.bias) if t is not None} or {x.dtype}
    parameters = dtypes.pop() if len(dtypes) == 1 else torch.float32
    weight, bias = (
        None if t is None else t.to(parameters).contiguous() for t in (call.weight, call.bias)
    )
    x_bias = None if call.x_bias is None else call.x_bias.contiguous()
    length = vector_length(width, x.itemsize, x, x_bias, residual, weight, bias)
    threads = row_threads(width, length, len(x) <= 128)
    flags = (t is not None for t in (x_bias, residual, call.seed, weight, bias))
    spec = kernel_spec(x.dtype, parameters, width, length, threads, call.centered, *flags)
    pointers = map(address, (x, x_bias, residual, weight, bias, call.seed, *outputs))
    sizes = x.stride(0), 0 if residual is None else residual.stride(0), len(x)
    numbers = call.eps, call.factor, philox.threshold(call.p)
    launch_over(len(x) * threads, spec, x, _Arguments(*pointers, *sizes, *numbers))
    return [output for output in outputs if output is not None]


_norm = define(
    "norm(Tensor x, Tensor? weight, Tensor? bias, float eps, Tensor? residual, Tensor? x_bias, "
    "Tensor? seed, float p, float factor, bool wants_mask, bool wants_stats, bool centered) "
    "-> Tensor[]",
    _reference,
    _launch,
    fake=lambda *arguments: [t for t in _allocate(_NormInputs(*arguments)) if t is not None],
)
