"""The parts of a page that has no script and nothing to fetch. Users' text stays text."""

import html
from collections.abc import Iterable, Sequence

from quantkit.display import printable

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
svg { max-width: 44rem; font-size: 12px } svg path { stroke: var(--line) }
svg text { fill: currentColor; text-anchor: middle; dominant-baseline: central }
svg g text { fill: #fff } .unbeaten circle { fill: var(--good) } .beaten circle { fill: #777 }
.replies div { flex: 1 1 12rem; overflow-wrap: anywhere }
.replies dd { font-size: .9rem; white-space: pre-wrap }
"""


def document(title: str, parts: Iterable[str]) -> str:
    head = [
        '<!doctype html><html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">",
        f"<title>{escaped(title)}</title><style>{_STYLE}</style></head><body>",
    ]
    return "\n".join([*head, *parts, "</body></html>\n"])


def escaped(value: str) -> str:
    return html.escape(printable(value))


def tiles(figures: Iterable[tuple[str, str]]) -> str:
    each = (
        f"<div><dt>{escaped(name)}</dt><dd>{escaped(value)}</dd></div>" for name, value in figures
    )
    return f"<dl>{''.join(each)}</dl>"


def table(header: Sequence[str], *rows: Sequence[str]) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escaped(cell)}</{tag}>" for cell in cells) + "</tr>"

    body = "\n".join(line("td", row) for row in rows)
    return f'<div class="scroll"><table class="names">{line("th", header)}{body}</table></div>'
