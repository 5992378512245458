"""The safetensors container, read and written a range at a time.

The safetensors library parses and validates headers. It cannot move the data: it reads and writes
whole tensors, and writes a file at once, so memory would grow with the model.
"""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from io import FileIO
from itertools import accumulate
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from quantkit.errors import QuantkitError
from quantkit.sizes import ceil_div

MAX_JSON_BYTES = 200_000_000  # room for an index of MAX_TENSORS
MAX_TENSORS = 1_000_000  # a trillion-parameter model in FP8 has some 140,000
PIECE_BYTES = 1 << 22
DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


@dataclass(frozen=True)
class TensorSpec:
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{DTYPE_NAMES[self.dtype]} {list(self.shape)}"


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor lies. Positions count elements of the flattened tensor."""

    spec: TensorSpec
    path: Path
    offset_bytes: int

    def read(
        self, start: int, count: int, runs: int = 1, stride: int = 0, *, pinned: bool = False
    ) -> Tensor:
        """[runs, count] elements: runs of `count` that begin `stride` apart."""
        nbytes = runs * count * self.spec.dtype.itemsize
        # The device is named because loaders make meta the default.
        data = torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=pinned)
        with FileIO(self.path) as file:
            for view in self._seek_runs(file, data, start, runs, stride):
                while view:
                    if not (done := file.readinto(view)):
                        raise QuantkitError(f"{self.path} was cut short while it was being read")
                    view = view[done:]
        return data.view(self.spec.dtype).view(runs, count)

    def write(self, start: int, data: Tensor, runs: int = 1, stride: int = 0) -> None:
        """The inverse of `read`, into a file that exists."""
        with FileIO(self.path, "r+") as file:
            for view in self._seek_runs(file, data, start, runs, stride):
                while view:
                    view = view[file.write(view) :]

    def _seek_runs(
        self, file: FileIO, data: Tensor, start: int, runs: int, stride: int
    ) -> Iterator[memoryview]:
        whole = as_bytes(data)
        if stride * runs == len(whole) // self.spec.dtype.itemsize:  # the runs touch
            runs = 1
        run_bytes = len(whole) // runs
        for run in range(runs):
            file.seek(self.offset_bytes + (start + run * stride) * self.spec.dtype.itemsize)
            yield whole[run * run_bytes : (run + 1) * run_bytes]

    def whole(self) -> Tensor:
        if not self.spec.numel:
            return torch.empty(self.spec.shape, dtype=self.spec.dtype)
        return self.read(0, self.spec.numel).view(self.spec.shape)

    def on(self, device: torch.device) -> Tensor:
        """A GPU gets it in pinned pieces, which are reused. Fresh pages are slow to fault in."""
        if device.type != "cuda":
            return self.whole().to(device)
        flat = torch.empty(self.spec.numel, dtype=self.spec.dtype, device=device)
        for start, count in self.spans():
            piece = self.read(start, count, pinned=True).flatten()
            flat[start : start + count].copy_(piece, non_blocking=True)
        return flat.view(self.spec.shape)

    def spans(self) -> Iterator[tuple[int, int]]:
        """The start and the count of each piece."""
        step = PIECE_BYTES // self.spec.dtype.itemsize
        for start in range(0, self.spec.numel, step):
            yield start, min(step, self.spec.numel - start)

    def pieces(self) -> Iterator[Tensor]:
        return (self.read(start, count) for start, count in self.spans())


@dataclass(frozen=True)
class DerivedTensor(StoredTensor, ABC):
    """A source's tensor whose values are computed from its file's bytes, or gathered from them."""

    @abstractmethod
    def window(self, rows: range, columns: range) -> Tensor:
        """Part of the tensor, seen as a matrix whose columns are its last axis."""

    def on(self, device: torch.device) -> Tensor:
        return self.whole().to(device)  # a piece may cost as much as the whole

    def read(
        self, start: int, count: int, runs: int = 1, stride: int = 0, *, pinned: bool = False
    ) -> Tensor:
        width = self.spec.shape[-1] if self.spec.shape else 1
        row, column = divmod(start, width)
        if column + count <= width and (runs == 1 or stride == width):
            return self.window(range(row, row + runs), range(column, column + count))
        if runs == 1 and count < width:  # the end of one long row, and the start of the next
            head = self.read(start, width - column)
            return torch.cat([head, self.read(start + width - column, count - width + column)], 1)
        end = start + (runs - 1) * stride + count
        rows = self.window(range(row, ceil_div(end, width)), range(width))
        return rows.flatten()[column:].as_strided((runs, count), (stride, 1)).contiguous()


def as_bytes(tensor: Tensor) -> memoryview:
    """The tensor's bytes; a view of them if it is contiguous and on the CPU."""
    if not tensor.numel():
        return memoryview(b"")
    return tensor.contiguous().view(-1).cpu().view(torch.uint8).numpy().data


