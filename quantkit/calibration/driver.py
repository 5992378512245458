"""Quantize a model against calibration data, one block at a time."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TypeGuard

import torch
from tqdm import tqdm

from quantkit.calibration import gradients, scratch
from quantkit.calibration.block import BlockCalibration
from quantkit.calibration.data import Data, prepare
from quantkit.calibration.dataflow import owner_of
from quantkit.calibration.gradients import Sensitivity
from quantkit.calibration.options import Calibration
from quantkit.calibration.results import Results, from_stored, to_stored
from quantkit.checkpoint.manifest import Entry, PackedEntry, Packing, is_packed
from quantkit.errors import QuantkitError
from quantkit.methods.rounding import CALIBRATED
from quantkit.running.runner import BlockRunner
from quantkit.running.weights import Weights


class Calibrator:
    """Making one reads the data and tries the model on it, which is where an unfit one fails.

    `folder` survives a kill. Every rank has one of its own, but only rank 0 keeps results there.
    """

    def __init__(
        self, weights: Weights, entries: Sequence[Entry], options: Calibration, folder: Path
    ) -> None:
        self.options, self.store = options, scratch.Store(folder, options.ranks)
        self.entries = {entry.name: entry for entry in filter(is_calibrated, entries)}
        tokens = options.effort.tokens(max(entry.shape[-1] for entry in self.entries.values()))
        remember = partial(self.store.remember, "windows")
        self.data = prepare(weights, options, tokens, self.entries, remember)
        self.packings = _packings_by_key(self.data.model, self.entries)
        for flow in self.data.dataflows:  # sources that are packed unalike cannot be rounded as one
            flow.stages = [stage for stage in flow.stages if self.packings.keys() >= {*stage}]
        if not any(flow.stages for flow in self.data.dataflows):
            raise QuantkitError("gptq finds no packed weight in the model's blocks; use rtn")
        gradients.rehearse(self.data.model, self.data.measured[0])

    def run(self) -> Results:
        """A lazy mapping from entry name to weight and manifest record, for rank 0 to read.

        It lacks the weights that the data does not reach.
        """
        data, store = self.data, self.store
        keys = [[key for stage in flow.stages for key in stage] for flow in data.dataflows]
        done = [store.has(f"block-{index}") for index in range(len(keys))]
        if not all(is_done or store.has(f"gradients-{n}") for n, is_done in enumerate(done)):
            _measure_gradients(data, keys, store, self.options)
        if not all(done):
            _round_blocks(data, self.packings, done, store, self.options)
        files = {key: store.path(f"block-{n}") for n, block in enumerate(keys) for key in block}
        return Results(data.model, self.entries, files)


def is_calibrated(entry: Entry) -> TypeGuard[PackedEntry]:
    return is_packed(entry) and entry.packing.method == CALIBRATED


def _packings_by_key(model: BlockRunner, entries: Mapping[str, PackedEntry]) -> dict[str, Packing]:
    """By the model's keys, which are not always the checkpoint's."""
    found = {
        key: {entries[name].packing if name in entries else None for name in route.sources}
        for key, route in model.routes.items()
    }
    return {key: one for key, kinds in found.items() if len(kinds) == 1 and (one := kinds.pop())}


def _measure_gradients(
    data: Data, keys: Sequence[Sequence[str]], store: scratch.Store, options: Calibration
) -> None:
    model = data.model

    @contextmanager
    def watch(index: int) -> Iterator[None]:
        # Of the stacks of one module, the last makes its output.
        layers = {owner_of(model, key): key for key in keys[index]}.values()
        # An activation gates each of an MLP's channels apart, so their errors hardly cancel.
        gated = data.dataflows[index].widening(model) | data.dataflows[index].dispatched
        with gradients.sensitivities(model, list(layers), gated) as found:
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
    done: Sequence[bool],
    store: scratch.Store,
    options: Calibration,
) -> None:
    model = data.model
    batches, original = model.embed(options.ranks.mine(data.batches))
    quantized = list(original)
    each = tqdm(data.dataflows, "Calibrating", unit="block", disable=not options.progress)
    for index, flow in enumerate(each):
        with model.holding(model.keys(index)):
            block = BlockCalibration(model, index, flow, batches, original, quantized, options)
            if done[index]:
                saved = store.load(f"block-{index}").items()
                kept = ((key, from_stored(stored, model.device)) for key, stored in saved)
                block.replay({key: rounded.values(packings[key].scheme) for key, rounded in kept})
            else:
                outputs = {k: Sensitivity(*s) for k, s in store.load(f"gradients-{index}").items()}
                found = block.quantize(packings, outputs)
                store.save(
                    f"block-{index}", {k: to_stored(r, packings[k].scheme) for k, r in found}
                )
        store.path(f"gradients-{index}").unlink(missing_ok=True)
