"""A report as one HTML page, with no script and nothing to fetch."""

import html
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from quantkit.checkpoint.summary import Summary
from quantkit.display import number, printable, size
from quantkit.verification.comparison import TensorError

if TYPE_CHECKING:
    from quantkit.verification.report import Report

_WORST_SHOWN = 15
_FAULTS_SHOWN = 200
_IN_LAYER = re.compile(r"(.*?)\.?\b([0-9]{1,9})\.(.+?)(?:\.weight)?", re.DOTALL)
_STYLE = """
:root { color-scheme: light dark; --line: #8884; --good: #1a7f37; --bad: #cf222e }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 64rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.4rem } h2 { font-size: 1.15rem; margin: 2rem 0 .5rem } h3 { font-size: 1rem }
h1, li, .names td:first-child { overflow-wrap: anywhere }
.verdict { color: #fff; background: var(--bad); padding: .15em .6em; border-radius: .3em }
.verdict.ok { background: var(--good) }
dl { display: flex; flex-wrap: wrap; gap: .75rem; margin: 0 }
dl div { border: 1px solid var(--line); border-radius: .4rem; padding: .5rem .9rem }
dt, p { opacity: .8 } dd { margin: 0; font-size: 1.3rem }
.scroll { overflow-x: auto }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .6rem; text-align: right; border-bottom: 1px solid var(--line) }
th:first-child, td:first-child { text-align: left }
.names td:first-child { min-width: 14rem } .names td + td { white-space: nowrap }
.map { font-size: .85rem } .map th, .map td { text-align: center; padding: .05rem .4rem }
.map td[style] { color: #000 } .map td.fault { color: #fff; background: var(--bad) }
"""


def render_page(report: "Report", summary: Summary) -> str:
    verdict = "OK" if report.ok else "FAILED"
    parts = [
        '<!doctype html><html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">",
        f"<title>{verdict}: {_text(report.path)}</title><style>{_STYLE}</style></head><body>",
        f'<h1><span class="verdict {verdict.lower()}">{verdict}</span> {_text(report.path)}</h1>',
        f"<p>quantkit checked: {', '.join(report.checks)}.</p>",
        *_faults(report.faults),
        *_quality(report),
        *_sizes(summary),
        *_errors(report.tensors),
        "</body></html>\n",
    ]
    return "\n".join(parts)


def _text(value: str) -> str:
    return html.escape(printable(value))


def _faults(faults: Sequence[str]) -> Iterator[str]:
    if faults:
        yield f"<h2>Faults ({len(faults)})</h2><ul>"
        yield from (f"<li>{_text(fault)}</li>" for fault in faults[:_FAULTS_SHOWN])
        yield "</ul>"
    if len(faults) > _FAULTS_SHOWN:
        yield f"<p>These are the first {_FAULTS_SHOWN}. <code>--json</code> lists them all.</p>"


def _quality(report: "Report") -> Iterator[str]:
    yield "<h2>Quality</h2>"
    if report.quality:
        yield _tiles(report.quality.figures())
        yield f"<p>On {report.quality.tokens:,} tokens of text.</p>"
    else:
        yield "<p>Not measured. That takes <code>--text FILE</code> and a sound checkpoint.</p>"


def _sizes(summary: Summary) -> Iterator[str]:
    yield "<h2>Size</h2>"
    yield _tiles(
        [
            ("original", size(summary.source_bytes)),
            ("quantized", size(summary.stored_bytes)),
            ("bits per packed weight", f"{summary.bits_per_weight:.2f}"),
        ]
    )
    yield "<br>" + _table(*summary.table())


def _errors(tensors: Sequence[TensorError]) -> Iterator[str]:
    yield "<h2>Error by layer</h2>"
    if not tensors:
        yield "<p>Not measured. That takes <code>--against SOURCE</code>.</p>"
        return
    yield (
        "<p>Each weight's distance from its source, in percent of its norm. Darker is further, and "
        "red is a fault. A cell of several experts shows the worst. gptq moves weights further "
        "than rounding does, so that outputs move less.</p>"
    )
    yield from _maps(tensors)
    yield f"<h2>Worst {min(len(tensors), _WORST_SHOWN)} of {len(tensors)} packed tensors</h2>"
    yield _table(["tensor", *TensorError.COLUMNS], *map(TensorError.cells, tensors[:_WORST_SHOWN]))


def _maps(tensors: Sequence[TensorError]) -> Iterator[str]:
    """One grid for each list of layers, such as an encoder and a decoder. Worst tensors first."""
    grids: dict[str, dict[tuple[int, str], TensorError]] = {}
    for tensor in tensors:
        match = _IN_LAYER.fullmatch(tensor.name)
        stack, layer, name = match.groups() if match else ("outside the layers", 0, tensor.name)
        column = re.sub(r"(?<=experts\.)[0-9]+(?=\.)", "*", name)
        grids.setdefault(stack, {}).setdefault((int(layer), column), tensor)
    errors = [t.relative_error for t in tensors if t.within_bound and t.relative_error is not None]
    low, high = min(errors, default=0), max(errors, default=0)
    for stack, grid in sorted(grids.items()):
        columns = sorted({column for _, column in grid})
        titles = (_text(column).replace(".", ".<wbr>") for column in columns)
        yield f'<h3>{_text(stack)}</h3><div class="scroll"><table class="map"><tr><th>layer</th>'
        yield "".join(f"<th>{title}</th>" for title in titles) + "</tr>"
        for row in sorted({layer for layer, _ in grid}):
            cells = (_cell(grid.get((row, column)), low, high) for column in columns)
            yield f"<tr><th>{row}</th>{''.join(cells)}</tr>"
        yield "</table></div>"


def _cell(tensor: TensorError | None, low: float, high: float) -> str:
    if tensor is None:
        return "<td></td>"
    if tensor.relative_error is None or not tensor.within_bound:
        look = 'class="fault"'
    else:
        depth = (tensor.relative_error - low) / (high - low or 1)
        look = f'style="background: hsl(210 80% {96 - 40 * depth:.0f}%)"'
    title = _text(f"{tensor.name}, {tensor.scheme}")
    return f'<td {look} title="{title}">{number(tensor.relative_error, ".1%")}</td>'


def _tiles(figures: Iterable[tuple[str, str]]) -> str:
    tiles = (f"<div><dt>{_text(name)}</dt><dd>{_text(value)}</dd></div>" for name, value in figures)
    return f"<dl>{''.join(tiles)}</dl>"


def _table(header: Sequence[str], *rows: Sequence[str]) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{_text(cell)}</{tag}>" for cell in cells) + "</tr>"

    body = "\n".join(line("td", row) for row in rows)
    return f'<div class="scroll"><table class="names">{line("th", header)}{body}</table></div>'
