"""Spend a size budget where it helps most."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from quantkit.calibration import gradients
from quantkit.calibration.data import GRADIENT_WINDOWS, Data, prepare
from quantkit.calibration.options import Calibration
from quantkit.checkpoint.manifest import Entry, Packing, is_packed
from quantkit.checkpoint.side_files import write_side_files
from quantkit.checkpoint.sources.source import Source
from quantkit.checkpoint.staging import scratch_folder
from quantkit.checkpoint.writer import ShardWriter, split_into_shards, write_index
from quantkit.errors import QuantkitError
from quantkit.methods.gptq import round_plainly
from quantkit.methods.rounding import CALIBRATED
from quantkit.models.joined import joined_name
from quantkit.models.opening import SourceModel
from quantkit.running.weights import Weights
from quantkit.schemes import GROUP_SIZES, Scheme
from quantkit.sizes import ceil_div
from quantkit.weight import rows_per_piece

Sizes = Sequence[Sequence[int]]  # of each unit, under each of its options
Losses = Sequence[Sequence[float]]

# Estimates of the loss are rough. So a step down from the uniform scheme counts as this many times
# its estimate, and is taken only for a gain that is beyond doubt.
_CAUTION = 3.0
_NEARLY = 1.002  # a uniform scheme this much over the budget is still the one to beat


def fit_to_size(
    source: SourceModel,
    entries: list[Entry],
    budget: int,
    options: Calibration,
    pinned: set[str],
    card_of: Callable[[Sequence[Entry]], str],
) -> list[Entry]:
    """The plan with its schemes changed to fit `budget` bytes. `pinned` entries keep theirs."""
    weights = Weights.of_source(source, "--target-size", options.trust_remote_code)
    planned = {entry.name: entry for entry in entries}
    units = _units(weights, planned, pinned)
    choices = [_choices([planned[name] for name in unit], pinned) for unit in units]
    sizes = [[sum(entry.nbytes for entry in choice) for choice in unit] for unit in choices]

    def plan_with(places: Sequence[int]) -> list[Entry]:
        picked = (
            entry for unit, place in zip(choices, places, strict=True) for entry in unit[place]
        )
        return list((planned | {entry.name: entry for entry in picked}).values())

    # Headers grow with the offsets' digits and the method's name, so these are the longest.
    largest = plan_with([size.index(max(size)) for size in sizes])
    largest = [
        replace(e, packing=replace(e.packing, method=CALIBRATED)) if e.packing else e
        for e in largest
    ]
    fixed = _folder_size(source, largest, card_of(largest)) - sum(map(max, sizes))
    if budget < (smallest := fixed + sum(map(min, sizes))):
        dense = any(entry.role == "embedding" and not entry.packing for entry in entries)
        raise QuantkitError(
            f"{budget} bytes is too little: the smallest possible size is {smallest} bytes "
            f"({ceil_div(smallest, 10**5) / 10}MB) with these options; raise the target"
            + (", or pack the embeddings too with --embeddings 4" if dense else "")
        )
    packings: dict[str, list[Packing]] = {}
    for entry in (e for unit in choices for choice in unit for e in choice if is_packed(e)):
        packings.setdefault(entry.name, []).append(entry.packing)
    harm = _measure(prepare(weights, options, GRADIENT_WINDOWS), packings, options)
    losses = [
        [sum(harm[name][place] for name in unit if name in harm) for place in range(len(size))]
        for unit, size in zip(units, sizes, strict=True)
    ]
    _price_unreached(sizes, losses)
    return plan_with(
        allocate_cautiously(sizes, losses, budget - fixed, int(budget * (_NEARLY - 1)))
    )


def allocate_cautiously(sizes: Sizes, losses: Losses, budget: int, slack: int) -> list[int]:
    """Stay near the best uniform choice, which gives every unit that has one the same option."""

    def total(table: Sizes | Losses, places: Sequence[int]) -> float:
        return sum(row[place] for row, place in zip(table, places, strict=True))

    count = max(map(len, sizes), default=0)
    uniform = [[min(place, len(size) - 1) for size in sizes] for place in range(count)]
    uniform.sort(key=partial(total, losses))
    near = next((u for u in uniform if total(sizes, u) <= budget + slack), None)
    if near is not None:
        losses = [
            [loss + (_CAUTION - 1) * max(loss - row[place], 0) for loss in row]
            for row, place in zip(losses, near, strict=True)
        ]
    starts = [None, *(u for u in uniform if total(sizes, u) <= budget)][:2]
    found = [allocate(sizes, losses, budget, start) for start in starts]
    return min(found, key=partial(total, losses))


def allocate(
    sizes: Sizes, losses: Losses, budget: int, start: list[int] | None = None
) -> list[int]:
    """One option for each unit: from the smallest, always the step that gains most per byte."""
    chosen = list(start or []) or [
        min(range(len(size)), key=list(zip(size, loss, strict=True)).__getitem__)
        for size, loss in zip(sizes, losses, strict=True)
    ]
    left = budget - sum(size[place] for size, place in zip(sizes, chosen, strict=True))
    while steps := [
        ((loss[now] - loss[then]) / max(size[then] - size[now], 1), unit, then)
        for unit, (size, loss, now) in enumerate(zip(sizes, losses, chosen, strict=True))
        for then in range(len(size))
        if loss[then] < loss[now] and size[then] - size[now] <= left
    ]:
        _, unit, then = max(steps)
        left -= sizes[unit][then] - sizes[unit][chosen[unit]]
        chosen[unit] = then
    return chosen


def _units(weights: Weights, planned: Mapping[str, Entry], pinned: set[str]) -> list[list[str]]:
    """The layers' packed tensors, in sets that get one scheme: tied, stacked or in one matmul."""
    units: dict[str, dict[str, None]] = {}
    for route in weights.skeleton.routes(weights.shapes):
        role = weights.skeleton.roles[route.targets[0]]
        if role.name in ("linear", "experts"):
            names = [name for name in route.sources if planned[name].packing]
            units.setdefault(joined_name(role.tie), {}).update(dict.fromkeys(names))
    return [list(unit) for unit in units.values() if unit.keys() - pinned]


