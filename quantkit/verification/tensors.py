"""Compare one stored tensor with its source, a block at a time."""

import math
from dataclasses import dataclass
from functools import partial
from itertools import chain, starmap
from typing import ClassVar

import torch

from quantkit.checkpoint.blocks import Block, blocks
from quantkit.checkpoint.manifest import PackedEntry
from quantkit.checkpoint.reader import Checkpoint
from quantkit.checkpoint.tensor_file import StoredTensor
from quantkit.checkpoint.wide import read_slabs
from quantkit.checkpoint.workers import in_order
from quantkit.display import number
from quantkit.verification.bounds import channel_bound, element_bound

# The largest error, the squared norms of error and source, and any fault.
_Found = tuple[float, float, float, list[str]]


@dataclass(frozen=True)
class TensorError:
    """How far a dequantized weight is from its source. A figure that is not finite is None.

    `relative_error` is |error| / |source| in the Frobenius norm, and `sqnr_db` is -20 log10 of it.
    `loss_share` is its part of the model's loss of quality, measured for a report page.
    """

    name: str
    scheme: str
    max_error: float | None
    relative_error: float | None
    sqnr_db: float | None
    within_bound: bool
    loss_share: float | None = None

    COLUMNS: ClassVar = "scheme", "max error", "relative", "SQNR dB", "bound"

    def rank(self) -> tuple[bool, float]:
        """It sorts the worst first."""
        return self.within_bound, -math.inf if self.relative_error is None else -self.relative_error

    def cells(self) -> list[str]:
        """Its name and then its `COLUMNS`, for people."""
        styles = (self.max_error, ".3g"), (self.relative_error, ".4f"), (self.sqnr_db, ".1f")
        bound = "within" if self.within_bound else "EXCEEDED"
        return [self.name, self.scheme, *starmap(number, styles), bound]


def compare_packed(
    checkpoint: Checkpoint, entry: PackedEntry, source: StoredTensor, device: torch.device
) -> tuple[TensorError, list[str]]:
    """Hold the weight to a bound that is worked out from the source, never from our scales."""
    packing, top = entry.packing, 0.0
    if packing.scheme.has_tensor_scale:
        top = max(float(piece.abs().amax()) for piece in source.pieces())

    def compare_slabs(block: Block) -> list[_Found]:
        return [compare(block, *slab) for slab in read_slabs(entry, source, block, device)]

    def compare(block: Block, inputs: range, front: int, values: torch.Tensor) -> _Found:
        original = values.float()
        error = checkpoint.read_block(entry, block, inputs).to(device).dequantize(torch.float32)
        error.sub_(original[:, front:]).abs_()
        figures = error.amax().item(), _squared_norm(error), _squared_norm(original[:, front:])
        if packing.method == "gptq":
            error = error.norm(dim=1)[:, None]
            bound = channel_bound(original, packing, top)[:, None]
        else:  # in place, to stay in the cache
            bound = element_bound(original, packing, top)[:, front:]
        if bound.sub_(error).amin() >= 0:  # NaN fails
            return *figures, []
        row, column = spot = (~(bound >= 0)).nonzero()[0].tolist()
        place = f"expert {block.expert}, " if len(entry.shape) == 3 else ""
        place += f"channel {block.start + row}"
        place += "" if packing.method == "gptq" else f", input {inputs[column]}"
        return *figures, [
            f"{entry.name} differs from its source by {error[*spot]:.3g} at {place}, "
            f"where {packing.method} allows {bound[*spot] + error[*spot]:.3g}"
        ]

    jobs = (
        partial(compare_slabs, block) for block in blocks(entry.shape, packing.transposed, device)
    )
    with in_order(jobs, device) as results:
        peaks, noise, signal, found = zip(*chain.from_iterable(results), strict=True)
    faults: list[str] = next(filter(None, found), [])
    largest = math.nan if any(map(math.isnan, peaks)) else max(peaks)
    relative = math.sqrt(sum(noise) / sum(signal)) if sum(signal) else math.inf if largest else 0.0
    if packing.method == "gptq":
        faults = faults or _check_record(entry, relative_error=relative, max_error=largest)
    elif packing.method not in ("rtn", "absmax"):
        faults = [f"{entry.name} was made by {packing.method!r}, whose bound is unknown"]
    sqnr = -20 * math.log10(relative) if relative else math.inf
    peak, ratio, decibels = (x if math.isfinite(x) else None for x in (largest, relative, sqnr))
    error = TensorError(entry.name, packing.scheme.name, peak, ratio, decibels, not faults)
    return error, faults


def _check_record(entry: PackedEntry, **measured: float) -> list[str]:
    """gptq records its errors before packing, so a later change to weight or source shows."""
    if not entry.record:  # a part of a weight that was calibrated in memory, and split on saving
        return []
    for figure, value in measured.items():
        recorded, words = entry.record.get(figure), figure.replace("_", " ")
        if not isinstance(recorded, float):
            return [f"{entry.name} has no record of its {words}"]
        if not math.isclose(value, recorded, rel_tol=1e-4, abs_tol=1e-30):  # sums vary by device
            return [
                f"{entry.name} has a {words} of {value:.5g} against this source, "
                f"but had {recorded:.5g} when it was quantized"
            ]
    return []


def _squared_norm(matrix: torch.Tensor) -> float:
    """By rows, and then in float64: one float32 sum over a whole block would lose digits."""
    return float(torch.linalg.vector_norm(matrix, dim=-1).double().square().sum())
