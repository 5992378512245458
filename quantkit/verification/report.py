"""Run every check on a checkpoint, and collect the faults."""

import math
from dataclasses import dataclass

import torch

from quantkit.checkpoint.progress import progress_bar
from quantkit.checkpoint.reader import Checkpoint
from quantkit.checkpoint.source import Location, Source, open_source
from quantkit.settings import choose_device
from quantkit.verification.comparison import TensorError, compare_dense, compare_packed
from quantkit.verification.kernels import kernel_faults
from quantkit.weight import QuantizedWeight


@dataclass(frozen=True)
class Report:
    """`checks` names what was checked. `tensors`, worst first, is empty without a source."""

    path: str
    ok: bool
    checks: list[str]
    faults: list[str]
    tensors: list[TensorError]


def verify(
    checkpoint: Location,
    against: Location | None = None,
    *,
    device: torch.device | str | None = None,
    progress: bool = False,
) -> Report:
    """Check completeness and checksums; with a source, every value; on a GPU, the kernels too.

    A damaged checkpoint gives a report whose `ok` is false. Only unusable arguments raise.
    """
    place = choose_device(device)
    opened = Checkpoint(checkpoint)
    source = None if against is None else open_source(against)
    checks = ["completeness", "checksums"]
    faults = opened.faults + opened.side_file_faults()
    if source:
        checks.append("source")
        faults += _unmatched_tensors(opened, source)
    if place.type == "cuda":
        checks.append("kernels")
    errors = []
    with progress_bar("Verifying", opened.entries.values(), progress) as bar:
        for name, entry in opened.entries.items():
            damage = opened.checksum_faults(entry)
            faults += damage
            original = source.tensors.get(name) if source else None
            if original and original.spec == entry.source:
                if entry.packing:
                    error, beyond_bound = compare_packed(opened, entry, original, place)
                    errors.append(error)
                    faults += beyond_bound
                elif not compare_dense(opened.stored[name], original):
                    faults.append(f"{name} is dense, but differs from its source")
            if "kernels" in checks and entry.packing and not damage:
                weight = opened[name]
                assert isinstance(weight, QuantizedWeight)
                faults += kernel_faults(name, weight.to(place))
            bar.update(entry.source.nbytes)
    errors.sort(key=_worst_first)
    return Report(str(opened.folder), not faults, checks, faults, errors)


def _unmatched_tensors(checkpoint: Checkpoint, source: Source) -> list[str]:
    faults = []
    for name, entry in checkpoint.entries.items():
        if name not in source.tensors:
            faults.append(f"{name} is not in the source")
        elif (spec := source.tensors[name].spec) != entry.source:
            faults.append(f"{name} was made from {entry.source}, but the source has {spec}")
    if (
        not checkpoint.faults
    ):  # else these would only repeat, tensor by tensor, that a shard is lost
        absent = [name for name in source.tensors if name not in checkpoint]
        faults += [f"{name} of the source is not in the checkpoint" for name in absent]
    return faults


def _worst_first(error: TensorError) -> tuple[bool, float]:
    return error.within_bound, -math.inf if error.relative_error is None else -error.relative_error
