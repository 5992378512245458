"""Results as terminal text or JSON."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING

from quantkit.display import printable, size

if TYPE_CHECKING:
    from quantkit import Comparison, Report, Summary

_WORST_SHOWN = 10
_FAULTS_SHOWN = 50


def emit(result: "Summary | Report | Comparison", lines: Iterable[str], as_json: bool) -> None:
    print(json.dumps(asdict(result)) if as_json else "\n".join(map(printable, lines)))


def summary_lines(summary: "Summary", each_tensor: bool) -> Iterator[str]:
    if each_tensor:
        rows = (
            [t.name, t.role, str(list(t.shape)), t.dtype, t.scheme, size(t.stored_bytes)]
            for t in summary.tensors
        )
        yield from _table(["tensor", "role", "shape", "dtype", "stored as", "size"], *rows)
    yield from _table(*summary.table())
    yield (
        f"{summary.path}: {size(summary.source_bytes)} -> {size(summary.stored_bytes)}, "
        f"{summary.bits_per_weight:.2f} bits per packed weight"
    )
    if summary.exports:
        yield summary.exports
    yield from summary.notes


def report_lines(report: "Report") -> Iterator[str]:
    if worst := report.tensors[:_WORST_SHOWN]:
        title = f"worst {len(worst)} of {len(report.tensors)} packed tensors"
        yield from _table([title, *worst[0].COLUMNS], *(tensor.cells() for tensor in worst))
    if quality := report.quality:
        yield from _table([f"on {quality.measured_on}", ""], *quality.figures())
    yield from (f"fault: {fault}" for fault in report.faults[:_FAULTS_SHOWN])
    if len(report.faults) > _FAULTS_SHOWN:
        yield f"... and {len(report.faults) - _FAULTS_SHOWN} more, which --json lists"
    yield from report.notes
    yield from (f"not checked: {item}" for item in report.unchecked)
    from quantkit.quality import MEANINGS  # it needs torch, which `--help` must not wait for

    verdict = f"{'OK' if report.ok else 'FAILED'} (checked {', '.join(report.checks)})"
    grade = f"; quality: {report.grade}, {MEANINGS[report.grade]}" if report.grade else ""
    yield f"{report.path}: {verdict}{grade}"
    if report.advice:
        yield f"To lose less, try: {report.advice}"


def comparison_lines(comparison: "Comparison") -> Iterator[str]:
    yield from _table(*comparison.table())
    yield f"On {comparison.measured_on}. Speed is on {comparison.device}."
    yield from comparison.notes


def _table(*rows: Sequence[str]) -> Iterator[str]:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()
    yield ""
