"""How a QuantizedWeight is handed to a registered op and to a kernel."""

from ctypes import c_void_p

import torch
from torch import Tensor

from quantkit.errors import QuantkitError
from quantkit.runtime.launch import fields, instantiate
from quantkit.schemes import FORMATS, Scheme
from quantkit.weight import QuantizedWeight

SCHEMA = "Tensor qweight, Tensor scales, Tensor? zeros, SymInt k, str format, SymInt group_size"
WEIGHT_FIELDS = fields(c_void_p, "bytes scales zeros")  # the `Weight` of csrc/weight.cuh
Operands = tuple[Tensor, Tensor, Tensor | None, int, str, int]


def check_is_weight(w: object) -> None:
    if not isinstance(w, QuantizedWeight):
        raise QuantkitError(
            f"expected a QuantizedWeight, not a {type(w).__name__}; quantize it first"
        )


def operands(w: QuantizedWeight) -> Operands:
    """The arguments that SCHEMA lists."""
    return w.qweight, w.scales, w.zeros, w.shape[-1], w.scheme.format, w.scheme.group_size


def from_operands(
    qweight: Tensor, scales: Tensor, zeros: Tensor | None, k: int, format: str, group_size: int
) -> QuantizedWeight:
    scheme = FORMATS[format](group_size, zeros is not None)
    return QuantizedWeight(qweight, scales, zeros, (*scales.shape[:-1], k), scheme)


def weight_type(scheme: Scheme, scale_dtype: torch.dtype, n: int, k: int) -> str:
    """The `Weight` of csrc/weight.cuh."""
    group = max(scheme.group_size, 0)
    return instantiate("Weight", scheme.policy, scale_dtype, group, scheme.zero_point, n, k)


def addressable(w: QuantizedWeight) -> tuple[QuantizedWeight, tuple[int, int, int]]:
    """The pointers of a `Weight`, and their owner: `w`, or a copy if strided or misaligned."""
    qweight, scales, zeros = w.qweight, w.scales, w.zeros
    address = qweight.data_ptr()
    contiguous = qweight.is_contiguous() and scales.is_contiguous()
    if contiguous and address % 16 == 0 and (zeros is None or zeros.is_contiguous()):
        return w, (address, scales.data_ptr(), 0 if zeros is None else zeros.data_ptr())
    qweight = qweight.clone(memory_format=torch.contiguous_format)
    zeros = None if zeros is None else zeros.contiguous()
    return addressable(QuantizedWeight(qweight, scales.contiguous(), zeros, w.shape, w.scheme))
