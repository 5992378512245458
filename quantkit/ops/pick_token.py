"""Greedy decoding's argmax, which one kernel writes to both device and host memory."""

import functools
from ctypes import Structure, c_int64, c_void_p

import torch
from torch import Tensor

from quantkit.ops.operands import vector_length
from quantkit.runtime.gpu import has_kernels
from quantkit.runtime.launch import KernelSpec, fields, instantiate, load_kernel


class _Arguments(Structure):
    _fields_ = (
        *fields(c_void_p, "logits token on_host"),
        *fields(c_int64, "logits_stride token_stride"),
    )


@functools.cache
def kernel_spec(dtype: torch.dtype, width: int, count: int) -> KernelSpec:
    instance = instantiate("pick_token", dtype, width, count)
    return KernelSpec("pick_token.cuh", instance, _Arguments, 1024)


def pick_token(logits: Tensor, tokens: Tensor, on_host: Tensor) -> None:
    """Writes each row's argmax to `tokens`, and with whether it is finite to pinned `on_host`."""
    if not has_kernels(logits):
        on_host[:, 0], on_host[:, 1] = tokens.copy_(logits.argmax(1)), logits.amax(1).isfinite()
        return
    logits, width = logits.contiguous(), logits.shape[1]
    spec = kernel_spec(logits.dtype, width, vector_length(width, logits.itemsize, logits))
    addresses = logits.data_ptr(), tokens.data_ptr(), on_host.data_ptr()
    arguments = _Arguments(*addresses, width, tokens.stride(0))
    load_kernel(spec, logits.get_device()).launch((len(logits), 1), arguments)
