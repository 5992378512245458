"""Compare one stored tensor with its source, a block at a time."""

import math
from dataclasses import dataclass
from functools import partial
from itertools import starmap
from typing import ClassVar, NamedTuple

import torch

from quantkit.checkpoint.blocks import Block, blocks, read_block
from quantkit.checkpoint.manifest import PackedEntry
from quantkit.checkpoint.reader import Checkpoint
from quantkit.checkpoint.tensor_file import StoredTensor, as_bytes
from quantkit.checkpoint.workers import in_order
from quantkit.display import number
from quantkit.methods.rounding import CALIBRATED, METHODS, error_bound
from quantkit.verification.calibrated import calibrated_faults


@dataclass(frozen=True)
class TensorError:
    """How far a dequantized weight is from its source. A figure that is not finite is None.

    `relative_error` is |error| / |source| in the Frobenius norm, and `sqnr_db` is -20 log10 of it.
    """

    name: str
    scheme: str
    max_error: float | None
    relative_error: float | None
    sqnr_db: float | None
    within_bound: bool

    COLUMNS: ClassVar = "scheme", "max error", "relative", "SQNR dB", "bound"

    def cells(self) -> list[str]:
        """Its name and then its `COLUMNS`, for people."""
        styles = (self.max_error, ".3g"), (self.relative_error, ".4f"), (self.sqnr_db, ".1f")
        bound = "within" if self.within_bound else "EXCEEDED"
        return [self.name, self.scheme, *starmap(number, styles), bound]


def compare_dense(stored: StoredTensor, source: StoredTensor) -> bool:
    """Whether the bytes are the same, so that NaN equals NaN."""
    pairs = zip(stored.pieces(), source.pieces(), strict=True)
    return all(bytes(as_bytes(ours)) == bytes(as_bytes(theirs)) for ours, theirs in pairs)


def compare_packed(
    checkpoint: Checkpoint, entry: PackedEntry, source: StoredTensor, device: torch.device
) -> tuple[TensorError, list[str]]:
    """Hold each element to a bound that is worked out from the source, never from our scales."""
    packing = entry.packing
    faults = []
    if packing.method not in (*METHODS, CALIBRATED):
        faults.append(f"{entry.name} was made by {packing.method!r}, whose bound is unknown")
    compare = partial(_compare_block, checkpoint, entry, source, device)
    jobs = (partial(compare, block) for block in blocks(entry.shape, packing.transposed, device))
    largest = noise = signal = 0.0
    with in_order(jobs, device) as results:
        for result in results:
            largest = largest if math.isnan(largest) else max(result.largest, largest)
            noise, signal = noise + result.noise, signal + result.signal
            faults = faults or result.faults
    relative = math.sqrt(noise / signal) if signal else math.inf if noise else 0.0
    if packing.method == CALIBRATED:
        faults += calibrated_faults(checkpoint, entry, source, device, relative, largest)
    sqnr = -20 * math.log10(relative) if relative else math.inf
    figures = [x if math.isfinite(x) else None for x in (largest, relative, sqnr)]
    error = TensorError(
        entry.name, packing.scheme.name, figures[0], figures[1], figures[2], not faults
    )
    return error, faults


class _BlockError(NamedTuple):
    largest: float
    noise: float
    signal: float
    faults: list[str]


def _compare_block(
    checkpoint: Checkpoint,
    entry: PackedEntry,
    source: StoredTensor,
    device: torch.device,
    block: Block,
) -> _BlockError:
    packing = entry.packing
    original = read_block(source, packing.transposed, block, device).to(torch.float32, copy=True)
    error = checkpoint.read_block(entry, block).to(device).dequantize(torch.float32)
    error.sub_(original).abs_()
    result = _BlockError(error.amax().item(), _squared_norm(error), _squared_norm(original), [])
    if packing.method in METHODS:
        rule = packing.scheme, packing.method, packing.scale_dtype
        slack = error_bound(original, *rule, overwrite=True)  # a third buffer would miss the cache
        if not slack.sub_(error).amin() >= 0:  # NaN fails too
            row, column = (~(slack >= 0)).nonzero()[0].tolist()
            bound = error_bound(read_block(source, packing.transposed, block, device)[row], *rule)
            expert = f"expert {block.expert}, " if len(entry.shape) == 3 else ""
            result.faults.append(
                f"{entry.name} differs from its source by {error[row, column]:.3g} at {expert}"
                f"channel {block.start + row}, input {column}, "
                f"where {packing.method} allows {bound[column]:.3g}"
            )
    return result


def _squared_norm(matrix: torch.Tensor) -> float:
    """By rows, and then in float64: one float32 sum over a whole block would lose digits."""
    return float(torch.linalg.vector_norm(matrix, dim=-1).double().square().sum())
