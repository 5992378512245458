"""torch.topk of short rows in one small kernel, which fusion puts in place of torch's two."""

import functools
from ctypes import Structure, c_void_p

import torch
from torch import Tensor

from quantkit.runtime.gpu import has_kernels
from quantkit.runtime.launch import KernelSpec, fields, instantiate, load_kernel

WIDEST_ROW = 1024


class _Arguments(Structure):
    _fields_ = fields(c_void_p, "x values indices")


@functools.cache
def kernel_spec(dtype: torch.dtype, width: int, k: int) -> KernelSpec:
    return KernelSpec("top_k.cuh", instantiate("top_k", dtype, width, k), _Arguments, width)


def top_k(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Along the last axis, largest first. Of equal values, the earlier comes first."""
    if not has_kernels(x):
        values, indices = x.sort(descending=True, stable=True)
        return values[..., :k], indices[..., :k]
    x, shape = x.contiguous(), (*x.shape[:-1], k)
    values, indices = x.new_empty(shape), x.new_empty(shape, dtype=torch.int64)
    arguments = _Arguments(x.data_ptr(), values.data_ptr(), indices.data_ptr())
    kernel = load_kernel(kernel_spec(x.dtype, x.shape[-1], k), x.get_device())
    kernel.launch((x.numel() // x.shape[-1], 1), arguments)
    return values, indices
