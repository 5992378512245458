"""Compile one instance of a kernel template with NVRTC, through a cache on disk."""

import functools
import hashlib
import os
import uuid
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

from quantkit.errors import warn_once

# NVRTC 13.0 takes a generic lambda for a host function unless the default is the device.
_FLAGS = ("--std=c++17", "-default-device", "--generate-line-info", "--ptxas-options=--verbose")


class Binary(NamedTuple):
    symbol: str
    cubin: bytes


def cache_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("QUANTKIT_CACHE") or home / "quantkit")


def cached_binary(source: str, instance: str, arch: str) -> Binary:
    """The machine code of `instance`, such as `dequantize<f16, ...>`, which `source` defines."""
    from cuda.bindings import nvrtc

    identity = (_headers(), source, instance, arch, _FLAGS, nvrtc.nvrtcVersion()[1:])
    path = cache_folder() / f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:40]}.kernel"
    # An entry is a SHA-256 digest of the rest, then the symbol, a line break and the cubin.
    entry = path.read_bytes() if os.access(path, os.R_OK) else b""
    if entry[:32] == hashlib.sha256(entry[32:]).digest():
        symbol, _, cubin = entry[32:].partition(b"\n")
        return Binary(symbol.decode(), cubin)
    binary, _ = compile_kernel(source, instance, arch)
    body = binary.symbol.encode() + b"\n" + binary.cubin
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{uuid.uuid4().hex}")
        draft.write_bytes(hashlib.sha256(body).digest() + body)
        draft.replace(path)
    except OSError as error:
        warn_once(
            f"cannot keep compiled kernels in {path.parent} ({error.strerror}), so each process "
            "compiles them again; set QUANTKIT_CACHE to a writable folder"
        )
    return binary


def compile_kernel(source: str, instance: str, arch: str) -> tuple[Binary, str]:
    """Compile without the cache, and without a GPU. Also returns the compiler's report."""
    from cuda.bindings import nvrtc

    names, texts = zip(*_headers(), strict=True)
    program = checked(
        nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", len(names), texts, names)
    )
    try:
        checked(nvrtc.nvrtcAddNameExpression(program, instance.encode()))
        flags = [flag.encode() for flag in (*_FLAGS, f"-arch={arch}", f"-I{cuda_headers()}")]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        log = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(program)))
        checked(nvrtc.nvrtcGetProgramLog(program, log))
        report = log.rstrip(b"\0").decode(errors="replace")
        if status:
            raise RuntimeError(f"NVRTC could not compile {instance} for {arch}:\n{report}")
        cubin = bytearray(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        symbol = checked(nvrtc.nvrtcGetLoweredName(program, instance.encode()))
        return Binary(symbol.decode(), bytes(cubin)), report
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def why_cannot_compile(capability: int) -> str | None:
    """What stands in the way of compiling for this compute capability (80 for 8.0), if anything."""
    try:
        from cuda.bindings import nvrtc

        supported = checked(nvrtc.nvrtcGetSupportedArchs())
        headers = cuda_headers()
    except (ImportError, RuntimeError) as error:
        return f"NVRTC, which PyTorch's CUDA wheels bring, did not load ({error})"
    if headers is None:
        return "the CUDA headers are missing; install nvidia-cuda-runtime"
    return None if capability in supported else f"this NVRTC does not know sm_{capability}"


@functools.cache
def cuda_headers() -> str | None:
    from cuda.pathfinder import find_nvidia_header_directory

    folder: str | None = find_nvidia_header_directory("cudart")
    return folder


@functools.cache
def _headers() -> list[tuple[bytes, bytes]]:
    files = resources.files("quantkit.csrc").iterdir()
    return sorted((f.name.encode(), f.read_bytes()) for f in files if f.name.endswith(".cuh"))


def checked(result: tuple[Any, ...]) -> Any:
    """The value that a call of NVRTC or the CUDA driver returns after its status."""
    if result[0]:
        raise RuntimeError(f"CUDA failed with {result[0].name}")
    return result[-1]
