"""Calibrate the weights of a plan that can be, and say why the others are rounded plainly."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from quantkit.calibration import built_in, held_back
from quantkit.calibration.data import check_takes_text
from quantkit.calibration.driver import Calibrator, is_calibrated
from quantkit.calibration.estimate import Estimate
from quantkit.calibration.options import Calibration
from quantkit.calibration.results import Results
from quantkit.calibration.scratch import Store
from quantkit.checkpoint.manifest import Entry, is_packed
from quantkit.checkpoint.staging import scratch_folder
from quantkit.devices import free_bytes
from quantkit.display import size, some_of
from quantkit.errors import QuantkitError, warn
from quantkit.methods.rounding import AUTO, CALIBRATED
from quantkit.quality import Quality
from quantkit.quantization.head import with_head
from quantkit.quantization.options import TABLES, Recipe
from quantkit.quantization.writing import Calibrated, round_weight
from quantkit.running.weights import Weights
from quantkit.weight import QuantizedWeight

_PURPOSE = "calibration"
_MACHINE_FAULTS = OSError, MemoryError, torch.OutOfMemoryError  # these say nothing of the model


class CalibrationJob:
    """Making one runs nothing. `entries` is the plan, whose methods change to those really used.

    A method changes only before the long work starts: any failure in it is an error.
    """

    def __init__(
        self,
        entries: Sequence[Entry],
        recipe: Recipe,
        open_weights: Callable[[str], Weights],
        options: Calibration,
        folder: Path,
    ) -> None:
        """`open_weights` takes a purpose, for its errors. `folder` keeps finished work."""
        self.entries, self._options, self._folder = list(entries), options, folder
        self._recipe = recipe
        self.results: Calibrated = {}
        self.exceptions: list[str] = []  # which weights are rounded plainly, and why
        layers = [e for e in entries if is_packed(e) and e.role not in TABLES]
        if recipe.method == AUTO and (wide := [e.name for e in layers if not is_calibrated(e)]):
            self._round_plainly(
                wide, "8 bits lose little, though --method gptq calibrates them too"
            )
        if not self._wanted():
            return
        try:
            self._weights = open_weights(_PURPOSE)
            self._estimate = Estimate(self._weights, self.entries, options)
            obstacle = "" if options.is_required else self._obstacle()
        except Exception as error:
            obstacle = self._excuse(error)
        if obstacle:
            self._round_plainly(self._wanted(), obstacle)

    def estimate(self) -> list[str]:
        """A line for the user, if there is anything to calibrate."""
        if not self._wanted():
            return []
        seconds, memory = self._estimate.seconds(), size(self._estimate.memory())
        return [
            f"Calibrating takes about {_duration(seconds)} and {memory} on {self._options.device}. "
            "--method rtn is the quick way, and loses more."
        ]

    @torch.inference_mode(False)
    def run(self) -> None:
        if not (wanted := self._wanted()):
            return
        try:
            self._calibrator = Calibrator(self._weights, self.entries, self._options, self._folder)
        except Exception as error:
            self._round_plainly(wanted, self._excuse(error))
            return
        try:
            results = self._calibrator.run()
            self.results = with_head(results, self._calibrator, self.entries, self._recipe)
        except Exception as error:
            error.add_note("quantkit was calibrating; --method rtn needs no calibration")
            raise
        self._use(CALIBRATED, self.results)
        self._round_plainly(
            sorted({*wanted} - {*self.results}, key=wanted.index),
            "calibration did not reach them: they get no input, are shared, or are read directly",
        )

    def measure(self) -> Quality | None:
        """The loss of the whole plan. Only rank 0 may ask."""
        if not isinstance(results := self.results, Results):
            return None
        if not (data := self._calibrator.data).held_back:
            self._options.notes.append("The data left none to hold back, so no loss was measured.")
            return None
        packed = {entry.name: entry for entry in filter(is_packed, self.entries)}

        def read(name: str) -> Tensor:
            if name in results.routes:
                return results.dense(name)
            dense = self._weights.read(name).to(self._options.device)
            if not (entry := packed.get(name)):
                return dense
            if entry.packing.transposed:
                return round_weight(entry, dense.mT).dequantize().mT
            return round_weight(entry, dense).dequantize()

        return held_back.measure(data, read)

    def _wanted(self) -> list[str]:
        return [entry.name for entry in self.entries if is_calibrated(entry)]

    def _obstacle(self) -> str:
        check_takes_text(self._weights)
        if obstacle := built_in.obstacle(self._weights):
            return obstacle
        device, ranks, needed = self._options.device, self._options.ranks, self._estimate.memory()
        # The answer is kept, since a resumed run must not change its method.
        free = Store(self._folder, ranks).remember(
            "memory", lambda: min(ranks.gather(free_bytes(device)))
        )
        if needed > free:
            return f"calibration needs {size(needed)} on {device}, which has {size(free)} free"
        return ""

    def _excuse(self, error: Exception) -> str:
        """A model's own code may fail in any way."""
        if self._options.is_required or isinstance(error, _MACHINE_FAULTS):
            raise error
        return (
            str(error) if isinstance(error, QuantkitError) else f"the model fails ({error!r:.200})"
        )

    def _round_plainly(self, names: Collection[str], why: str) -> None:
        if not names:
            return
        self._use("rtn", names)
        is_all = len(names) == sum(map(is_packed, self.entries))
        which = "all weights" if is_all else some_of([*names], 3)
        self.exceptions.append(f"Rounded {which} plainly, by rtn: {why}.")

    def _use(self, method: str, names: Iterable[str]) -> None:
        chosen = {*names}
        self.entries = [
            replace(e, packing=replace(e.packing, method=method))
            if e.packing and e.name in chosen
            else e
            for e in self.entries
        ]


def calibrate_in_memory(
    entries: Sequence[Entry],
    recipe: Recipe,
    open_weights: Callable[[str], Weights],
    device: torch.device,
) -> tuple[list[Entry], dict[str, QuantizedWeight]]:
    """The final plan, and its calibrated weights on the CPU. What a summary would say is warned."""
    if not recipe.calibrates:
        return list(entries), {}
    with scratch_folder() as folder:
        job = CalibrationJob(entries, recipe, open_weights, recipe.calibration_on(device), folder)
        job.run()
        found = {name: (weight.to("cpu"), record) for name, (weight, record) in job.results.items()}
    for note in job.exceptions:
        warn(note)
    final = [replace(e, record=found[e.name][1]) if e.name in found else e for e in job.entries]
    return final, {name: weight for name, (weight, _) in found.items()}


def _duration(seconds: float) -> str:
    for unit, length in (("hours", 3600), ("minutes", 60)):
        if seconds >= 1.5 * length:
            return f"{round(seconds / length)} {unit}"
    return f"{max(round(seconds, -1), 10):.0f} seconds"
