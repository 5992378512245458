"""Find where the tensors of a .bin, .pt or .ckpt file lie, without loading them or running code.

This drives the unpickler behind `torch.load(weights_only=True)` with storages on the meta device.
`torch.load` itself would read the older of torch's two formats whole.
"""

import io
import mmap
import os
import pickletools
import re
import struct
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, cast

import torch
from torch import Tensor

from quantkit.checkpoint import tensor_file
from quantkit.checkpoint.tensor_file import DTYPE_NAMES, DerivedTensor, StoredTensor, TensorSpec
from quantkit.compat import WeightsOnlyUnpickler
from quantkit.display import some_of
from quantkit.errors import QuantkitError

MAX_PICKLE_BYTES = 100_000_000  # of structure, not data; safetensors' limit for a header
_WRAPPERS = ("state_dict", "model_state_dict", "model", "module")  # what trainers nest weights in
_COLUMNS_MAPPED = 512


@dataclass(frozen=True)
class StridedTensor(DerivedTensor):
    """A view that was saved as it was, such as a transposed weight."""

    strides: tuple[int, ...]

    def window(self, rows: range, columns: range) -> Tensor:
        *leading, _ = self.spec.shape
        row_ids = torch.arange(rows.start, rows.stop, device="cpu")
        starts = torch.zeros_like(row_ids)
        for size, stride in zip(leading[::-1], self.strides[-2::-1], strict=True):
            starts += row_ids % size * stride
            row_ids //= size
        dtype, parts = self.spec.dtype, []
        with self.path.open("rb") as file:
            for some in torch.tensor(columns, device="cpu").split(_COLUMNS_MAPPED):  # type: ignore[no-untyped-call]
                # Mapped afresh each time, since every page touched counts as resident.
                with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as mapped:
                    count = (len(mapped) - self.offset_bytes) // dtype.itemsize
                    data = torch.frombuffer(
                        mapped, dtype=dtype, count=count, offset=self.offset_bytes
                    )
                    parts.append(data[starts[:, None] + some * self.strides[-1]])
        return torch.cat(parts, 1)


def read_pickle(path: Path) -> tuple[dict[str, StoredTensor], list[str]]:
    """The model's tensors, and a note of whatever else the file holds."""
    tensor_file.check_fetched(path)
    storages, others = _Storages(path), list[str]()
    with path.open("rb") as file:
        try:
            read = _read_zip if file.peek(2)[:2] == b"PK" else _read_legacy
            saved, offsets = read(file, storages)
            found = dict(_named_tensors(_unwrap(saved, others), "", others))
            tensor_file.check_tensor_count(len(found), path)
            tensors = {name: storages.place(name, t, offsets) for name, t in found.items()}
        except QuantkitError:
            raise
        except Exception as error:  # a damaged pickle can fail in any way
            raise QuantkitError(
                f"{path} is truncated or is not a PyTorch weights file ({error}); fetch it again"
            ) from None
    note = f"These other entries of {path.name} were left out: {some_of(others)}."
    return tensors, [note] if others else []


