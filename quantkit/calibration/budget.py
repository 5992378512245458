"""Spend a size budget where it helps most."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from quantkit.calibration import gradients, text
from quantkit.calibration.blockwise import BlockModel
from quantkit.checkpoint.manifest import Entry, Packing, is_packed
from quantkit.checkpoint.sources.hub import Location
from quantkit.checkpoint.sources.source import Source
from quantkit.errors import QuantkitError
from quantkit.layout import ceil_div
from quantkit.methods.gptq import round_plainly
from quantkit.scheme import GROUP_SIZES, Scheme
from quantkit.weight import rows_per_piece

_PURPOSE = "--target-size"
_JOINED = re.compile(r"(?<=\.)(?:([qkv]_proj)|(query|key|value)|(gate_proj|up_proj))(?=\.weight$)")


def fit_to_size(
    source: Source,
    entries: list[Entry],
    target_size: int | str,
    calibration: Location | None,
    device: torch.device,
    progress: bool,
    pinned: set[str],
) -> list[Entry]:
    """The plan with its schemes changed to fit `target_size`. `pinned` entries keep theirs."""
    budget = parse_size(target_size)
    model = BlockModel.of(source, device, _PURPOSE)
    planned = {entry.name: entry for entry in entries}
    units = _units(model, planned, pinned)
    options = [_options([planned[name] for name in unit], pinned) for unit in units]
    sizes = [[sum(entry.nbytes for entry in option) for option in unit] for unit in options]
    free = {name for unit in units for name in unit}
    fixed = _overhead(source, entries) + sum(e.nbytes for e in entries if e.name not in free)
    if budget < (smallest := fixed + sum(map(min, sizes))):
        dense = any(entry.role == "embedding" and not entry.packing for entry in entries)
        raise QuantkitError(
            f"{budget} bytes is too little: the smallest possible size is {smallest} bytes "
            f"({ceil_div(smallest, 10**5) / 10}MB) with these options; raise the target"
            + (", or pack the embeddings too with --embeddings 4" if dense else "")
        )
    windows = text.windows_from(model, source.path, calibration, gradients.WINDOWS, progress)
    model.probe()
    packings: dict[str, list[Packing]] = {}
    for entry in (e for unit in options for option in unit for e in option if is_packed(e)):
        packings.setdefault(entry.name, []).append(entry.packing)
    harm = _measure(model, packings, windows, progress)
    losses = [
        [sum(harm[name][place] for name in unit if name in harm) for place in range(len(choices))]
        for unit, choices in zip(units, options, strict=True)
    ]
    for choices, place in zip(options, allocate(sizes, losses, budget - fixed), strict=True):
        planned |= {entry.name: entry for entry in choices[place]}
    return list(planned.values())


def parse_size(size: int | str) -> int:
    pattern = r"([0-9]{1,18}(?:\.[0-9]{1,18})?)\s*(?:([kmgt])(i?))?b?"
    match = re.fullmatch(pattern, str(size).strip().lower())
    if not match or ("." in match[1] and not match[2]):
        raise QuantkitError(f"write the target size like 4.5GB, 900MiB or 120000000, not {size!r}")
    number, prefix, binary = match.groups()
    return int(Decimal(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))


def allocate(
    sizes: Sequence[Sequence[int]], losses: Sequence[Sequence[float]], budget: int
) -> list[int]:
    """One option for each unit: from the smallest, always the step that gains most per byte."""
    chosen = [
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


def _units(model: BlockModel, planned: Mapping[str, Entry], pinned: set[str]) -> list[list[str]]:
    """The blocks' packed tensors, in sets that get one scheme: tied, stacked or in one matmul."""
    units: dict[str, dict[str, None]] = {}
    outer = {model.roles[key].tie for key in model.outer_keys}
    for route in model.routes.values():
        tie = model.roles[route.targets[0]].tie
        if tie not in outer:
            names = [name for name in route.sources if planned[name].packing]
            unit = _JOINED.sub(lambda match: f"joined{match.lastindex}", tie)
            units.setdefault(unit, {}).update(dict.fromkeys(names))
    return [list(unit) for unit in units.values() if unit.keys() - pinned]


def _options(unit: Sequence[Entry], pinned: set[str]) -> list[list[Entry]]:
    """A unit under each scheme that it may get. A tensor fixed by --set takes the others along."""

    def under(entry: Entry, scheme: Scheme) -> Entry:
        if entry.name in pinned or not entry.packing:
            return entry
        return replace(entry, packing=replace(entry.packing, scheme=scheme))

    now = {entry.name: entry.packing.scheme for entry in unit if entry.packing}
    schemes = [scheme for name, scheme in now.items() if name in pinned][:1] or [
        Scheme(bits, group_size, now[unit[0].name].zero_point)
        for bits in (4, 8)
        for group_size in GROUP_SIZES
    ]
    return [[under(entry, scheme) for entry in unit] for scheme in schemes]


def _overhead(source: Source, entries: Sequence[Entry]) -> int:
    """More than the folder holds beside tensor data, so that the budget is one for the folder.

    A name stands in the header and the index for each of three parts, and in the manifest.
    """
    described = sum(8 * len(json.dumps(entry.name)) + 1000 for entry in entries)
    config = len(json.dumps(source.config, indent=2)) + 2000
    return (
        described + config + sum(200 + path.stat().st_size for path in source.side_files.values())
    )


def _measure(
    model: BlockModel, packings: Mapping[str, Sequence[Packing]], windows: Tensor, progress: bool
) -> dict[str, list[float]]:
    """For each packing, a multiple of the KL that rounding would add, to second order.

    Tensors that fill one parameter together have it under the first of their names.
    """
    harm: dict[str, list[float]] = {}

    @contextmanager
    def watch(index: int) -> Iterator[None]:
        routed = (key for key in model.keys(index) if key in model.routes)
        names = {key: next(iter(model.routes[key].sources)) for key in routed}
        keys = [key for key, name in names.items() if name in packings]
        with gradients.squared_gradients(model, keys) as fisher:
            yield
        for key in keys:
            pair = model.model.get_parameter(key).detach(), fisher.pop(key)
            model.check_finite(keys, pair[1])
            weight, cost = ((t.mT if model.roles[key].transposed else t) for t in pair)
            totals = harm.setdefault(names[key], [0.0] * len(packings[names[key]]))
            step = rows_per_piece(weight.shape[-1], model.device)
            pieces = (torch.split(t.flatten(0, -2), step) for t in (weight, cost))
            for rows, costs in zip(*pieces, strict=True):
                for place, packing in enumerate(packings[names[key]]):
                    rounded = round_plainly(rows, packing.scheme, packing.scale_dtype)
                    error = rounded.values(packing.scheme).sub_(rows)
                    totals[place] += error.square_().mul_(costs).sum().item()

    with TemporaryDirectory(prefix="quantkit-") as folder:
        gradients.backpropagate(model, windows, watch, Path(folder), progress)
    return harm
