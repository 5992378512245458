"""Keep a block's rounded weights on disk, and take them back to the checkpoint's tensors."""

import math
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quantkit.calibration import scratch
from quantkit.checkpoint.manifest import PackedEntry
from quantkit.methods.gptq import Rounded
from quantkit.models.key_mapping import Route
from quantkit.running.runner import BlockRunner
from quantkit.schemes import Scheme
from quantkit.weight import QuantizedWeight, rows_per_piece

Result = tuple[QuantizedWeight, dict[str, float]]


def to_stored(rounded: Rounded, scheme: Scheme) -> list[Any]:
    """Packed, since writing and reading are much of a GPU's time."""
    parts = scheme.pack(rounded.codes), rounded.scales, rounded.zeros
    return [scheme.name, tuple(rounded.codes.shape), *(p.to("cpu", copy=True) for p in parts)]


def from_stored(stored: list[Any], device: torch.device) -> Rounded:
    name, shape, *parts = stored
    packed, scales, zeros = (part.to(device) for part in parts)
    return Rounded(Scheme.parse(name).unpack(packed, shape).contiguous(), scales, zeros)


class Results(Mapping[str, Result]):
    """By entry name. `files` has the file of each of the model's keys."""

    def __init__(
        self, model: BlockRunner, entries: Mapping[str, PackedEntry], files: Mapping[str, Path]
    ) -> None:
        self.model, self.entries, self.files = model, entries, files
        self.routes = {
            name: route
            for key in files
            if files.keys() >= set((route := model.routes[key]).targets)
            for name in route.sources
        }
        self._block = lru_cache(1)(self._read_block)

    def __iter__(self) -> Iterator[str]:
        return iter(self.routes)

    def __len__(self) -> int:
        return len(self.routes)

    def __getitem__(self, name: str) -> Result:
        entry, rounded = self.entries[name], self._channels(name)
        scheme, device = entry.packing.scheme, self.model.device
        source = self.model.weights.read(name).to(device)
        source = (source.mT if entry.packing.transposed else source).flatten(0, -2)
        noise = signal = largest = 0.0
        for start in range(0, len(source), step := rows_per_piece(source.shape[1], device)):
            piece = source[start : start + step].float()
            error = rounded.take(slice(start, start + step)).values(scheme) - piece
            noise += error.square().sum(1).double().sum().item()
            signal += piece.square().sum(1).double().sum().item()
            largest = max(largest, error.abs().max().item())
        record = {"relative_error": math.sqrt(noise / (signal or 1)), "max_error": largest}
        codes, scales, zeros = (part.view(*entry.shape[:-1], -1) for part in rounded)
        points = zeros if scheme.zero_point else None
        return QuantizedWeight.from_rounded(codes, scales, points, scheme), record

    def dense(self, name: str) -> Tensor:
        """The weight's values, laid out as its source is."""
        entry = self.entries[name]
        values = self._channels(name).values(entry.packing.scheme)
        return values.view(entry.shape).mT if entry.packing.transposed else values.view(entry.shape)

    def _channels(self, name: str) -> Rounded:
        return self._block(self.files[self.routes[name].targets[0]])[name]

    def _read_block(self, file: Path) -> dict[str, Rounded]:
        saved = {k: from_stored(each, self.model.device) for k, each in scratch.load(file).items()}
        found: dict[str, Rounded] = {}
        for name, route in self.routes.items():
            if route.targets[0] in saved and name not in found:
                found |= self._by_source(route, saved)
        return found

    def _by_source(self, route: Route, saved: Mapping[str, Rounded]) -> dict[str, Rounded]:
        if route.converter is None:
            return dict.fromkeys(route.sources, saved[route.targets[0]])
        shapes = {name: self.entries[name].source.shape for name in route.sources}
        numbers = route.channels(self.model.model, shapes)
        order = torch.cat([channels.flatten() for channels in numbers.values()]).argsort()
        whole = Rounded.cat([saved[key] for key in numbers])
        sizes = [math.prod(self.entries[name].shape[:-1]) for name in route.sources]
        each = torch.split(order.to(self.model.device), sizes)
        return dict(zip(route.sources, map(whole.take, each), strict=True))
