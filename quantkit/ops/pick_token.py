"""Greedy decoding's argmax, which one kernel writes to both device and host memory."""

import functools
from ctypes import Structure, c_void_p

import torch
from torch import Tensor

from quantkit.ops.operands import vector_length
from quantkit.runtime.gpu import has_kernels
from quantkit.runtime.launch import KernelSpec, fields, instantiate, load_kernel


class _Arguments(Structure):
    _fields_ = fields(c_void_p, "logits token on_host")


@functools.cache
def kernel_spec(dtype: torch.dtype, width: int, count: int) -> KernelSpec:
    instance = instantiate("pick_token", dtype, width, count)
    return KernelSpec("pick_token.cuh", instance, _Arguments, 1024)


def pick_token(logits: Tensor, token: Tensor, on_host: Tensor) -> None:
    """Writes the argmax of a row to `token`, and with whether it is finite to pinned `on_host`."""
    if not has_kernels(logits):
        on_host[0], on_host[1] = token.copy_(logits.argmax())[0], logits.max().isfinite()
        return
    logits, width = logits.contiguous(), len(logits)
    spec = kernel_spec(logits.dtype, width, vector_length(width, logits.itemsize, logits))
    arguments = _Arguments(logits.data_ptr(), token.data_ptr(), on_host.data_ptr())
    load_kernel(spec, logits.get_device()).launch((1, 1), arguments)
