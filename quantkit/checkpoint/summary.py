"""Sizes and schemes of a checkpoint, or of the plan for one."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from quantkit.checkpoint.files import Location
from quantkit.checkpoint.manifest import Entry
from quantkit.checkpoint.pipeline import Pipeline
from quantkit.checkpoint.reader import load_weights
from quantkit.checkpoint.sources.hub import locate
from quantkit.devices import dtype_name
from quantkit.display import size
from quantkit.quality import Quality


@dataclass(frozen=True)
class TensorSummary:
    """`scheme` is "dense" for a tensor that is stored as it was. `dtype` is the source's."""

    name: str
    role: str
    shape: tuple[int, ...]
    dtype: str
    scheme: str
    method: str | None
    why_dense: str | None
    source_bytes: int
    stored_bytes: int


@dataclass(frozen=True)
class Summary:
    """Sizes count tensor data. `bits_per_weight` is over packed tensors, scales included.

    `exports` is a sentence on the formats that `convert` can write, in a summary of `quantize`.
    `quality` and `grade` are what calibration measured on data that it held back.
    """

    path: str
    source_bytes: int
    stored_bytes: int
    bits_per_weight: float
    notes: list[str]
    tensors: list[TensorSummary]
    exports: str | None = None
    quality: Quality | None = None
    grade: str | None = None

    def table(self) -> list[list[str]]:
        """A header, and a row for each kind of tensor: packed ones first, and then by size."""
        kinds: dict[tuple[str, str, str], list[TensorSummary]] = {}
        for t in sorted(self.tensors, key=lambda t: (t.method is None, -t.source_bytes)):
            kind = t.role, f"{t.scheme} {t.method or ''}", t.why_dense or ""
            kinds.setdefault(kind, []).append(t)
        rows = [["role", "tensors", "stored as", "before", "after", "why dense"]]
        for (role, stored_as, why_dense), tensors in kinds.items():
            before = size(sum(tensor.source_bytes for tensor in tensors))
            after = size(sum(tensor.stored_bytes for tensor in tensors))
            rows.append([role, str(len(tensors)), stored_as, before, after, why_dense])
        return rows


def summarize(
    path: object, entries: Sequence[Entry], notes: Iterable[str] = (), exports: str | None = None
) -> Summary:
    packed = [entry for entry in entries if entry.packing]
    weights = sum(entry.source.numel for entry in packed)
    return Summary(
        path=str(path),
        source_bytes=sum(entry.source.nbytes for entry in entries),
        stored_bytes=sum(entry.nbytes for entry in entries),
        bits_per_weight=8 * sum(entry.nbytes for entry in packed) / max(weights, 1),
        notes=list(notes),
        tensors=[_summarize_tensor(entry) for entry in entries],
        exports=exports,
    )


def joined(path: object, parts: Mapping[str, Summary]) -> Summary:
    """Of a pipeline, from those of its packed components."""
    tensors = [replace(t, name=f"{n}/{t.name}") for n, part in parts.items() for t in part.tensors]
    packed = [tensor for tensor in tensors if tensor.method]
    weights = sum(math.prod(tensor.shape) for tensor in packed)
    return Summary(
        path=str(path),
        source_bytes=sum(part.source_bytes for part in parts.values()),
        stored_bytes=sum(part.stored_bytes for part in parts.values()),
        bits_per_weight=8 * sum(tensor.stored_bytes for tensor in packed) / max(weights, 1),
        notes=[f"{name}: {note}" for name, part in parts.items() for note in part.notes],
        tensors=tensors,
    )


def _summarize_tensor(entry: Entry) -> TensorSummary:
    return TensorSummary(
        name=entry.name,
        role=entry.role,
        shape=entry.shape,
        dtype=dtype_name(entry.source.dtype),
        scheme=entry.packing.scheme.name if entry.packing else "dense",
        method=entry.packing.method if entry.packing else None,
        why_dense=entry.why_dense or None,
        source_bytes=entry.source.nbytes,
        stored_bytes=entry.nbytes,
    )


def inspect(checkpoint: Location) -> Summary:
    """Describe a checkpoint from its headers, without reading its weights."""
    if pipeline := Pipeline.at(folder := locate(checkpoint)):
        return joined(folder, {name: inspect(folder / name) for name in pipeline.packed()})
    opened = load_weights(folder)
    return summarize(opened.folder, list(opened.entries.values()))
