"""Load a compiled kernel onto a device, and launch it on torch's current stream.

Every kernel takes one struct, which a ctypes.Structure mirrors. Launches overlap with the kernel
before them from sm_90 on, so every kernel must call `wait_for_previous_kernel` (csrc/ptx.cuh).
"""

import ctypes
import functools
import itertools
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from quantkit.compat import raw_stream_getter
from quantkit.runtime.compiler import cached_binary, checked
from quantkit.runtime.gpu import describe
from quantkit.sizes import ceil_div

TensorMap = ctypes.c_uint8 * 128
C_TYPES = {
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "double",
    torch.bool: "bool",
    torch.uint8: "u8",
    torch.int32: "int",
    torch.int64: "i64",
}


class KernelSpec(NamedTuple):
    """An instance of a kernel template, the type of its argument, and the shape of its blocks."""

    header: str
    instance: str
    arguments: type[ctypes.Structure]
    threads: int
    shared_bytes: int = 0
    cluster: int = 1
    code: str = ""  # C++ that the instance needs besides the header

    @property
    def source(self) -> str:
        """It compiles only if both sides give the argument the same size."""
        size = ctypes.sizeof(self.arguments)
        check = f"static_assert(argument_bytes({self.instance}) == {size});"
        return f'#include "{self.header}"\nusing namespace quantkit;\n{self.code}\n{check}\n'


def fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    """Fields of one type, for a Structure."""
    return [(name, kind) for name in names.split()]


def instantiate(template: str, *arguments: object) -> str:
    """C++ for a template with these arguments: numbers, booleans, dtypes or C++ text."""

    def spell(value: object) -> str:
        if isinstance(value, torch.dtype):
            return C_TYPES[value]
        return str(value).lower() if isinstance(value, bool) else str(value)

    return f"{template}<{', '.join(map(spell, arguments))}>"


class CudaKernel:
    def __init__(self, spec: KernelSpec, device: int) -> None:
        cuda, gpu = _driver(), describe(device)
        binary = cached_binary(spec.source, spec.instance, gpu.arch)
        with _in_context(device):
            module = checked(cuda.cuModuleLoadData(binary.cubin))
            self._function = checked(cuda.cuModuleGetFunction(module, binary.symbol.encode()))
            limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(cuda.cuFuncSetAttribute(self._function, limit, spec.shared_bytes))
        self._spec, self.device, self._overlaps = spec, device, gpu.capability >= 90
        self._cuda, self._context = cuda, int(_context(device))
        self._stream = raw_stream_getter()
        self._config = functools.lru_cache(256)(self._make_config)

    def launch(self, grid: tuple[int, int], arguments: ctypes.Structure) -> None:
        cuda = self._cuda
        if int(cuda.cuCtxGetCurrent()[1]) != self._context:  # another device, or a new thread
            with _in_context(self.device):
                return self.launch(grid, arguments)
        config = self._config(grid, self._stream(self.device))
        pointer = ctypes.c_void_p(ctypes.addressof(arguments))  # an array of one parameter
        result = cuda.cuLaunchKernelEx(config, self._function, ctypes.addressof(pointer), 0)
        if result[0]:
            raise RuntimeError(f"launching {self._spec.instance} failed with {result[0].name}")

    def _make_config(self, grid: tuple[int, int], stream: int) -> Any:
        cuda, spec = self._cuda, self._spec
        attributes, ids = [], cuda.CUlaunchAttributeID
        if self._overlaps:
            overlap = cuda.CUlaunchAttribute()
            overlap.id = ids.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            overlap.value.programmaticStreamSerializationAllowed = 1
            attributes.append(overlap)
        if spec.cluster > 1:
            cluster = cuda.CUlaunchAttribute()
            cluster.id = ids.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            size = cluster.value.clusterDim
            size.x, size.y, size.z = spec.cluster, 1, 1
            attributes.append(cluster)
        config = cuda.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = *grid, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = spec.threads, 1, 1
        config.sharedMemBytes, config.hStream = spec.shared_bytes, cuda.CUstream(stream)
        config.attrs, config.numAttrs = attributes, len(attributes)
        return config


@functools.cache
def load_kernel(spec: KernelSpec, device: int) -> CudaKernel:
    return CudaKernel(spec, device)


def launch_over(
    threads: int, spec: KernelSpec, beside: torch.Tensor, arguments: ctypes.Structure
) -> None:
    """Launch a row of blocks with at least `threads` threads in all, on the device of `beside`."""
    load_kernel(spec, beside.get_device()).launch((ceil_div(threads, spec.threads), 1), arguments)


def load_kernels(specs: Iterable[KernelSpec], device: int) -> None:
    """Compile side by side, which NVRTC allows, so that a first call waits for the slowest only."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(load_kernel, set(specs), itertools.repeat(device)))


@functools.lru_cache(4096)
def tensor_map(
    device: int,
    address: int,
    item_bytes: int,
    rows: int,
    columns: int,
    stride: int,
    box_rows: int,
    box_bytes: int = 128,
) -> Any:
    """Describe a matrix to Hopper's TMA, in boxes that are swizzled if they are 128 bytes wide.

    The result depends on these numbers alone, so it stays right when the memory is reused.
    """
    cuda = _driver()
    u32, u64 = cuda.cuuint32_t, cuda.cuuint64_t
    swizzle = "128B" if box_bytes == 128 else "NONE"
    with _in_context(device):
        result = cuda.cuTensorMapEncodeTiled(
            getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * item_bytes}"),
            2,
            address,
            [u64(columns), u64(rows)],
            [u64(stride * item_bytes)],
            [u32(box_bytes // item_bytes), u32(box_rows)],
            [u32(1), u32(1)],
            cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(cuda.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
            cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    return TensorMap.from_buffer_copy(ctypes.string_at(checked(result).getPtr(), 128))


@functools.cache
def _driver() -> Any:
    from cuda.bindings import driver  # absent beside a CPU build of torch

    return driver


@functools.cache
def _context(device: int) -> Any:
    """The device's primary context, which torch uses too."""
    cuda = _driver()
    return checked(cuda.cuDevicePrimaryCtxRetain(checked(cuda.cuDeviceGet(device))))


@contextmanager
def _in_context(device: int) -> Iterator[None]:
    checked(_driver().cuCtxPushCurrent(_context(device)))
    try:
        yield
    finally:
        checked(_driver().cuCtxPopCurrent())
