"""What a shard says about itself. docs/format.md describes the fields."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeGuard

import torch
import xxhash
from torch import Tensor

from quantkit.checkpoint import tensor_file
from quantkit.checkpoint.tensor_file import DTYPE_NAMES, TensorSpec, as_bytes, parse_spec
from quantkit.errors import QuantkitError
from quantkit.schemes import Scheme
from quantkit.weight import FLOAT_DTYPES, QuantizedWeight

FORMAT_NAME = "quantkit"
FORMAT_VERSION = 2  # the newest
LAYOUT = "sm80"
# What each part appends to the source's key.
CODES, SCALE, ZERO, ORDER, TENSOR_SCALE = "", "_scale", "_zero", "_order", "_tensor_scale"
IMPORTED = "imported"  # the method of a weight that another tool quantized

Piece = QuantizedWeight | Tensor | dict[str, Tensor]  # a dict holds stored parts, by suffix

new_checksum = xxhash.xxh3_64


class NewerFormatError(QuantkitError):
    """The checkpoint may well be sound, but this version cannot read it."""

    def __init__(self, path: Path, feature: str) -> None:
        super().__init__(
            f"{path} uses {feature}, which this quantkit (format version {FORMAT_VERSION}) "
            "does not know; upgrade quantkit"
        )


@dataclass(frozen=True)
class Packing:
    """How a tensor is quantized. A `transposed` source is [..., K, N]."""

    scheme: Scheme
    method: str
    scale_dtype: torch.dtype
    transposed: bool = False
    ordered: bool = False  # its columns are stored in an activation order


@dataclass(frozen=True)
class Entry:
    """One tensor of the source and what becomes of it. A plan is a list of these.

    Writing fills in `checksums`, by part, and `record`, a method's own measurements.
    """

    name: str
    source: TensorSpec
    role: str
    packing: Packing | None = None
    why_dense: str = ""
    checksums: dict[str, str] = field(default_factory=dict)
    record: dict[str, float] = field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, ...]:
        """The logical shape: [..., N, K] if packed."""
        return transposed_shape(self.source.shape, bool(self.packing and self.packing.transposed))

    @property
    def parts(self) -> dict[str, TensorSpec]:
        """The stored tensors, by what they append to `name`."""
        if self.packing is None:
            return {CODES: self.source}
        scheme, shape = self.packing.scheme, self.shape
        groups = (*shape[:-1], scheme.groups(shape[-1]))
        parts = {
            CODES: TensorSpec(torch.int8, scheme.packed_shape(shape)),
            SCALE: TensorSpec(self.packing.scale_dtype, groups),
        }
        if scheme.zero_point:
            parts[ZERO] = TensorSpec(torch.uint8, groups)
        if self.packing.ordered:
            parts[ORDER] = TensorSpec(torch.int32, shape[-1:])
        if scheme.has_tensor_scale:
            parts[TENSOR_SCALE] = TensorSpec(torch.float32, (*shape[:-1], 1))
        return parts

    @property
    def nbytes(self) -> int:
        return sum(spec.nbytes for spec in self.parts.values())


class PackedEntry(Entry):
    """What `is_packed` narrows an entry to."""

    packing: Packing


def transposed_shape(shape: Sequence[int], transposed: bool) -> tuple[int, ...]:
    """From a stored shape to the logical one, or back."""
    return (*shape[:-2], shape[-1], shape[-2]) if transposed else tuple(shape)


def join_parts(
    parts: Mapping[str, Tensor], shape: Sequence[int], scheme: Scheme
) -> QuantizedWeight:
    """The weight that these stored tensors make, by what they append to its name."""
    zeros, order, tensor_scales = map(parts.get, (ZERO, ORDER, TENSOR_SCALE))
    return QuantizedWeight(parts[CODES], parts[SCALE], zeros, shape, scheme, order, tensor_scales)


def split_parts(value: Piece) -> dict[str, Tensor]:
    if not isinstance(value, QuantizedWeight):
        return {CODES: value} if isinstance(value, Tensor) else value
    parts = {CODES: value.qweight, SCALE: value.scales, ZERO: value.zeros, ORDER: value.order}
    parts[TENSOR_SCALE] = value.tensor_scales
    return {suffix: part.detach() for suffix, part in parts.items() if part is not None}


def is_packed(entry: Entry) -> TypeGuard[PackedEntry]:
    return entry.packing is not None


def can_pack(spec: TensorSpec) -> bool:
    return spec.dtype in FLOAT_DTYPES and len(spec.shape) in (2, 3) and spec.numel > 0


def checksum(pieces: Iterable[Tensor]) -> str:
    digest = new_checksum()
    for piece in pieces:
        digest.update(as_bytes(piece))
    return digest.hexdigest()


def text_checksum(text: str) -> str:
    return new_checksum(text.encode(errors="replace")).hexdigest()


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, new_checksum).hexdigest()


def version_of(entries: Iterable[Entry]) -> int:
    """The oldest format version that holds these entries, so that the most readers open them."""
    return max((e.packing.scheme.format_version for e in entries if e.packing), default=1)


def encode_manifest(entries: Sequence[Entry]) -> str:
    tensors = {entry.name: _encode_entry(entry) for entry in entries}
    return json.dumps({"version": version_of(entries), "tensors": tensors}, separators=(",", ":"))


def _encode_entry(entry: Entry) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "role": entry.role,
        "dtype": DTYPE_NAMES[entry.source.dtype],
        "shape": entry.shape,
        "checksums": entry.checksums,
    }
    if entry.packing is None:
        return fields | {"why_dense": entry.why_dense}
    return fields | {
        "layout": LAYOUT,
        "scheme": entry.packing.scheme.name,
        "method": entry.packing.method,
        "scale_dtype": DTYPE_NAMES[entry.packing.scale_dtype],
        "transposed": entry.packing.transposed,
        "record": entry.record,
    }


def check_version(version: object, path: Path) -> None:
    if type(version) is not int or version < 1:
        raise QuantkitError(f"{path} has no valid format version")
    if version > FORMAT_VERSION:
        raise NewerFormatError(path, f"format version {version}")


def decode_manifest(text: str, path: Path) -> list[Entry]:
    manifest = tensor_file.parse_json(text, f"the manifest of {path}")
    check_version(manifest.get("version"), path)
    entries = []
    for name, fields in _typed(manifest, "tensors", dict, path).items():
        try:
            entries.append(_decode_entry(name, fields, path))
        except NewerFormatError:
            raise
        except (AttributeError, ValueError) as error:
            raise QuantkitError(f"{path} has a bad manifest entry for {name}: {error}") from None
    return entries


def _typed(fields: dict[str, Any], key: str, kind: type, owner: object = "it") -> Any:
    if not isinstance(fields.get(key), kind):
        raise QuantkitError(f"{owner} has no valid {key!r}")
    return fields[key]


def _decode_entry(name: str, fields: dict[str, Any], path: Path) -> Entry:
    spec = parse_spec(fields.get("dtype"), fields.get("shape"))
    role, checksums = _typed(fields, "role", str), _typed(fields, "checksums", dict)
    if "scheme" not in fields:
        entry = Entry(name, spec, role, None, _typed(fields, "why_dense", str), checksums)
    else:
        if _typed(fields, "layout", str) != LAYOUT:
            raise NewerFormatError(path, f"the layout {fields['layout']!r} for {name}")
        packing = Packing(
            Scheme.parse(_typed(fields, "scheme", str)),
            _typed(fields, "method", str),
            parse_spec(fields.get("scale_dtype"), []).dtype,
            _typed(fields, "transposed", bool),
            ORDER in checksums,
        )
        if not can_pack(spec) or packing.scale_dtype not in packing.scheme.scale_dtypes:
            raise QuantkitError(f"{spec} with {fields['scale_dtype']} scales cannot be packed")
        spec = TensorSpec(spec.dtype, transposed_shape(spec.shape, packing.transposed))
        entry = Entry(name, spec, role, packing, "", checksums, _typed(fields, "record", dict))
    # A part may change what the codes mean, as the order does: never read past one.
    if unknown := checksums.keys() - entry.parts.keys():
        raise NewerFormatError(path, f"the companion tensor {name}{min(unknown)}")
    if checksums.keys() != entry.parts.keys():
        raise QuantkitError("it lacks a checksum")
    return entry


def natural_order(name: str) -> str:
    """Layer 2 before layer 10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(12), name) + "\0" + name
