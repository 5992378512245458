"""`compute="fp8"`: when activations are rounded to e4m3, and how."""

import functools
from ctypes import Structure, c_int64, c_void_p

import torch
from torch import Tensor

from quantkit.errors import QuantkitError, warn_once
from quantkit.runtime.gpu import describe, why_no_kernels
from quantkit.runtime.launch import KernelSpec, fields, instantiate, load_kernel
from quantkit.schemes import Scheme
from quantkit.sizes import ceil_div

FP8 = "fp8"
_LARGEST = 448.0


def check_compute(compute: object) -> None:
    if compute not in (None, FP8):
        raise QuantkitError(f"compute must be {FP8!r} or left out, not {compute!r}")


def takes(scheme: Scheme) -> bool:
    """With smaller groups, scaling their sums costs more than 8 bits save."""
    if not (is_taken := scheme.has_fp8_kernel and scheme.group_size != 32):
        _decline(f"it is for int4 in groups of 64 or more, not {scheme.name}")
    return is_taken


def fewest_tokens(scheme: Scheme) -> int:
    """With fewer, 16 bits are as fast on an H100."""
    return 2048 if scheme.group_size == 64 else 256


def applies(x: Tensor, scheme: Scheme) -> bool:
    """The width of the layer has no say, so that joining layers changes no result."""
    if not takes(scheme) or x.shape[:-1].numel() < fewest_tokens(scheme):
        return False
    if x.is_cpu:
        warn_once("on a CPU, fp8 rounds the activations as a GPU would, but gains no speed")
        return True
    reason = _why_not_on(x.get_device(), x.dtype) if x.is_cuda else "it needs a Hopper GPU"
    if reason:
        _decline(reason)
    return not reason


@functools.cache
def _why_not_on(device: int, dtype: torch.dtype) -> str | None:
    if why_no_kernels(device) or describe(device).capability != 90:
        return "it needs our kernels on a Hopper GPU"
    return None if dtype.itemsize == 2 else "it needs float16 or bfloat16 activations"


def _decline(reason: str) -> None:
    warn_once(f"computing without fp8, since {reason}")


def rounded(x: Tensor) -> Tensor:
    """In float32, the values that the tensor cores multiply. Infinity or NaN makes its row NaN."""
    largest = x.abs().amax(-1, keepdim=True).float().clamp(min=2.0**-64)
    # Dividing a Python number would multiply by a reciprocal, which rounds differently.
    scaled = x * (torch.full_like(largest, _LARGEST) / largest)
    return scaled.to(torch.float8_e4m3fn).float() * (largest / _LARGEST)


class _Arguments(Structure):
    _fields_ = (*fields(c_void_p, "x y scales"), ("x_stride", c_int64))


@functools.cache
def kernel_spec(dtype: torch.dtype, k: int) -> KernelSpec:
    threads = min(max(1 << (ceil_div(k, 32) - 1).bit_length(), 32), 512)
    instance = instantiate("round_to_fp8", dtype, k, threads)
    return KernelSpec("fp8.cuh", instance, _Arguments, threads)


def launch(x: Tensor, address: int, stride: int, m: int, k: int) -> tuple[Tensor, Tensor]:
    """The bytes that the matmul reads, and each token's scale. x's rows lie at `address`."""
    y = x.new_empty((m, k + -k % 128), dtype=torch.uint8)
    scales = x.new_empty(m + 256, dtype=torch.float32)  # a tile reads all its columns'
    arguments = _Arguments(address, y.data_ptr(), scales.data_ptr(), stride)
    load_kernel(kernel_spec(x.dtype, k), x.get_device()).launch((m, 1), arguments)
    return y, scales