def same_bytes(one: StoredTensor, other: StoredTensor) -> bool:
    """Bytes rather than values, so that NaN equals NaN."""
    pairs = zip(one.pieces(), other.pieces(), strict=True)
    return one.spec == other.spec and all(
        bytes(as_bytes(a)) == bytes(as_bytes(b)) for a, b in pairs
    )


def parse_json(text: bytes | str, what: object, kind: type = dict) -> Any:
    """A JSON object or list. Bytes may carry the byte-order mark that Windows editors add."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise QuantkitError(
            f"{what} is not valid JSON ({error}); repair it or fetch it again"
        ) from None
    if not isinstance(value, kind):
        shape = "object" if kind is dict else "list"
        raise QuantkitError(f"{what} must hold a JSON {shape}; fetch it again")
    return value


def check_fetched(path: Path) -> None:
    if not path.is_file():
        raise QuantkitError(f"{path} is missing; fetch it again")
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise QuantkitError(f"{path} is a Git LFS pointer, not the file; run `git lfs pull`")


def check_tensor_count(count: int, owner: object) -> None:
    if count > MAX_TENSORS:
        raise QuantkitError(
            f"{owner} has {count:,} tensors, over the limit of {MAX_TENSORS:,}; split the model"
        )


def read_json(path: Path) -> dict[str, Any]:
    check_fetched(path)
    if path.stat().st_size > MAX_JSON_BYTES:
        raise QuantkitError(f"{path} is over the limit of {MAX_JSON_BYTES:,} bytes for a JSON file")
    return dict(parse_json(path.read_bytes(), path))


def write_json(path: Path, value: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def parse_spec(dtype: object, shape: object) -> TensorSpec:
    if not isinstance(dtype, str) or dtype not in DTYPES:
        raise ValueError(f"the dtype {dtype!r} is not supported")
    if (
        not isinstance(shape, list)
        or len(shape) > 32
        or not all(type(n) is int and n >= 0 for n in shape)
        or math.prod(filter(None, shape)) >= 1 << 56
    ):
        raise ValueError(f"{shape!r:.80} is not a shape")
    return TensorSpec(DTYPES[dtype], tuple(shape))


def read_header(path: Path) -> tuple[dict[str, StoredTensor], dict[str, Any]]:
    """A file's tensors and metadata, once its header is known to account for every byte."""
    check_fetched(path)
    tensors = {}
    try:
        with safetensors.safe_open(path, "numpy", backend="pread") as file:
            check_tensor_count(len(names := file.offset_keys()), path)
            end = path.stat().st_size
            for name in reversed(names):  # the library has checked that they leave no gap
                tensor = file.get_slice(name)
                spec = parse_spec(tensor.get_dtype(), tensor.get_shape())
                tensors[name] = StoredTensor(spec, path, end := end - spec.nbytes)
            return dict(reversed(tensors.items())), file.metadata() or {}
    except QuantkitError:
        raise
    except (safetensors.SafetensorError, ValueError) as error:
        raise QuantkitError(
            f"{path} is truncated, damaged or not a safetensors file ({error}); fetch it again"
        ) from None


class TensorFileWriter:
    """A file whose offsets are fixed up front, so that tensors can be written in any order.

    The header comes last: until `finish`, no reader accepts the file.
    """

    def __init__(
        self,
        path: Path,
        specs: Iterable[tuple[str, TensorSpec]],
        longest_metadata: Mapping[str, str],
    ) -> None:
        self.path = path
        ordered = dict(sorted(specs, key=lambda item: -item[1].dtype.itemsize))  # keeps alignment
        *starts, end = accumulate((spec.nbytes for spec in ordered.values()), initial=0)
        placed = list(zip(ordered, ordered.values(), starts, strict=True))
        self._table = {
            name: {
                "dtype": DTYPE_NAMES[spec.dtype],
                "shape": spec.shape,
                "data_offsets": (start, start + spec.nbytes),
            }
            for name, spec, start in placed
        }
        self._data_start = ceil_div(8 + len(self._header(longest_metadata)), 64) * 64
        self.tensors = {
            n: StoredTensor(spec, path, self._data_start + at) for n, spec, at in placed
        }
        with path.open("ab") as file:  # whatever an earlier run or another rank wrote stays
            if file.tell() != self._data_start + end:
                file.truncate(self._data_start + end)

    def _header(self, metadata: Mapping[str, str]) -> bytes:
        header = {"__metadata__": {"format": "pt", **metadata}, **self._table}
        return json.dumps(header, separators=(",", ":")).encode()

    def finish(self, metadata: Mapping[str, str]) -> None:
        header, room = self._header(metadata), self._data_start - 8
        if len(header) > room:
            raise ValueError(f"the header of {self.path} outgrew the {room} bytes kept for it")
        with self.path.open("r+b") as file:
            file.write(room.to_bytes(8, "little") + header.ljust(room))