class _Storages:
    """Hands out meta storages, and remembers which key of the file each stands for."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.nbytes: dict[str, int] = {}
        self.itemsize: dict[str, int] = {}
        self._keys: dict[torch.UntypedStorage, str] = {}

    def unpickle(self, file: IO[bytes]) -> Any:
        unpickler: Any = WeightsOnlyUnpickler(file, encoding="utf-8")
        unpickler.persistent_load = self._storage
        start = file.tell()
        try:
            return unpickler.load()
        except Exception as error:
            file.seek(start)
            for _ in pickletools.genops(file):  # raises, and runs nothing, if the pickle is cut
                pass
            wanted = re.search(r"GLOBAL (\S+)", str(error))
            why = (
                f"wants to run the code {wanted[1]}, which"
                if wanted
                else f"holds something ({error}) that"
            )
            raise QuantkitError(
                f"{self.path} {why} torch cannot load safely; if you trust the file, "
                "load it yourself and save its tensors as safetensors"
            ) from None

    def too_large(self) -> QuantkitError:
        return QuantkitError(
            f"the pickle in {self.path} is over the limit of {MAX_PICKLE_BYTES:,} bytes, tensors' "
            "data aside; save the tensors as safetensors"
        )

    def _storage(self, saved_id: tuple[Any, ...]) -> torch.TypedStorage:
        _, kind, key, _, count, *view = saved_id
        if any(view):
            raise ValueError("it holds storage views, from before torch 0.4")
        dtype = torch.uint8 if kind is torch.UntypedStorage else kind.dtype
        self.nbytes[key], self.itemsize[key] = count * dtype.itemsize, dtype.itemsize
        storage = torch.empty(self.nbytes[key], dtype=torch.uint8, device="meta").untyped_storage()
        self._keys[storage] = key
        return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)  # type: ignore[no-untyped-call]

    def place(self, name: str, tensor: Tensor, offsets: dict[str, int]) -> StoredTensor:
        path = self.path
        is_plain = tensor.layout == torch.strided and not tensor.is_neg() and not tensor.is_conj()
        key = self._keys.get(tensor.untyped_storage()) if is_plain else None
        if key is None or tensor.dtype not in DTYPE_NAMES:
            raise QuantkitError(f"{name} in {path} is not a plain dense tensor; save it as one")
        spec = TensorSpec(tensor.dtype, tuple(tensor.shape))
        reach = sum((n - 1) * step for n, step in zip(spec.shape, tensor.stride(), strict=True))
        first = int(tensor.storage_offset())
        if spec.numel and (first + reach + 1) * spec.dtype.itemsize > self.nbytes[key]:
            raise ValueError(f"{name} reaches past its storage")
        offset = offsets[key] + first * spec.dtype.itemsize
        if tensor.is_contiguous():
            return StoredTensor(spec, path, offset)
        return StridedTensor(spec, path, offset, tensor.stride())


def _read_zip(file: IO[bytes], storages: _Storages) -> tuple[Any, dict[str, int]]:
    with zipfile.ZipFile(file) as archive:
        records = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        if "constants.pkl" in records:
            raise QuantkitError(
                f"{storages.path} is a TorchScript program, which torch cannot load safely; "
                "if you trust it, save its state_dict as safetensors"
            )
        if records["data.pkl"].file_size > MAX_PICKLE_BYTES:
            raise storages.too_large()
        if "byteorder" in records and archive.read(records["byteorder"]) != b"little":
            raise ValueError("it is big-endian")
        saved = storages.unpickle(io.BytesIO(archive.read(records["data.pkl"])))
    offsets = {}
    for key, nbytes in storages.nbytes.items():
        record = records[f"data/{key}"]
        if record.compress_type != zipfile.ZIP_STORED or record.file_size != nbytes:
            raise ValueError(f"{record.filename} is compressed or has the wrong size")
        file.seek(record.header_offset)
        signature, name_bytes, extra_bytes = struct.unpack("<4s22xHH", file.read(30))
        if signature != b"PK\x03\x04":
            raise ValueError(f"{record.filename} is not where the archive says")
        offsets[key] = file.tell() + name_bytes + extra_bytes
    return saved, offsets


def _read_legacy(file: IO[bytes], storages: _Storages) -> tuple[Any, dict[str, int]]:
    """Five pickles, and then each storage's element count and bytes."""
    # Mapped, so that the limit holds however long a string the pickle asks for.
    size = min(os.fstat(file.fileno()).st_size, MAX_PICKLE_BYTES)
    with mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ) as mapped:
        head = cast(IO[bytes], mapped)
        try:
            if storages.unpickle(head) != torch.serialization.MAGIC_NUMBER:
                raise ValueError("torch.save did not write it")
            _protocol, _system, saved, keys = (storages.unpickle(head) for _ in range(4))
        except ValueError:
            if head.tell() < MAX_PICKLE_BYTES:
                raise
            raise storages.too_large() from None
        file.seek(head.tell())
    offsets = {}
    for key in keys:
        if int.from_bytes(file.read(8), "little") * storages.itemsize[key] != storages.nbytes[key]:
            raise ValueError("a storage has the wrong size")
        offsets[key] = file.tell()
        file.seek(storages.nbytes[key], io.SEEK_CUR)
    if file.tell() > file.seek(0, io.SEEK_END):
        raise ValueError("its last storage is cut short")
    return saved, offsets


def _unwrap(saved: Any, others: list[str]) -> Mapping[Any, Any]:
    if not isinstance(saved, Mapping):
        raise ValueError(f"it holds a {type(saved).__name__}, not a state dict")
    wrapper = next((key for key in _WRAPPERS if isinstance(saved.get(key), Mapping)), None)
    if wrapper is None:
        return saved
    others += [str(key) for key in saved if key != wrapper]
    return _unwrap(saved[wrapper], others)


def _named_tensors(
    saved: Mapping[Any, Any], prefix: str, others: list[str]
) -> Iterator[tuple[str, Tensor]]:
    for key, value in saved.items():
        if isinstance(value, Tensor):
            yield f"{prefix}{key}", value
        elif isinstance(value, Mapping):
            yield from _named_tensors(value, f"{prefix}{key}.", others)
        else:
            others.append(f"{prefix}{key}")
