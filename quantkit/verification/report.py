"""Run every check on a checkpoint, and collect the faults."""

import math
from dataclasses import dataclass
from pathlib import Path

import torch

from quantkit.checkpoint.manifest import IMPORTED, is_packed
from quantkit.checkpoint.progress import progress_bar
from quantkit.checkpoint.reader import Checkpoint
from quantkit.checkpoint.sources.hub import Location
from quantkit.checkpoint.sources.source import Source, open_source
from quantkit.checkpoint.summary import summarize
from quantkit.devices import choose_device
from quantkit.errors import QuantkitError
from quantkit.verification.comparison import TensorError, compare_dense, compare_packed
from quantkit.verification.kernels import kernel_faults
from quantkit.verification.page import render_page
from quantkit.verification.quality import Quality, QualityCheck
from quantkit.weight import QuantizedWeight


@dataclass(frozen=True)
class Report:
    """`checks` names what was checked. `tensors`, worst first, is empty without a source.

    `quality` is None without a text, and for a checkpoint too damaged to run.
    """

    path: str
    ok: bool
    checks: list[str]
    faults: list[str]
    tensors: list[TensorError]
    quality: Quality | None = None


def verify(
    checkpoint: Location,
    against: Location | None = None,
    *,
    text: Location | None = None,
    max_kl: float | None = None,
    report: Location | None = None,
    device: torch.device | str | None = None,
    progress: bool = False,
) -> Report:
    """Check completeness and checksums; with a source, every value; on a GPU, the kernels too.

    `text` is a file to score the model on, and a KL from the source above `max_kl` is a fault.
    `report` names an HTML page to write.

    A damaged checkpoint gives a report whose `ok` is false. Only unusable arguments raise.
    """
    _check_options(against, text, max_kl, report)
    place = choose_device(device)
    opened = Checkpoint(checkpoint)
    source = None if against is None else open_source(against)
    checks = ["completeness", "checksums"]
    faults = opened.faults + opened.side_file_faults()
    # Other tools rescale and cast weights, as AWQ does, so only their predictions compare.
    is_imported = any(e.packing and e.packing.method == IMPORTED for e in opened.entries.values())
    if source and is_imported and text is None:
        raise QuantkitError(
            f"{opened.folder} was quantized by another tool, so no bound holds for its weights; "
            "add --text FILE and --max-kl to compare its predictions with the original's"
        )
    originals = None if is_imported else source
    if originals:
        checks.append("source")
        faults += _unmatched_tensors(opened, originals)
    if place.type == "cuda":
        checks.append("kernels")
    scoring = QualityCheck(opened, source, text, place) if text and not faults else None
    errors = []
    with progress_bar("Verifying", opened.entries.values(), progress) as bar:
        for name, entry in opened.entries.items():
            damage = opened.checksum_faults(entry)
            faults += damage
            scoring = None if damage else scoring
            original = originals.tensors.get(name) if originals else None
            if original and original.spec == entry.source:
                if is_packed(entry):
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
    quality = None
    if scoring:
        checks.append("quality")
        try:
            quality = scoring.measure(progress)
        except QuantkitError as error:
            if not faults:
                raise
            faults.append(f"the text could not be scored: {error}")
    if quality and quality.kl is not None and max_kl is not None and quality.kl > max_kl:
        faults.append(f"the KL divergence is {quality.kl:.4g}, above the limit of {max_kl:g}")
    result = Report(str(opened.folder), not faults, checks, faults, errors, quality)
    if report is not None:
        summary = summarize(opened.folder, list(opened.entries.values()))
        Path(report).write_text(render_page(result, summary), encoding="utf-8")
    return result


def _check_options(
    against: Location | None, text: Location | None, max_kl: float | None, report: Location | None
) -> None:
    if max_kl is not None and (against is None or text is None):
        raise QuantkitError("--max-kl compares two models on a text; pass --against and --text")
    if max_kl is not None and not 0 <= max_kl < math.inf:
        raise QuantkitError(f"--max-kl must be a number from 0 up, such as 0.1, not {max_kl}")
    if text is not None and not Path(text).is_file():
        raise QuantkitError(f"there is no text file {str(text)!r}; name a file on disk")
    if report is not None:
        page = Path(report)
        if page.suffix.lower() not in (".html", ".htm"):  # so that a slip overwrites no weights
            raise QuantkitError(
                f"the report is a web page; end its name in .html, not {page.name!r}"
            )
        if page.is_dir() or not page.parent.is_dir():
            raise QuantkitError(f"{page} cannot be written; name a file in a folder that exists")


def _unmatched_tensors(checkpoint: Checkpoint, source: Source) -> list[str]:
    faults = []
    for name, entry in checkpoint.entries.items():
        if name not in source.tensors:
            faults.append(f"{name} is not in the source")
        elif (spec := source.tensors[name].spec) != entry.source:
            faults.append(f"{name} was made from {entry.source}, but the source has {spec}")
    if not checkpoint.faults:  # else these would only repeat that a shard is lost
        absent = [name for name in source.tensors if name not in checkpoint]
        faults += [f"{name} of the source is not in the checkpoint" for name in absent]
    return faults


def _worst_first(error: TensorError) -> tuple[bool, float]:
    return error.within_bound, -math.inf if error.relative_error is None else -error.relative_error
