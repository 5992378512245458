"""`ops.bias_gelu` and `ops.gated`: an activation with what precedes or follows it."""

import functools
import math
from ctypes import Structure, c_int64, c_void_p

import torch
from torch import Tensor

from quantkit.ops.activation import ACTIVATIONS, activation_constant, check_activation
from quantkit.ops.dispatch import define
from quantkit.ops.operands import address, as_rows, check_beside, check_floats, vector_length
from quantkit.runtime.launch import KernelSpec, fields, instantiate, load_kernel
from quantkit.sizes import ceil_div


def bias_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    """GELU(x + bias) in its tanh form (FastGelu). The bias is as long as x's last axis."""
    check_floats("x", x)
    check_beside("bias", bias, x, x.shape[-1:])
    return _elementwise(x, bias, None, "gelu_tanh")


def gated(gate: Tensor, up: Tensor, activation: str = "silu") -> Tensor:
    """activation(gate) * up, for "silu", "gelu", "gelu_tanh" or "relu".

    The two may be halves of one tensor, which are read where they lie.
    """
    check_floats("gate", gate)
    check_floats("up", up)
    check_beside("up", up, gate, gate.shape)
    check_activation(activation)
    return _elementwise(gate, None, up, activation)


def _reference(x: Tensor, bias: Tensor | None, up: Tensor | None, activation: str) -> Tensor:
    y = ACTIVATIONS[activation](x.float() if bias is None else x.float() + bias)
    return (y if up is None else y * up).to(x.dtype).contiguous()


class _Arguments(Structure):
    _fields_ = fields(c_void_p, "x bias up y") + fields(c_int64, "x_stride up_stride rows")


@functools.cache
def kernel_spec(
    dtype: torch.dtype, activation: str, width: int, length: int, has_bias: bool, has_up: bool
) -> KernelSpec:
    arguments = dtype, activation_constant(activation), width, length, has_bias, has_up
    return KernelSpec("elementwise.cuh", instantiate("elementwise", *arguments), _Arguments, 256)


def _launch(x: Tensor, bias: Tensor | None, up: Tensor | None, activation: str) -> Tensor:
    y, width = x.new_empty(x.shape), x.shape[-1]
    if bias is None and x.is_contiguous() and (up is None or up.is_contiguous()):
        width = math.gcd(x.numel(), 8)  # rows mean nothing here, so one kernel serves all widths
    x, up = as_rows(x, width), None if up is None else as_rows(up, width)
    bias = None if bias is None else bias.contiguous()
    length = vector_length(width, x.itemsize, x, bias, up)
    spec = kernel_spec(x.dtype, activation, width, length, bias is not None, up is not None)
    strides = x.stride(0), 0 if up is None else up.stride(0)
    arguments = _Arguments(*map(address, (x, bias, up, y)), *strides, len(x))
    load_kernel(spec, x.get_device()).launch((ceil_div(x.numel(), 512 * length), 1), arguments)
    return y


_elementwise = define(
    "elementwise(Tensor x, Tensor? bias, Tensor? up, str? activation) -> Tensor",
    _reference,
    _launch,
    fake=lambda x, *_: x.new_empty(x.shape),
)
