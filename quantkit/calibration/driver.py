"""Quantize a causal language model against calibration text, one block at a time."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from quantkit.calibration import gradients, text
from quantkit.calibration.block import BlockCalibration
from quantkit.calibration.blockwise import BlockModel
from quantkit.calibration.dataflow import Dataflow, trace_blocks
from quantkit.checkpoint.manifest import Entry, PackedEntry, Packing, is_packed
from quantkit.checkpoint.sources.hub import Location
from quantkit.checkpoint.sources.source import Source
from quantkit.errors import QuantkitError
from quantkit.methods.gptq import Rounded
from quantkit.methods.rounding import CALIBRATED
from quantkit.weight import QuantizedWeight, rows_per_piece

Result = tuple[QuantizedWeight, dict[str, float]]

_WINDOWS = 32, 128
_TOKENS_PER_INPUT = 4  # of the widest layer, whose Hessian has that many dimensions to fill
_BATCH_WINDOWS = {"cpu": 2, "cuda": 8}


def calibrate(
    source: Source,
    entries: list[Entry],
    calibration: Location | None,
    device: torch.device,
    scratch: Path,
    progress: bool,
) -> Mapping[str, Result]:
    """A lazy mapping from entry name to weight and manifest record. `scratch` survives a kill.

    It lacks the weights that text does not reach, such as a vision tower's.
    """
    model = BlockModel.of(source, device, CALIBRATED)
    chosen = {e.name: e for e in filter(is_packed, entries) if e.packing.method == CALIBRATED}
    count = window_count(max(entry.shape[-1] for entry in chosen.values()))
    if not (path := scratch / "windows.pt").exists():
        _save(text.windows_from(model, source.path, calibration, count, progress), path)
    dataflows = trace_blocks(model, packings_by_key(model, chosen))
    return calibrate_blocks(model, chosen, dataflows, _load(path), scratch, progress)


def window_count(widest: int) -> int:
    return min(max(_TOKENS_PER_INPUT * widest // text.WINDOW, _WINDOWS[0]), _WINDOWS[1])


def packings_by_key(model: BlockModel, entries: Mapping[str, PackedEntry]) -> dict[str, Packing]:
    """By the model's keys, which are not always the checkpoint's."""
    found = {
        key: {entries[name].packing if name in entries else None for name in route.sources}
        for key, route in model.routes.items()
    }
    return {key: one for key, kinds in found.items() if len(kinds) == 1 and (one := kinds.pop())}


@torch.no_grad()
def calibrate_blocks(
    model: BlockModel,
    entries: Mapping[str, PackedEntry],
    dataflows: Sequence[Dataflow],
    windows: Tensor,
    scratch: Path,
    progress: bool,
) -> Mapping[str, Result]:
    packings = packings_by_key(model, entries)
    keys = [[key for stage in dataflow.stages for key in stage] for dataflow in dataflows]
    if not any(keys):
        raise QuantkitError("gptq finds no packed weight in the model's blocks; use rtn")
    results = [scratch / f"block-{index}.pt" for index in range(len(keys))]
    hessians = [scratch / f"hessians-{index}.pt" for index in range(len(keys))]
    measured = windows[: gradients.WINDOWS]

    @contextmanager
    def watch(index: int) -> Iterator[None]:
        layers = [key for key in keys[index] if model.model.get_parameter(key).ndim == 2]
        with gradients.output_hessians(model, layers) as found:
            yield
        model.check_finite(model.keys(index), *chain(*found.values()))
        _save(
            {key: [band.cpu() for band in bands] for key, bands in found.items()}, hessians[index]
        )

    if not all(a.exists() or b.exists() for a, b in zip(results, hessians, strict=True)):
        gradients.backpropagate(model, measured, watch, scratch, progress)
    if not all(path.exists() for path in results):
        batches, original = model.embed(torch.split(windows, _BATCH_WINDOWS[model.device.type]))
        quantized = list(original)
        for index, flow in enumerate(tqdm(dataflows, "Calibrating", disable=not progress)):
            with model.holding(model.keys(index)):
                block = BlockCalibration(model, index, flow, batches, original, quantized)
                if results[index].exists():
                    saved = _load(results[index]).items()
                    block.replay({k: Rounded(*r).values(packings[k].scheme) for k, r in saved})
                else:
                    found = block.quantize(packings, _load(hessians[index]), measured.numel())
                    _save({k: [part.cpu().clone() for part in r] for k, r in found}, results[index])
                hessians[index].unlink(missing_ok=True)
    files = {key: path for path, block in zip(results, keys, strict=True) for key in block}
    return _Results(model, entries, files)


class _Results(Mapping[str, Result]):
    """Takes the model's channels back to the checkpoint's tensors, and packs them."""

    def __init__(
        self, model: BlockModel, entries: Mapping[str, PackedEntry], files: Mapping[str, Path]
    ) -> None:
        self.model, self.entries, self.files = model, entries, files
        self.routes = {
            name: route
            for key in files
            if files.keys() >= set((route := model.routes[key]).targets)
            for name in route.sources
        }
        self._numbers: tuple[object, dict[str, Tensor]] = None, {}

    def __iter__(self) -> Iterator[str]:
        return iter(self.routes)

    def __len__(self) -> int:
        return len(self.routes)

    def __getitem__(self, name: str) -> Result:
        entry, rounded = self.entries[name], self._channels(name)
        scheme, device = entry.packing.scheme, self.model.device
        rounded = Rounded(*(part.to(device) for part in rounded))
        source = self.model.read(name).to(device)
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
        return QuantizedWeight.from_codes(codes, scales, points, scheme), record

    def _channels(self, name: str) -> Rounded:
        route = self.routes[name]
        saved = {key: Rounded(*_load(self.files[key])[key]) for key in route.targets}
        if route.converter is None:
            return saved[route.targets[0]]
        shapes = {source: self.entries[source].source.shape for source in route.sources}
        if self._numbers[0] is not route:
            self._numbers = route, route.channels(self.model.model, shapes)
        sizes = [math.prod(self.entries[source].shape[:-1]) for source in route.sources]
        place = list(route.sources).index(name)
        parts, numbers = [], []
        for key, channels in self._numbers[1].items():
            own = channels.flatten() - sum(sizes[:place])
            mine = (own >= 0) & (own < sizes[place])
            parts.append(saved[key].take(mine))
            numbers.append(own[mine])
        return Rounded.cat(parts).take(torch.cat(numbers).argsort())


def _save(value: object, path: Path) -> None:
    with (partial := path.with_suffix(".partial")).open("wb") as file:
        torch.save(value, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def _load(path: Path) -> Any:
    return torch.load(path, weights_only=True, mmap=True)
