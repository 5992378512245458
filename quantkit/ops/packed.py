"""How a QuantizedWeight is handed to a registered op and to a kernel."""

from ctypes import c_void_p

import torch
from torch import Tensor

from quantkit.errors import QuantkitError
from quantkit.runtime.launch import fields, instantiate
from quantkit.schemes import FORMATS, Scheme
from quantkit.schemes.layout import LINE_INPUTS
from quantkit.weight import QuantizedWeight

# `extra` is the zero points or the tensor scales. No format has both.
SCHEMA = "Tensor qweight, Tensor scales, Tensor? extra, SymInt k, str format, SymInt group_size"
WEIGHT_FIELDS = fields(c_void_p, "bytes scales extra")  # the `Weight` of csrc/weight.cuh
Operands = tuple[Tensor, Tensor, Tensor | None, int, str, int]


def check_is_weight(w: object) -> None:
    if not isinstance(w, QuantizedWeight):
        raise QuantkitError(
            f"expected a QuantizedWeight, not a {type(w).__name__}; quantize it first"
        )


def operands(w: QuantizedWeight) -> Operands:
    """The arguments that SCHEMA lists."""
    return w.qweight, w.scales, _extra(w), w.shape[-1], w.scheme.format, w.scheme.group_size


def _extra(w: QuantizedWeight) -> Tensor | None:
    return w.tensor_scales if w.zeros is None else w.zeros


def from_operands(
    qweight: Tensor, scales: Tensor, extra: Tensor | None, k: int, format: str, group_size: int
) -> QuantizedWeight:
    scheme, shape = scheme_of(format, group_size, extra is not None), (*scales.shape[:-1], k)
    zeros, tensor_scales = (extra, None) if scheme.zero_point else (None, extra)
    return QuantizedWeight(qweight, scales, zeros, shape, scheme, None, tensor_scales)


def scheme_of(format: str, group_size: int, has_extra: bool) -> Scheme:
    kind = FORMATS[format]
    return kind(group_size, has_extra and not kind.has_tensor_scale)


def weight_type(scheme: Scheme, scale_dtype: torch.dtype, n: int, k: int) -> str:
    """The `Weight` of csrc/weight.cuh."""
    group, scale_dtype = max(scheme.group_size, 0), scheme.scale_dtype(scale_dtype)
    return instantiate("Weight", scheme.policy, scale_dtype, group, scheme.zero_point, n, k)


def addressable(w: QuantizedWeight) -> tuple[QuantizedWeight, tuple[int, int, int]]:
    """The pointers of a `Weight`, and their owner: `w`, or a copy if strided or misaligned."""
    qweight, scales, extra = w.qweight, w.scales, _extra(w)
    address, of_scales = qweight.data_ptr(), scales.data_ptr()
    contiguous = qweight.is_contiguous() and scales.is_contiguous()
    # Scales that are bytes are loaded a line's worth at a time, if rows hold whole lines.
    together = LINE_INPUTS // w.scheme.group_size if w.scheme.scale_fields else 1
    aligned = address % 16 == 0 and (of_scales % together == 0 or scales.shape[-1] % together)
    if contiguous and aligned and (extra is None or extra.is_contiguous()):
        return w, (address, of_scales, 0 if extra is None else extra.data_ptr())
    return addressable(w.map_parts(lambda t: t.clone(memory_format=torch.contiguous_format)))
