"""Write a checkpoint: shards whose offsets the plan fixes, then side files, config and index."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from quantkit.checkpoint import manifest
from quantkit.checkpoint.files import CONFIG, INDEX
from quantkit.checkpoint.manifest import FORMAT_NAME, ORDER, Entry, Piece, is_packed
from quantkit.checkpoint.side_files import SideFiles, write_side_files
from quantkit.checkpoint.tensor_file import TensorFileWriter, as_bytes, read_header, write_json
from quantkit.schemes import Scheme

SHARD_BYTES = 2 << 30
SHARD_ENTRIES = 20_000  # keeps a header far below its limit
RECORD_BYTES = 96  # header room for each packed tensor's `record`


@dataclass(frozen=True)
class Shard:
    """One file. Its entries can be written in any order, by any process."""

    file: str
    entries: list[Entry]


def split_into_shards(entries: Iterable[Entry]) -> list[Shard]:
    """A tensor and its companions always share a shard."""
    groups: list[list[Entry]] = []
    size = 0
    for entry in entries:
        if not groups or size + entry.nbytes > SHARD_BYTES or len(groups[-1]) == SHARD_ENTRIES:
            groups.append([])
            size = 0
        groups[-1].append(entry)
        size += entry.nbytes
    return [
        Shard(f"model-{number:05}-of-{len(groups):05}.safetensors", group)
        for number, group in enumerate(groups, 1)
    ]


class ShardWriter:
    """Takes each entry's data from whoever makes it: a rounding method, or anything else."""

    def __init__(self, folder: Path, shard: Shard) -> None:
        self._shard = shard
        self._written: dict[str, Entry] = {}
        blank = manifest.checksum([])
        drafts = [replace(e, checksums=dict.fromkeys(e.parts, blank)) for e in shard.entries]
        room = " " * RECORD_BYTES * sum(entry.packing is not None for entry in drafts)
        self._file = TensorFileWriter(
            folder / shard.file,
            [(e.name + suffix, spec) for e in drafts for suffix, spec in e.parts.items()],
            {FORMAT_NAME: manifest.encode_manifest(drafts) + room},
        )

    def write(
        self,
        entry: Entry,
        pieces: Iterable[Piece],
        record: Mapping[str, float] | None = None,
    ) -> Entry:
        """Store consecutive pieces: runs of elements if dense, whole lines of channels if packed.

        `record` is read after the last piece, so a generator may fill it as it goes.
        """
        parts = entry.parts
        digests = {suffix: manifest.new_checksum() for suffix in parts}
        filled = dict.fromkeys(parts, 0)
        for piece in pieces:
            for suffix, data in manifest.split_parts(piece).items():
                spec = parts[suffix]
                if suffix == ORDER and filled[ORDER]:  # every piece has the same
                    continue
                if data.dtype != spec.dtype or filled[suffix] + data.numel() > spec.numel:
                    raise ValueError(f"a piece of {entry.name}{suffix} does not fit {spec}")
                data = data.cpu().contiguous()
                self._file.tensors[entry.name + suffix].write(filled[suffix], data)
                digests[suffix].update(as_bytes(data))
                filled[suffix] += data.numel()
        if any(filled[suffix] != spec.numel for suffix, spec in parts.items()):
            raise ValueError(f"the pieces of {entry.name} do not fill it")
        checksums = {suffix: digest.hexdigest() for suffix, digest in digests.items()}
        self._written[entry.name] = replace(entry, checksums=checksums, record=dict(record or {}))
        return self._written[entry.name]

    def adopt(self, entry: Entry) -> bool:
        """Count an entry as written if the file already has the bytes of its checksums."""
        stored = {suffix: self._file.tensors[entry.name + suffix] for suffix in entry.parts}
        if {s: manifest.checksum(t.pieces()) for s, t in stored.items()} != entry.checksums:
            return False
        self._written[entry.name] = entry
        return True

    def finish(self) -> None:
        entries = [self._written[entry.name] for entry in self._shard.entries]
        self._file.finish({FORMAT_NAME: manifest.encode_manifest(entries)})


def write_checkpoint(
    folder: Path,
    entries: Iterable[Entry],
    pieces: Callable[[Entry], Iterable[Piece]],
    config: Mapping[str, Any],
    side_files: SideFiles,
) -> None:
    """A whole checkpoint, in one process and with no journal."""
    shards = split_into_shards(entries)
    for shard in shards:
        writer = ShardWriter(folder, shard)
        for entry in shard.entries:
            writer.write(entry, pieces(entry), entry.record)
        writer.finish()
    finish_checkpoint(folder, shards, config, side_files)


def finish_checkpoint(
    folder: Path, shards: Sequence[Shard], config: Mapping[str, Any], side_files: SideFiles
) -> None:
    """Turn a folder of finished shards into a checkpoint. It needs only what is on disk."""
    entries = [entry for shard in shards for entry in shard.entries]
    version = manifest.version_of(entries)
    marker = {"quant_method": FORMAT_NAME, "format_version": version} | describe(entries)
    marker |= config.get("quantization_config", {})
    write_side_files(folder, {**config, "quantization_config": marker}, side_files)
    manifests = {shard.file: read_header(folder / shard.file)[1][FORMAT_NAME] for shard in shards}
    others = [CONFIG, *side_files]
    contents = {
        "version": version,
        "shards": {file: manifest.text_checksum(text) for file, text in manifests.items()},
        "files": {file: manifest.file_checksum(folder / file) for file in others},
    }
    write_index(folder, shards, {FORMAT_NAME: contents})


def describe(entries: Iterable[Entry]) -> dict[str, Any]:
    """The scheme and method of most weights, for people and catalogues. Readers use manifests."""
    weights = Counter[tuple[Scheme, str]]()
    for entry in filter(is_packed, entries):
        weights[entry.packing.scheme, entry.packing.method] += entry.source.numel
    if not weights:
        return {}
    (scheme, method), _ = weights.most_common(1)[0]
    groups = {"group_size": scheme.group_size, "zero_point": scheme.zero_point}
    return {"scheme": scheme.name, "bits": scheme.bits, **groups, "method": method}


def write_index(folder: Path, shards: Sequence[Shard], metadata: Mapping[str, Any]) -> None:
    placed = [(entry, shard.file) for shard in shards for entry in shard.entries]
    index = {
        "metadata": {"total_size": sum(entry.nbytes for entry, _ in placed), **metadata},
        "weight_map": {e.name + suffix: file for e, file in placed for suffix in e.parts},
    }
    write_json(folder / INDEX, index)