def _choices(unit: Sequence[Entry], pinned: set[str]) -> list[list[Entry]]:
    """A unit under each scheme that it may get. A tensor fixed by --set takes the others along."""

    def under(entry: Entry, scheme: Scheme) -> Entry:
        if entry.name in pinned or not entry.packing:
            return entry
        return replace(entry, packing=replace(entry.packing, scheme=scheme))

    now = {entry.name: entry.packing.scheme for entry in unit if entry.packing}
    schemes = [scheme for name, scheme in now.items() if name in pinned][:1] or [
        Scheme.of(bits, group_size, now[unit[0].name].zero_point)
        for bits in Scheme.widths()
        for group_size in GROUP_SIZES
    ]
    return [[under(entry, scheme) for entry in unit] for scheme in schemes]


def _price_unreached(sizes: Sizes, losses: list[list[float]]) -> None:
    """Layers that the data never ran, such as a tower's, lose per byte what the others do."""
    reached = [(size, loss) for size, loss in zip(sizes, losses, strict=True) if any(loss)]
    if reached := [(size, loss) for size, loss in reached if len(size) > 1]:
        rates = (
            torch.tensor([[x / size[0] for x in loss] for size, loss in reached]).median(0).values
        )
        for size, loss in zip(sizes, losses, strict=True):
            if not any(loss) and len(size) > 1:
                loss[:] = (rates * size[0]).tolist()


def _folder_size(source: Source, entries: Sequence[Entry], card: str) -> int:
    """From a rehearsal, whose shards are holes."""
    shards = split_into_shards(entries)
    files: dict[str, Path | str] = {**source.side_files, "README.md": card}
    with scratch_folder() as folder:
        for shard in shards:
            ShardWriter(folder, shard)
        write_side_files(folder, source.config, files)
        write_index(folder, shards, {})
        size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    # config.json names the scheme, and the index lists a checksum for each file.
    listed = [*files, *(shard.file for shard in shards)]
    return size + 500 + sum(len(json.dumps(file)) + 32 for file in listed)


def _measure(
    data: Data, packings: Mapping[str, Sequence[Packing]], options: Calibration
) -> dict[str, list[float]]:
    """For each packing, a multiple of the KL that rounding would add, to second order.

    Tensors that fill one parameter together have it under the first of their names.
    """
    model, ranks = data.model, options.ranks
    harm: dict[str, list[float]] = {}

    @contextmanager
    def watch(index: int) -> Iterator[None]:
        routed = (key for key in model.keys(index) if key in model.routes)
        names = {key: next(iter(model.routes[key].sources)) for key in routed}
        keys = [key for key, name in names.items() if name in packings]
        with gradients.squared_gradients(model, keys) as fisher:
            yield
        model.check_finite(keys, *map(ranks.add_up, fisher.values()))
        for key in ranks.mine(keys):
            pair = model.model.get_parameter(key).detach(), fisher.pop(key)
            weight, cost = ((t.mT if model.roles[key].transposed else t) for t in pair)
            totals = harm.setdefault(names[key], [0.0] * len(packings[names[key]]))
            step = rows_per_piece(weight.shape[-1], model.device)
            pieces = (torch.split(t.flatten(0, -2), step) for t in (weight, cost))
            for rows, costs in zip(*pieces, strict=True):
                for place, packing in enumerate(packings[names[key]]):
                    rounded = round_plainly(rows, packing.scheme, packing.scale_dtype)
                    error = rounded.values(packing.scheme).sub_(rows)
                    totals[place] += error.square_().mul_(costs).sum().item()

    with scratch_folder() as folder:
        gradients.backpropagate(model, data.measured, watch, folder, options)
    return {name: totals for share in ranks.gather(harm) for name, totals in share.items()}
