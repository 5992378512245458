"""`ops.dequantize`: a packed weight as a dense tensor."""

from ctypes import Structure, c_void_p

import torch
from torch import Tensor

from quantkit.errors import QuantkitError
from quantkit.ops import packed
from quantkit.ops.dispatch import is_traced, register
from quantkit.runtime.gpu import has_kernels
from quantkit.runtime.launch import KernelSpec, fields, instantiate, launch_over
from quantkit.sizes import ceil_div
from quantkit.weight import FLOAT_DTYPES, QuantizedWeight


def dequantize(w: QuantizedWeight, dtype: torch.dtype | None = None) -> Tensor:
    """The dense weight in float16, bfloat16 or float32; by default in the scales' dtype."""
    packed.check_is_weight(w)
    dtype = dtype or w.dtype
    if dtype not in FLOAT_DTYPES:
        raise QuantkitError(f"dequantize gives float16, bfloat16 or float32, not {dtype}")
    traced = is_traced(w.scales)
    return w.by_input(_OP(*packed.operands(w), dtype) if traced else stored_columns(w, dtype))


class _Arguments(Structure):
    _fields_ = (*packed.WEIGHT_FIELDS, *fields(c_void_p, "out"))


def kernel_spec(dtype: torch.dtype, weight_type: str) -> KernelSpec:
    return KernelSpec(
        "dequantize.cuh", instantiate("dequantize", dtype, weight_type), _Arguments, 256
    )


def stored_columns(w: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    if not has_kernels(w.scales):
        return w.stored_columns(dtype)
    out = torch.empty(w.shape, dtype=dtype, device=w.device)
    n, k = w.shape[-2:]
    spec = kernel_spec(dtype, packed.weight_type(w.scheme, w.dtype, n, k))
    threads = w.qweight.shape[-3] * ceil_div(k * dtype.itemsize, 16)
    matrices = [w] if out.ndim == 2 else map(w.expert, range(len(out)))
    for matrix, target in zip(matrices, out.view(-1, n, k), strict=True):
        _owner, pointers = packed.addressable(matrix)
        launch_over(threads, spec, out, _Arguments(*pointers, target.data_ptr()))
    return out


_OP = register(
    f"dequantize({packed.SCHEMA}, ScalarType dtype) -> Tensor",
    run=lambda *arguments: stored_columns(packed.from_operands(*arguments[:-1]), arguments[-1]),
    fake=lambda qweight, scales, extra, k, *rest: scales.new_empty(
        (*scales.shape[:-1], k), dtype=rest[-1]
    ),
)
