"""What `compare` found, and which of the checkpoints another beats."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from quantkit.display import size
from quantkit.quality import Quality

_SIZE_TIE, _SPEED_TIE = 0.005, 0.1  # headers differ by less than the first, and runs by the second
_UNMEASURED = Quality(0, None)


@dataclass(frozen=True)
class Candidate:
    """`bits` is per packed weight, and `speed` is None for a model that could not be loaded here.

    `beaten_by` names those that are no worse on any count and better on one. `replies` answer the
    comparison's `prompts`. The original is a candidate too, with no `quality`.
    """

    name: str
    stored_bytes: int
    bits: float
    quality: Quality | None = None
    grade: str | None = None
    speed: float | None = None
    replies: list[str] = field(default_factory=list)
    beaten_by: list[str] = field(default_factory=list)

    def loss(self) -> tuple[str, float]:
        """The figure that tells most, with its name."""
        quality = self.quality or _UNMEASURED
        if quality.kl is not None:
            return "KL", quality.kl
        if quality.correlation is not None:
            return "1 - correlation", 1 - quality.correlation
        return "1 - cosine", 1 - (quality.cosine or 0)

    def beats(self, other: "Candidate") -> bool:
        pairs = [p for p in zip(self._costs(), other._costs(), strict=True) if None not in p]
        leads = [(theirs or 0) - (ours or 0) for ours, theirs in pairs]
        if not math.isclose(self.stored_bytes, other.stored_bytes, rel_tol=_SIZE_TIE):
            leads.append(other.stored_bytes - self.stored_bytes)
        if (
            self.speed
            and other.speed
            and not math.isclose(self.speed, other.speed, rel_tol=_SPEED_TIE)
        ):
            leads.append(self.speed - other.speed)
        return min(leads, default=0) >= 0 and any(leads)

    def _costs(self) -> list[float | None]:
        q = self.quality or _UNMEASURED
        kept = q.top1, q.cosine, q.correlation, q.neighbours
        return [q.kl, q.perplexity, q.word_error, *(x and -x for x in kept)]


@dataclass(frozen=True)
class Comparison:
    """`speed_unit` is "tokens/s" of decoding one sequence, or else "inputs/s", on `device`."""

    original: Candidate
    checkpoints: list[Candidate]
    measured_on: str
    speed_unit: str
    device: str
    prompts: list[str]
    notes: list[str]

    def table(self) -> list[list[str]]:
        """A header and a row for each model, without the columns that apply to none."""
        rows = [self._cells(each) for each in (self.original, *self.checkpoints)]
        first = self.checkpoints[0].quality or _UNMEASURED
        rows[0]["perplexity"] = _shown(first.original_perplexity, ".2f")
        columns = [title for title in rows[0] if any(row[title] for row in rows)]
        return [columns, *([row[title] for title in columns] for row in rows)]

    def _cells(self, candidate: Candidate) -> dict[str, str]:
        q = candidate.quality or _UNMEASURED
        return {
            "model": candidate.name,
            "size": size(candidate.stored_bytes),
            "bits": f"{candidate.bits:.2f}",
            "KL": _shown(q.kl, ".3g") + _shown(q.kl_standard_error, ".2g", " +/- "),
            "perplexity": _shown(q.perplexity, ".2f"),
            "same top": _shown(q.top1, ".1%"),
            "cosine": _shown(q.cosine, ".4f"),
            "correlation": _shown(q.correlation, ".4f"),
            "same neighbours": _shown(q.neighbours, ".1%"),
            "words changed": _shown(q.word_error, ".1%"),
            "grade": candidate.grade or "",
            self.speed_unit: _shown(candidate.speed, ".1f"),
            "beaten by": ", ".join(candidate.beaten_by),
        }


def beaten_by(candidate: Candidate, others: Sequence[Candidate]) -> list[str]:
    return [other.name for other in others if other.beats(candidate)]


def _shown(figure: float | None, style: str, before: str = "") -> str:
    return "" if figure is None else f"{before}{figure:{style}}"
