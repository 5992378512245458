"""A report as one HTML page."""

import glob
import re
import shlex
from collections.abc import Iterator, Sequence

from quantkit.checkpoint.summary import Summary
from quantkit.display import size
from quantkit.verification.markup import document, escaped, table, tiles
from quantkit.verification.report import Report
from quantkit.verification.tensors import TensorError

_WORST_SHOWN = 15
_SPARSEST = 4  # cells of a grid for each that is filled
_FAULTS_SHOWN = 200
_IN_LAYER = re.compile(r"(.*?)\.?\b([0-9]{1,9})\.(.+?)(?:\.weight)?", re.DOTALL)


def render_page(report: Report, summary: Summary) -> str:
    verdict = "OK" if report.ok else "FAILED"
    parts = [
        f'<h1><span class="verdict {verdict.lower()}">{verdict}</span> {escaped(report.path)}',
        f", quality {report.grade}</h1>" if report.grade else "</h1>",
        f"<p>Checked: {', '.join(report.checks)}.</p>",
        *(f"<p>Not checked: {escaped(item)}.</p>" for item in report.unchecked),
        *(f"<p>{escaped(note)}</p>" for note in report.notes),
        *_faults(report.faults),
        *_quality(report),
        *_sizes(summary),
        *_errors(report.tensors),
    ]
    return document(f"{verdict}: {report.path}", parts)


def _faults(faults: Sequence[str]) -> Iterator[str]:
    if faults:
        yield f"<h2>Faults ({len(faults)})</h2><ul>"
        yield from (f"<li>{escaped(fault)}</li>" for fault in faults[:_FAULTS_SHOWN])
        yield "</ul>"
    if len(faults) > _FAULTS_SHOWN:
        yield f"<p>These are the first {_FAULTS_SHOWN}. <code>--json</code> lists them all.</p>"


def _quality(report: Report) -> Iterator[str]:
    yield "<h2>Quality</h2>"
    if report.quality:
        grade = [("grade", report.grade)] if report.grade else []
        yield tiles([*grade, *report.quality.figures()])
        yield f"<p>On {escaped(report.quality.measured_on)}.</p>"
    else:
        yield "<p>Not measured.</p>"
    if report.advice:
        yield f"<p>To lose less, try <code>{escaped(report.advice)}</code></p>"


def _sizes(summary: Summary) -> Iterator[str]:
    yield "<h2>Size</h2>"
    yield tiles(
        [
            ("original", size(summary.source_bytes)),
            ("quantized", size(summary.stored_bytes)),
            ("bits per packed weight", f"{summary.bits_per_weight:.2f}"),
        ]
    )
    yield "<br>" + table(*summary.table())


def _errors(tensors: Sequence[TensorError]) -> Iterator[str]:
    has_shares = any(tensor.loss_share is not None for tensor in tensors)
    yield f"<h2>{'Share of the loss' if has_shares else 'Error'} by layer</h2>"
    if not tensors:
        yield "<p>Not measured. That takes <code>--against SOURCE</code>.</p>"
        return
    if has_shares:
        costliest = sorted(tensors, key=lambda tensor: -(tensor.loss_share or 0))[:3]
        share = sum(tensor.loss_share or 0 for tensor in costliest)
        flags = shlex.join(w for t in costliest for w in ("--set", f"{glob.escape(t.name)}=int8"))
        yield (
            "<p>How much of the loss of quality each weight causes. Darker is more, and red is a "
            f"fault. A cell of several experts shows their sum. The top three cause {share:.0%}; "
            f"to keep them at int8, add <code>{escaped(flags)}</code></p>"
        )
    else:
        yield (
            "<p>Each weight's distance from its source, in percent of its norm. Darker is further, "
            "and red is a fault. A cell of several experts shows the worst. With "
            "<code>--quality</code>, this shows which layers cost the model most.</p>"
        )
    yield from _maps(tensors, has_shares)
    yield f"<h2>Furthest {min(len(tensors), _WORST_SHOWN)} of {len(tensors)} packed tensors</h2>"
    yield table(["tensor", *TensorError.COLUMNS], *map(TensorError.cells, tensors[:_WORST_SHOWN]))


def _maps(tensors: Sequence[TensorError], has_shares: bool) -> Iterator[str]:
    """One grid for each list of layers, such as an encoder and a decoder. Worst tensors first."""
    grids: dict[str, dict[tuple[int, str], list[TensorError]]] = {}
    for tensor in tensors:
        match = _IN_LAYER.fullmatch(tensor.name)
        stack, layer, name = match.groups() if match else ("outside the layers", 0, tensor.name)
        column = re.sub(r"(?<=experts\.)[0-9]+(?=\.)", "*", name)
        grids.setdefault(stack, {}).setdefault((int(layer), column), []).append(tensor)

    def value(cell: list[TensorError]) -> float:
        return sum(t.loss_share or 0 for t in cell) if has_shares else cell[0].relative_error or 0

    values = [value(c) for grid in grids.values() for c in grid.values() if c[0].within_bound]
    low, high = 0 if has_shares else min(values, default=0), max(values, default=0)

    def td(cell: list[TensorError] | None) -> str:
        if cell is None:
            return "<td></td>"
        look, title = 'class="fault"', escaped(f"{cell[0].name}, {cell[0].scheme}")
        if cell[0].relative_error is not None and cell[0].within_bound:
            depth = max(value(cell) - low, 0) / (high - low or 1)
            look = f'style="background: hsl(210 80% {96 - 40 * depth**0.5:.0f}%)"'
        return f'<td {look} title="{title}">{value(cell):.1%}</td>'

    for stack, grid in sorted(grids.items()):
        rows, columns = (sorted(set(axis)) for axis in zip(*grid, strict=True))
        yield f'<h3>{escaped(stack)}</h3><div class="scroll"><table class="map">'
        if len(rows) * len(columns) > _SPARSEST * len(grid):  # layers that have little in common
            for (row, column), cell in sorted(grid.items()):
                yield f"<tr><th>{row}.{escaped(column)}</th>{td(cell)}</tr>"
        else:
            titles = (escaped(column).replace(".", ".<wbr>") for column in ["layer", *columns])
            yield "<tr>" + "".join(f"<th>{title}</th>" for title in titles) + "</tr>"
            for row in rows:
                yield f"<tr><th>{row}</th>{''.join(td(grid.get((row, c))) for c in columns)}</tr>"
        yield "</table></div>"
