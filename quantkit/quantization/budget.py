"""Spend a size budget where it helps most."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from quantkit.calibration.data import prepare
from quantkit.calibration.driver import is_calibrated
from quantkit.calibration.harm import measure_harm
from quantkit.calibration.options import Calibration
from quantkit.calibration.scratch import Store
from quantkit.checkpoint.files import CARD
from quantkit.checkpoint.manifest import Entry, Packing, is_packed
from quantkit.checkpoint.side_files import write_side_files
from quantkit.checkpoint.sources.source import Source
from quantkit.checkpoint.staging import scratch_folder
from quantkit.checkpoint.writer import ShardWriter, split_into_shards, write_index
from quantkit.errors import QuantkitError
from quantkit.methods.rounding import AUTO, CALIBRATED
from quantkit.models.joined import joined_name
from quantkit.models.key_mapping import Route
from quantkit.models.opening import SourceModel
from quantkit.quantization.head import head_names
from quantkit.quantization.model_card import model_card
from quantkit.quantization.options import Options
from quantkit.quantization.plan import DENSE_TABLE
from quantkit.running.weights import Weights
from quantkit.schemes import FORMATS, Scheme
from quantkit.sizes import ceil_div

Sizes = Sequence[Sequence[int]]  # of each unit, under each of its options
Losses = Sequence[Sequence[float]]

# Estimates of the loss are rough. So a step down from the uniform scheme counts as this many times
# its estimate, and is taken only for a gain that is beyond doubt.
_CAUTION = 3.0
_NEARLY = 1.002  # a uniform scheme this much over the budget is still the one to beat
_LEFT_BY = {AUTO: 0.3, CALIBRATED: 0.25}  # the share of plain rounding's KL, as measured
_LEFT_OF_A_HEAD = 0.5
_TOKENS = 4096
_LONGEST_SENTENCE = 160  # on the loss, in the card
_SHARD_BYTES = 500  # what one more shard adds to the headers and the index


class Budget:
    """Making one lists the choices, and refuses a budget that none of them meets.

    A unit is a set of tensors that get one scheme. `pinned` tensors keep theirs.
    """

    def __init__(
        self,
        source: SourceModel,
        entries: Sequence[Entry],
        pinned: set[str],
        options: Options,
        device: torch.device,
    ) -> None:
        self._options, self._planned = options, {entry.name: entry for entry in entries}
        flag = "--target-bits" if options.target_bits else "--target-size"
        self._weights = Weights.of_source(source, device, flag, options.trust_remote_code)
        routes = self._weights.skeleton.routes(self._weights.shapes)
        self._transposed = {name: route.transposed for route in routes for name in route.sources}
        units, self._schemes = self._units(routes, pinned), _schemes(options)
        self._choices = [self._choices_of(unit, pinned) for unit in units]
        self._sizes = [[sum(e.nbytes for e in choice) for choice in u] for u in self._choices]
        largest = self._plan_with([size.index(max(size)) for size in self._sizes])
        least, most = (sum(map(pick, self._sizes)) for pick in (min, max))
        if options.target_bits:
            packed = list(filter(is_packed, largest))
            weights = sum(entry.source.numel for entry in packed)
            total, fixed = (
                int(options.target_bits * weights / 8),
                sum(e.nbytes for e in packed) - most,
            )
            fewest = ceil_div(800 * (fixed + least), weights) / 100
            short = f"{options.target_bits} bits are too few: the fewest possible are {fewest}"
        else:
            assert options.budget_bytes is not None
            total, fixed = (
                options.budget_bytes,
                self._overhead(source, largest) + sum(e.nbytes for e in largest) - most,
            )
            short = (
                f"{total} bytes is too little: the smallest possible size is {fixed + least} bytes "
                f"({ceil_div(fixed + least, 10**5) / 10}MB)"
            )
        if total < fixed + least:
            raise QuantkitError(f"{short} with these options; raise the target")
        self._room, self._slack = total - fixed, int(total * (_NEARLY - 1))
        self.most_bytes = sum(entry.nbytes for entry in largest) - max(most - self._room, 0)

    def spend(self, calibration: Calibration, folder: Path) -> list[Entry]:
        """The plan with the schemes that lose least. `folder` keeps the measurements."""
        store = Store(folder, calibration.ranks)
        harm, predictions = store.remember("harm", lambda: self._measure(calibration, folder))
        heads = head_names(self._weights).values() if self._options.calibrates else ()

        def left(entry: Entry) -> float:
            if is_calibrated(entry):
                return _LEFT_BY[self._options.method]
            return _LEFT_OF_A_HEAD if entry.name in heads else 1

        def loss(choice: Sequence[Entry], place: int) -> float:
            return sum(
                harm[e.name][place] * left(e) for e in choice if e.packing and e.name in harm
            )

        losses = [[loss(choice, n) for n, choice in enumerate(unit)] for unit in self._choices]
        priced = _price_unreached(self._sizes, losses, len(self._schemes))
        places = allocate_cautiously(self._sizes, priced, self._room, self._slack)
        if predictions:
            kl = sum(row[place] for row, place in zip(losses, places, strict=True)) / predictions
            calibration.notes.append(f"The budget predicts a KL of {kl:.2g}.")
        return self._plan_with(places)

    def _measure(
        self, calibration: Calibration, folder: Path
    ) -> tuple[dict[str, list[float]], int]:
        """Each tensor's harm, and for a language model the predictions that it sums over."""
        packings: dict[str, list[Packing]] = {}
        for entry in filter(is_packed, (e for u in self._choices for choice in u for e in choice)):
            packings.setdefault(entry.name, []).append(entry.packing)
        tokens = min(calibration.tokens or _TOKENS, _TOKENS)
        options = replace(calibration, tokens=tokens, is_required=True, notes=[])
        data = prepare(self._weights, options, tokens)
        data = data._replace(measured=data.batches)
        if not self._options.calibrates:
            calibration.notes.extend(options.notes)
        is_text = self._weights.skeleton.is_causal and all(len(x) == 1 for x in data.measured)
        predictions = sum(x["input_ids"].numel() for x in data.measured) if is_text else 0
        return measure_harm(data, packings, options, folder), predictions

    def _plan_with(self, places: Sequence[int]) -> list[Entry]:
        picked = (e for unit, n in zip(self._choices, places, strict=True) for e in unit[n])
        return list((self._planned | {entry.name: entry for entry in picked}).values())

    def _units(self, routes: Sequence[Route], pinned: set[str]) -> list[list[Entry]]:
        """Tensors that are tied, stacked or in one matmul go together."""
        skeleton, options = self._weights.skeleton, self._options
        has_tables = options.embeddings is None and not options.target_bits
        units: dict[str, dict[str, Entry]] = {}
        for route in routes:
            role = skeleton.roles[route.targets[0]]
            for entry in map(self._planned.__getitem__, route.sources):
                is_layer = role.name in ("linear", "experts") and entry.packing
                is_table = has_tables and entry.why_dense == DENSE_TABLE
                if is_layer or is_table:
                    units.setdefault(joined_name(role.tie), {})[entry.name] = entry
        return [list(unit.values()) for unit in units.values() if unit.keys() - pinned]

    def _choices_of(self, unit: Sequence[Entry], pinned: set[str]) -> list[list[Entry]]:
        """A unit under each scheme. A tensor fixed by --set takes the others along.

        A table may also stay dense, which comes last.
        """
        options = self._options

        def under(entry: Entry, scheme: Scheme) -> Entry:
            if entry.name in pinned:
                return entry
            method = options.method_for(entry.role, scheme)
            dtype = scheme.scale_dtype(options.scale_dtype or entry.source.dtype)
            packing = Packing(scheme, method, dtype, self._transposed[entry.name])
            return replace(entry, packing=packing, why_dense="")

        schemes = [e.packing.scheme for e in unit if e.packing and e.name in pinned][:1]
        schemes = schemes or self._schemes
        choices = [[under(entry, scheme) for entry in unit] for scheme in schemes]
        dense = [replace(entry, why_dense="the budget has room for it") for entry in unit]
        return choices if unit[0].packing else [*choices, dense]

    def _overhead(self, source: Source, largest: Sequence[Entry]) -> int:
        """The most that the folder holds beside its tensors, from a rehearsal with empty shards.

        Headers grow with the offsets' digits, the method's name and each table that is packed.
        """
        tables = (e for unit in self._choices if not unit[-1][0].packing for e in unit[0])
        packed = {entry.name: entry for entry in [*largest, *tables]}.values()
        entries = [
            replace(e, packing=replace(e.packing, method=CALIBRATED)) if e.packing else e
            for e in packed
        ]
        # The card at its longest, so that the smallest size depends on no target or name.
        longest = replace(self._options, method=CALIBRATED, target_size=f"{0:018}.{0:018}GiB")
        longest = replace(longest, output="x" * 255)
        card = model_card(source, entries, longest, " " * _LONGEST_SENTENCE)
        shards = split_into_shards(entries)
        files: dict[str, Path | str] = {**source.side_files, CARD: card}
        with scratch_folder() as folder:
            for shard in shards:
                ShardWriter(folder, shard)
            write_side_files(folder, source.config, files)
            write_index(folder, shards, {})
            size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
        # config.json names the scheme, and the index lists a checksum for each file.
        listed = [*files, *(shard.file for shard in shards)]
        size += 500 + sum(len(json.dumps(file)) + 32 for file in listed)
        more_shards = len(split_into_shards(largest)) - len(shards)
        return size - sum(entry.nbytes for entry in entries) + max(more_shards, 0) * _SHARD_BYTES


def _schemes(options: Options) -> list[Scheme]:
    """Every one, or those of int8 and of the format that `--bits` or `--scheme` names."""
    named = options.layer_scheme
    names = FORMATS if options.leaves_format_open else (named.format, "int8")
    needs_integers = named.zero_point or options.method == "absmax"
    return [
        kind(size, named.zero_point)
        for name, kind in FORMATS.items()
        if name in names and not (kind.table and needs_integers)
        for size in kind.group_sizes
    ]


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


def _price_unreached(sizes: Sizes, losses: Losses, count: int) -> Losses:
    """Layers that the data never ran, such as a tower's, lose per byte what the others do."""
    pairs = list(zip(sizes, losses, strict=True))
    known = [
        [x / size[0] for x in loss] for size, loss in pairs if any(loss) and len(size) == count
    ]
    if not known:
        return losses
    rates = [*torch.tensor(known).median(0).values.tolist(), 0]
    return [
        loss if any(loss) or len(size) == 1 else [rate * size[0] for rate in rates[: len(size)]]
        for size, loss in pairs
    ]
