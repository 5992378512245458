"""What a GPU offers, and whether our kernels can run on it."""

import functools
from typing import Any, NamedTuple

import torch

from quantkit.errors import warn_once
from quantkit.runtime.compiler import why_cannot_compile


class Gpu(NamedTuple):
    capability: int  # 90 for compute capability 9.0
    multiprocessors: int
    shared_bytes: int  # the most that one block can have

    @property
    def arch(self) -> str:
        return "sm_90a" if self.capability == 90 else f"sm_{self.capability}"


@functools.cache
def why_no_kernels(index: int) -> str | None:
    """The reason why CUDA device `index` cannot run our kernels, if there is one."""
    if torch.version.hip:
        return "they are written for NVIDIA GPUs"
    major, minor = torch.cuda.get_device_capability(index)
    if major < 8:
        return f"they need compute capability 8.0 or later, and it has {major}.{minor}"
    return why_cannot_compile(10 * major + minor)


def has_kernels(tensor: torch.Tensor) -> bool:
    """Whether our kernels run where this tensor lies. On a GPU where they cannot, says why."""
    if not tensor.is_cuda:
        return False
    if reason := why_no_kernels(tensor.get_device()):
        warn_once(f"{tensor.device} runs plain torch, far slower than our kernels, since {reason}")
    return not reason


@functools.cache
def describe(index: int) -> Gpu:
    gpu: Any = torch.cuda.get_device_properties(index)  # its stubs lack the opt-in size
    capability = 10 * gpu.major + gpu.minor
    return Gpu(capability, gpu.multi_processor_count, gpu.shared_memory_per_block_optin)
