"""Put our codes into a GGUF file that llama.cpp's converter wrote from the dense values.

The converter renames, stacks and permutes, in its own way for each architecture. So each row that
it wrote is looked up by a hash of its values, and replaced by our row in ggml's blocks.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from quantkit.checkpoint.manifest import PackedEntry, is_packed
from quantkit.checkpoint.reader import Checkpoint
from quantkit.checkpoint.sources.gguf import gguf_package
from quantkit.checkpoint.tensor_file import as_bytes
from quantkit.errors import QuantkitError
from quantkit.formats.foreign import our_blocks
from quantkit.schemes import Scheme
from quantkit.weight import QuantizedWeight, rows_per_piece

FLOAT_TYPES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
_BLOCK = 32  # weights
_AUTHOR = "general.quantized_by", "quantkit"
_CPU = torch.device("cpu")

Numbers = NDArray[np.int64]


class _Type(NamedTuple):
    block_bytes: int
    bits: int
    zero_point: int | None = None  # where it is always the same
    file_type: str = ""  # where its name is not the type's


TYPES = {
    "MXFP4": _Type(17, 4, file_type="MXFP4_MOE"),
    "IQ4_NL": _Type(18, 4),
    "Q4_0": _Type(18, 4, 8),
    "Q4_1": _Type(20, 4),
    "Q5_0": _Type(22, 5, 16),
    "Q8_0": _Type(34, 8, 0),  # its codes are signed
}


def is_ours(path: Path) -> bool:
    """`write` puts this field first, where it is found without parsing the vocabulary."""
    with path.open("rb") as file:
        start = file.read(200)
    return start.startswith(b"GGUF") and all(word.encode() in start for word in _AUTHOR)


def ggml_type(scheme: Scheme) -> str:
    return scheme.ggml_types[scheme.zero_point]


def obstacle(entry: PackedEntry) -> str:
    scheme = entry.packing.scheme
    if scheme.zero_point not in scheme.ggml_types:
        return f"no block of ggml holds {scheme.format}{' with zero points' * scheme.zero_point}"
    if entry.shape[-1] % _BLOCK:
        return f"their inputs are no multiple of {_BLOCK}"
    if entry.packing.scale_dtype == torch.float32:
        return "ggml's scales are float16, and theirs float32 (quantize with --dtype float16)"
    return "they have an activation order" if entry.packing.ordered else ""


def _scale_obstacle(checkpoint: Checkpoint, entry: PackedEntry) -> str:
    if entry.packing.scheme.scale_fields:  # ggml stores the same bytes
        return ""
    reach = 15 if ggml_type(entry.packing.scheme) == "Q4_1" else 1  # its offset, in scales
    for piece in checkpoint.stored[f"{entry.name}_scale"].pieces():
        if (piece.half().float() != piece.float()).any() or (piece.half() * reach).isinf().any():
            return "their scales do not fit float16 (quantize with --dtype float16)"
    return ""


def encode(weight: QuantizedWeight) -> Tensor:
    """Rows of blocks: a scale, Q4_1's float16 offset or Q5_0's fifth bits, and then 32 codes."""
    (n, k), scheme, kind = weight.shape, weight.scheme, ggml_type(weight.scheme)
    groups = torch.arange(0, k, _BLOCK) // scheme.group_width(k)
    codes, scales = weight.codes().reshape(n, -1, _BLOCK), weight.scales[:, groups, None]
    zeros = scheme.midpoint if weight.zeros is None else weight.zeros[:, groups, None]
    parts = [scales if scheme.scale_fields else scales.half().view(torch.uint8)]
    if kind == "Q4_1":
        parts.append(scales.float().mul(zeros).neg_().half().view(torch.uint8))
    elif (theirs := TYPES[kind].zero_point) is not None:
        codes = codes - zeros + theirs
    if kind == "Q5_0":
        parts.append(torch.from_numpy(np.packbits((codes >> 4).numpy(), -1, "little")))
    # A byte of nibbles holds the codes j and j + 16, the former in the low one.
    parts.append(codes if kind == "Q8_0" else codes[..., :16] & 15 | codes[..., 16:] << 4)
    return torch.cat(parts, -1).flatten(1)


def _hashes(rows: Tensor) -> Numbers:
    hashes = [xxhash.xxh3_64_intdigest(row) for row in rows.float().add(0).numpy()]  # -0 to 0
    return np.array(hashes, np.uint64).view(np.int64)


class Rows:
    """A checkpoint's rows as ggml's blocks, in the file `store`, by the hash of their values.

    `dtype` is the one that the converter is given them in.
    """

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype, store: BinaryIO) -> None:
        self.store = store
        self.unplaced: dict[str, str] = {}  # our tensors that stay dense, and why
        self._by_name: dict[str, Numbers] = {}
        found: dict[tuple[str, int], list[Numbers]] = {}
        for entry in filter(is_packed, checkpoint.entries.values()):
            if why := obstacle(entry) or _scale_obstacle(checkpoint, entry):
                self.unplaced[entry.name] = why
                continue
            scheme, k = entry.packing.scheme, entry.shape[-1]
            if (kind := (ggml_type(scheme), k)) not in found:
                zeros = torch.zeros(1, _row_bytes(*kind), dtype=torch.uint8)
                found[kind] = [self._add(torch.zeros(1, k), zeros)]  # converters pad vocabularies
            pieces = [
                self._add(weight.dequantize(dtype), encode(weight))
                for _, weight in our_blocks(checkpoint, entry.name)
            ]
            found[kind] += pieces
            self._by_name[entry.name] = np.concatenate([piece[0] for piece in pieces])
        tables = {kind: np.concatenate(pieces, 1) for kind, pieces in found.items()}
        self._tables = {kind: table[:, table[0].argsort()] for kind, table in tables.items()}
        self._placed: list[Numbers] = []

    def _add(self, values: Tensor, blocks: Tensor) -> Numbers:
        """Each row's hash, above its place in the store."""
        places = self.store.tell() + np.arange(len(blocks)) * blocks.shape[1]
        self.store.write(as_bytes(blocks))
        return np.stack([_hashes(values), places])

    def find(self, hashes: Numbers, k: int) -> tuple[str, Numbers] | None:
        """The type in which we have all of these rows, and their places."""
        for (kind, width), (known, places) in self._tables.items():
            at = np.searchsorted(known, hashes).clip(max=len(known) - 1)
            if width == k and (known[at] == hashes).all():
                self._placed.append(hashes)
                return kind, places[at]
        return None

    def note_unplaced(self) -> None:
        placed = np.sort(np.concatenate([*self._placed, _hashes(torch.zeros(1, 1))]))
        for name, hashes in self._by_name.items():
            if (placed[np.searchsorted(placed, hashes).clip(max=len(placed) - 1)] != hashes).any():
                self.unplaced[name] = "the converter changed or left out some of their rows"


