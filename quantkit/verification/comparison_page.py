"""A comparison as one HTML page."""

import html
import math
from collections.abc import Iterator, Sequence

from quantkit.display import printable_lines, size
from quantkit.verification.markup import document, escaped, table
from quantkit.verification.ranking import Candidate, Comparison

_WIDTH, _HEIGHT = 640, 320
_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 600, 20, 270  # of the plot within the picture
_LEAST_LOSS = 1e-6  # on a logarithmic axis


def render_comparison(comparison: Comparison) -> str:
    header, *rows = comparison.table()
    for number, row in enumerate(rows[1:], 1):
        row[0] = f"{number}. {row[0]}"
    title = f"Checkpoints of {comparison.original.name}"
    return document(
        title,
        [
            f"<h1>{escaped(title)}</h1>",
            f"<p>On {escaped(comparison.measured_on)}. Speed is on {comparison.device}.</p>",
            table(header, *rows),
            *(f"<p>{escaped(note)}</p>" for note in comparison.notes),
            "<h2>Loss against size</h2>",
            "<p>Lower and further left is better. A grey one is beaten on every count.</p>",
            *_plot(comparison.checkpoints),
            *_replies(comparison),
        ],
    )


def _plot(checkpoints: Sequence[Candidate]) -> Iterator[str]:
    sizes = [each.stored_bytes for each in checkpoints]
    powers = [math.log10(max(each.loss()[1], _LEAST_LOSS)) for each in checkpoints]
    margin = max(0.1 * (max(sizes) - min(sizes)), 0.02 * max(sizes))
    small, large = max(min(sizes) - margin, 0), max(sizes) + margin
    low, high = math.floor(min(powers)), math.floor(max(powers)) + 1

    def y(power: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * (power - low) / (high - low)

    def x(nbytes: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * (nbytes - small) / (large - small)

    loss = checkpoints[0].loss()[0]
    yield f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{loss} against size">'
    for power in range(low, high + 1):
        yield f'<path d="M{_LEFT} {y(power):.0f}H{_RIGHT}"/>'
        yield f'<text x="{_LEFT - 26}" y="{y(power):.0f}">{10.0**power:g}</text>'
    for step in range(5):
        tick = small + (large - small) * step / 4
        yield f'<path d="M{x(tick):.0f} {_TOP}V{_BOTTOM}"/>'
        yield f'<text x="{x(tick):.0f}" y="{_BOTTOM + 20}">{size(int(tick))}</text>'
    yield f'<text transform="translate(8 {(_TOP + _BOTTOM) // 2}) rotate(-90)">{loss}</text>'
    for number, (each, height) in enumerate(zip(checkpoints, powers, strict=True), 1):
        yield (
            f'<g class="{"beaten" if each.beaten_by else "unbeaten"}" '
            f'transform="translate({x(each.stored_bytes):.0f} {y(height):.0f})">'
            f'<title>{escaped(each.name)}</title><circle r="10"/><text>{number}</text></g>'
        )
    yield "</svg>"


def _replies(comparison: Comparison) -> Iterator[str]:
    models = [each for each in (comparison.original, *comparison.checkpoints) if each.replies]
    if models:
        yield "<h2>Greedy replies</h2>"
    for index, prompt in enumerate(comparison.prompts if models else ()):
        yield f'<h3>{escaped(prompt)}</h3><dl class="replies">'
        for model in models:
            reply = html.escape(printable_lines(model.replies[index]))
            yield f"<div><dt>{escaped(model.name)}</dt><dd>{reply}</dd></div>"
        yield "</dl>"
