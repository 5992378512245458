"""Read our format, trusting nothing that the index, the manifests and the headers disagree on."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quantkit.checkpoint import manifest
from quantkit.checkpoint.blocks import Block
from quantkit.checkpoint.files import (
    CONFIG,
    INDEX,
    Location,
    check_settings,
    is_inside,
    read_config,
    read_weight_map,
)
from quantkit.checkpoint.manifest import CODES, ORDER, TENSOR_SCALE, Entry, PackedEntry
from quantkit.checkpoint.ownership import is_checkpoint
from quantkit.checkpoint.sources.hub import locate
from quantkit.checkpoint.sources.quantized import advice, quantization_settings, refuse_gguf
from quantkit.checkpoint.tensor_file import StoredTensor, read_header, read_json
from quantkit.errors import QuantkitError
from quantkit.weight import QuantizedWeight


class Checkpoint(Mapping[str, QuantizedWeight | Tensor]):
    """Source key -> weight, read and checked on each access.

    Opening reads headers only. What is wrong with them goes in `faults`, and `entries` keeps the
    tensors that are all there. Only `verify` wants that: all else calls `load_weights`.
    """

    def __init__(self, location: Location) -> None:
        self.folder = locate(location)
        self.entries: dict[str, Entry] = {}
        self.stored: dict[str, StoredTensor] = {}
        self.faults: list[str] = []
        self.file_checksums: dict[str, str] = {}
        if not self.folder.is_dir():
            refuse_gguf(self.folder)
            raise QuantkitError(f"{self.folder} is a file; name the checkpoint's folder")
        if not is_checkpoint(self.folder):
            settings = quantization_settings(self.folder)
            raise QuantkitError(
                f"{location} is not a quantkit checkpoint; {advice(settings, location)}"
            )
        with self._noting_faults():
            shards, weight_map = self._read_index()
            for file, expected in shards.items():
                with self._noting_faults():
                    self._read_shard(file, expected, weight_map)

    @property
    def files(self) -> set[Path]:
        return {self.folder, *(tensor.path for tensor in self.stored.values())}

    def config(self) -> dict[str, Any]:
        if not (self.folder / CONFIG).is_file():
            self.refuse([f"{CONFIG} is missing"])
        return read_config(self.folder)

    @contextmanager
    def _noting_faults(self) -> Iterator[None]:
        try:
            yield
        except manifest.NewerFormatError:
            raise
        except QuantkitError as error:
            self.faults.append(str(error))

    def _read_index(self) -> tuple[dict[str, str], dict[str, str]]:
        path = self.folder / INDEX
        if not path.is_file():
            raise QuantkitError(f"{path} is missing")
        match read_json(path):
            case {"metadata": {"quantkit": {"version": version} as contents}}:
                manifest.check_version(version, path)
            case _:
                raise QuantkitError(f"{path} lacks quantkit's list of files")
        shards, files = contents.get("shards"), contents.get("files")
        for names in (shards, files):
            if not isinstance(names, dict) or not names or not all(map(is_inside, names)):
                raise QuantkitError(f"{path} has a damaged list of files")
        weight_map = read_weight_map(path)
        if strays := shards.keys() ^ set(weight_map.values()):
            raise QuantkitError(f"{path} disagrees with itself about {min(strays)}")
        if (shadow := self.folder / "model.safetensors").exists():
            raise QuantkitError(f"{shadow} would be loaded in place of the shards; move it away")
        self.file_checksums = files
        return shards, weight_map

    def _read_shard(self, file: str, expected: str, weight_map: dict[str, str]) -> None:
        path = self.folder / file
        stored, metadata = read_header(path)
        text = metadata.get(manifest.FORMAT_NAME)
        if not isinstance(text, str):
            raise QuantkitError(f"{path} has no quantkit manifest")
        entries = manifest.decode_manifest(text, path)
        if manifest.text_checksum(text) != expected:
            raise QuantkitError(f"{path} has a damaged manifest, or is from another checkpoint")
        self.stored |= stored
        described = {e.name + suffix: spec for e in entries for suffix, spec in e.parts.items()}
        listed = {name for name, place in weight_map.items() if place == file}
        problems = {
            **{n: f"in {file} is not in {INDEX}" for n in stored.keys() - listed},
            **{n: f"in {file} is not in its manifest" for n in stored.keys() - described.keys()},
            **{n: f"is missing from {file}" for n in (listed | described.keys()) - stored.keys()},
        }
        for name in stored.keys() & described.keys():
            if stored[name].spec != described[name]:
                problems[name] = f"in {file} is {stored[name].spec}, not {described[name]}"
        self.faults += [f"{name} {problem}" for name, problem in sorted(problems.items())]
        sound = (e for e in entries if not any(e.name + suffix in problems for suffix in e.parts))
        self.entries |= {entry.name: entry for entry in sound}

    def checksum_faults(self, entry: Entry) -> list[str]:
        """Stream an entry's bytes past its checksums."""
        return [
            self._bad_checksum(entry.name + suffix)
            for suffix, expected in entry.checksums.items()
            if manifest.checksum(self.stored[entry.name + suffix].pieces()) != expected
        ]

    def _bad_checksum(self, name: str) -> str:
        return f"{name} in {self.stored[name].path.name} does not match its checksum"

    def check_whole(self) -> None:
        """Raise unless the tensors and the config are as written, for a reader of its own."""
        self.refuse([fault for e in self.entries.values() for fault in self.checksum_faults(e)])
        as_written = json.dumps(self.config(), indent=2) + "\n"  # whatever its line ends are now
        found = manifest.text_checksum(as_written), manifest.file_checksum(self.folder / CONFIG)
        if self.file_checksums.get(CONFIG) not in found:
            raise QuantkitError(
                f"{self.folder / CONFIG} was edited after the weights were written; restore it, "
                "pass the changes to quantkit.load as keywords, and save that model to keep them"
            )
        if (generation := self.folder / "generation_config.json").exists():
            check_settings(read_json(generation), generation)

    def refuse(self, faults: Sequence[str]) -> None:
        """Raise if there are any faults."""
        if faults:
            more = f" (and {len(faults) - 1} more faults)" if len(faults) > 1 else ""
            raise QuantkitError(
                f"{self.folder} is damaged: {faults[0]}{more}. Copy or quantize it again"
            )

    def read_block(
        self, entry: PackedEntry, block: Block, inputs: range | None = None
    ) -> QuantizedWeight:
        """Some channels, unchecked: call `checksum_faults` first. `inputs` start with a group."""
        scheme, (n, k) = entry.packing.scheme, entry.shape[-2:]
        inputs = inputs or range(k)
        shape, parts = (block.stop - block.start, len(inputs)), {}
        for suffix, spec in entry.parts.items():
            stored = self.stored[entry.name + suffix]
            if suffix == ORDER:
                parts[suffix] = stored.whole()
            elif suffix == TENSOR_SCALE:
                parts[suffix] = stored.read(block.expert * n + block.start, 1, shape[0], 1)
            elif suffix == CODES:
                rows, lines, width = scheme.packed_shape(shape)
                row, line, _ = scheme.packed_shape((block.start, inputs.start))
                stride = spec.shape[-2] * width
                first = (block.expert * spec.shape[-3] + row) * stride + line * width
                data = stored.read(first, lines * width, rows, stride)
                parts[suffix] = data.view(rows, lines, width)
            else:
                groups = spec.shape[-1]
                first = (block.expert * n + block.start) * groups
                first += inputs.start // scheme.group_width(k)
                parts[suffix] = stored.read(first, scheme.groups(len(inputs)), shape[0], groups)
        return manifest.join_parts(parts, shape, scheme)

    def copy_dense(self, entry: Entry, target: StoredTensor) -> None:
        stored = self.stored[entry.name]
        for start, count in stored.spans():
            target.write(start, stored.read(start, count))

    def __getitem__(self, name: str) -> QuantizedWeight | Tensor:
        entry = self.entries[name]
        parts = {suffix: self.stored[name + suffix].whole() for suffix in entry.parts}
        for suffix, data in parts.items():
            if manifest.checksum([data]) != entry.checksums[suffix]:
                self.refuse([self._bad_checksum(name + suffix)])
        if entry.packing is None:
            return parts[CODES]
        return manifest.join_parts(parts, entry.shape, entry.packing.scheme)

    def dequantized(self, name: str, device: torch.device) -> Tensor:
        """As `convert --to dense` writes it, with none of our kernels."""
        value, entry = self[name], self.entries[name]
        if isinstance(value, Tensor):
            return value
        dense = value.to(device).dequantize(entry.source.dtype)
        return dense.mT.contiguous() if entry.packing and entry.packing.transposed else dense

    def __contains__(self, name: object) -> bool:
        return name in self.entries  # without reading it

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)


def load_weights(checkpoint: Location) -> Checkpoint:
    """A lazy mapping from each source key to its QuantizedWeight, or Tensor if it stayed dense."""
    opened = Checkpoint(checkpoint)
    opened.refuse(opened.faults)
    return opened