def _row_bytes(kind: str, k: int) -> int:
    return k // _BLOCK * TYPES[kind].block_bytes


def write(dense: Path, rows: Rows, dtype: torch.dtype, output: Path) -> None:
    """Copy the converter's file. Its tensors are not mapped, as mapped pages count as memory."""
    gguf = gguf_package()
    reader = gguf.GGUFReader(dense)
    writer = gguf.GGUFWriter(output, reader.fields["general.architecture"].contents())
    with dense.open("rb") as source:
        found = [_find(source, tensor, rows, dtype) for tensor in reader.tensors]
        sizes: dict[str, int] = {}
        for tensor, match in zip(reader.tensors, found, strict=True):
            shape, kind, nbytes = tensor.shape[::-1].tolist(), tensor.tensor_type, tensor.n_bytes
            if match:
                kind = gguf.GGMLQuantizationType[match[0]]
                nbytes = len(match[1]) * _row_bytes(match[0], shape[-1])
                sizes[match[0]] = sizes.get(match[0], 0) + nbytes
            writer.add_tensor_info(tensor.name, shape, np.dtype(np.int8), nbytes, kind)
        if not sizes:
            raise QuantkitError("the converter kept no packed tensor's rows; convert --to dense")
        writer.add_string(*_AUTHOR)
        most = max(sizes, key=sizes.__getitem__)
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{TYPES[most].file_type or most}"])
        for key, field in reader.fields.items():
            if not key.startswith("GGUF.") and key not in writer.kv_data[0]:
                writer.add_key_value(key, field.contents(), *field.types)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        writer.close()
        with output.open("ab") as target:
            for tensor, match in zip(reader.tensors, found, strict=True):
                target.write(bytes(-target.tell() % int(reader.alignment)))
                if match is None:
                    target.writelines(_pieces(source, tensor, 1 << 22))
                    continue
                size = _row_bytes(match[0], int(tensor.shape[0]))
                for place in match[1].tolist():
                    rows.store.seek(place)
                    target.write(rows.store.read(size))
            target.write(bytes(-target.tell() % int(reader.alignment)))
    rows.note_unplaced()


def _find(
    file: BinaryIO, tensor: Any, rows: Rows, dtype: torch.dtype
) -> tuple[str, Numbers] | None:
    """In a 16-bit file, the converter keeps in float32 what llama.cpp wants so."""
    if len(tensor.shape) < 2 or tensor.tensor_type.name != FLOAT_TYPES[dtype]:
        return None
    k = int(tensor.shape[0])
    pieces = _pieces(file, tensor, rows_per_piece(k, _CPU) * k * dtype.itemsize)
    hashes = [_hashes(torch.frombuffer(bytearray(p), dtype=dtype).view(-1, k)) for p in pieces]
    return rows.find(np.concatenate(hashes), k)


def _pieces(file: BinaryIO, tensor: Any, size: int) -> Iterator[bytes]:
    file.seek(int(tensor.data_offset))
    for start in range(0, tensor.n_bytes, size):
        yield file.read(min(size, tensor.n_bytes - start))
