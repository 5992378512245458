"""Quantize a model against calibration data, one block at a time."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from quantkit.calibration import gradients, scratch, text
from quantkit.calibration.block import BlockCalibration
from quantkit.calibration.data import Data, prepare
from quantkit.calibration.dataflow import Dataflow, trace_blocks
from quantkit.calibration.gradients import Sensitivity
from quantkit.calibration.options import Calibration
from quantkit.checkpoint.manifest import Entry, PackedEntry, Packing, is_packed
from quantkit.errors import QuantkitError
from quantkit.methods.gptq import Rounded
from quantkit.methods.rounding import CALIBRATED
from quantkit.models.opening import SourceModel
from quantkit.running.ranks import Ranks
from quantkit.running.runner import BlockRunner
from quantkit.running.weights import Weights
from quantkit.weight import QuantizedWeight, rows_per_piece

Result = tuple[QuantizedWeight, dict[str, float]]

_WINDOWS = 48, 128
_TOKENS_PER_INPUT = 4  # of the widest layer, whose Hessian has that many dimensions to fill


def calibrate(
    source: SourceModel, entries: list[Entry], options: Calibration, folder: Path
) -> Mapping[str, Result]:
    """A lazy mapping from entry name to weight and manifest record. `folder` survives a kill.

    It lacks the weights that the data does not reach. Every rank calls this with a folder of its
    own, but only rank 0 keeps results, and may read them.
    """
    chosen = {e.name: e for e in filter(is_packed, entries) if e.packing.method == CALIBRATED}
    count = window_count(max(entry.shape[-1] for entry in chosen.values()))
    store = _Store(folder, options.ranks)

    def remember(write: Callable[[], Tensor]) -> Tensor:
        if store.has("windows"):
            windows: Tensor = store.load("windows")
            return windows
        store.save("windows", windows := write())
        return windows

    data = prepare(
        Weights.of_source(source, CALIBRATED, options.trust_remote_code), options, count, remember
    )
    packings = packings_by_key(data.model, chosen)
    dataflows = trace_blocks(data.model, packings)
    keys = [[key for stage in flow.stages for key in stage] for flow in dataflows]
    if not any(keys):
        raise QuantkitError("gptq finds no packed weight in the model's blocks; use rtn")
    done = [store.has(f"block-{index}") for index in range(len(keys))]
    if not all(is_done or store.has(f"gradients-{n}") for n, is_done in enumerate(done)):
        _measure_gradients(data, keys, store, options)
    if not all(done):
        _round_blocks(data, packings, dataflows, done, store, options)
    files = {key: store.path(f"block-{n}") for n, block in enumerate(keys) for key in block}
    return _Results(data.model, chosen, files)


class _Store:
    """Rank 0's scratch files, as all ranks see them."""

    def __init__(self, folder: Path, ranks: Ranks) -> None:
        self.folder, self.ranks, self.is_mine = folder, ranks, ranks.rank == 0

    def path(self, name: str) -> Path:
        return self.folder / f"{name}.pt"

    def has(self, name: str) -> bool:
        return self.ranks.gather(self.is_mine and scratch.is_sound(self.path(name)))[0]

    def load(self, name: str) -> Any:
        return self.ranks.gather(scratch.load(self.path(name)) if self.is_mine else None)[0]

    def save(self, name: str, value: object) -> None:
        if self.is_mine:
            scratch.save(value, self.path(name))


def window_count(widest: int) -> int:
    return min(max(_TOKENS_PER_INPUT * widest // text.WINDOW, _WINDOWS[0]), _WINDOWS[1])


def packings_by_key(model: BlockRunner, entries: Mapping[str, PackedEntry]) -> dict[str, Packing]:
    """By the model's keys, which are not always the checkpoint's."""
    found = {
        key: {entries[name].packing if name in entries else None for name in route.sources}
        for key, route in model.routes.items()
    }
    return {key: one for key, kinds in found.items() if len(kinds) == 1 and (one := kinds.pop())}


def _measure_gradients(
    data: Data, keys: Sequence[Sequence[str]], store: _Store, options: Calibration
) -> None:
    model = data.model

    @contextmanager
    def watch(index: int) -> Iterator[None]:
        layers = [key for key in keys[index] if model.model.get_parameter(key).ndim == 2]
        with gradients.sensitivities(model, layers) as found:
            yield
        mine = {
            key: Sensitivity([band.cpu() for band in bands], tokens, energy.cpu())
            for key, (bands, tokens, energy) in found.items()
        }
        totals: dict[str, Sensitivity] = {}
        for key, part in (item for share in options.ranks.gather(mine) for item in share.items()):
            model.check_finite(model.keys(index), *part.bands)
            totals[key] = totals[key].plus(part) if key in totals else part
        store.save(f"gradients-{index}", {key: tuple(total) for key, total in totals.items()})

    gradients.backpropagate(model, data.measured, watch, store.folder, options)


@torch.no_grad()
def _round_blocks(
    data: Data,
    packings: Mapping[str, Packing],
    dataflows: Sequence[Dataflow],
    done: Sequence[bool],
    store: _Store,
    options: Calibration,
) -> None:
    model = data.model
    batches, original = model.embed(options.ranks.mine(data.batches))
    quantized = list(original)
    for index, flow in enumerate(tqdm(dataflows, "Calibrating", disable=not options.progress)):
        with model.holding(model.keys(index)):
            block = BlockCalibration(
                model, index, flow, batches, original, quantized, options.ranks
            )
            if done[index]:
                saved = store.load(f"block-{index}").items()
                block.replay({k: Rounded(*r).values(packings[k].scheme) for k, r in saved})
            else:
                outputs = {k: Sensitivity(*s) for k, s in store.load(f"gradients-{index}").items()}
                found = block.quantize(packings, outputs)
                store.save(f"block-{index}", {k: [p.cpu().clone() for p in r] for k, r in found})
        store.path(f"gradients-{index}").unlink(missing_ok=True)


class _Results(Mapping[str, Result]):
    """Takes the model's channels back to the checkpoint's tensors, and packs them."""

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
        self._load = lru_cache(1)(scratch.load)
        self._numbers: tuple[object, dict[str, Tensor]] = None, {}

    def __iter__(self) -> Iterator[str]:
        return iter(self.routes)

    def __len__(self) -> int:
        return len(self.routes)

    def __getitem__(self, name: str) -> Result:
        entry, rounded = self.entries[name], self._channels(name)
        scheme, device = entry.packing.scheme, self.model.device
        rounded = Rounded(*(part.to(device) for part in rounded))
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
        return QuantizedWeight.from_codes(codes, scales, points, scheme), record

    def _channels(self, name: str) -> Rounded:
        route = self.routes[name]
        saved = {key: Rounded(*self._load(self.files[key])[key]) for key in route.targets}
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
