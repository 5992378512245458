"""What a user lost, in figures and in a word. docs/commands.md explains the scale."""

from bisect import bisect_left
from dataclasses import dataclass

from torch import Tensor

MEANINGS = {
    "sound": "hard to tell from the original",
    "fair": "a small loss that benchmarks can show",
    "degraded": "a loss that users will notice",
    "broken": "little is left of the original",
}
GRADES = tuple(MEANINGS)
# The most that each figure may lose for the first three grades.
_KL = 0.02, 0.1, 2.0
_COSINE = 0.003, 0.015, 0.4
_NEIGHBOURS = 0.05, 0.1, 0.6
_WORDS = 0.08  # the most for "fair"


@dataclass(frozen=True)
class Quality:
    """A figure is None if it does not apply to the model, or needs the original.

    `kl` is the mean KL(original || quantized) in nats for each of `tokens` predictions, and `top1`
    the share of them for which both models rank the same choice first. `cosine` is between the two
    models' embeddings of an input, `neighbours` the share of each input's nearest others that stay
    so, and `word_error` the edits to the original's transcripts per word. `correlation` is between
    the two models' scores, where each input gets one.
    """

    tokens: int
    perplexity: float | None
    original_perplexity: float | None = None
    kl: float | None = None
    kl_standard_error: float | None = None
    top1: float | None = None
    cosine: float | None = None
    neighbours: float | None = None
    word_error: float | None = None
    measured_on: str = ""
    correlation: float | None = None

    def grade(self) -> str | None:
        """That of the worst figure."""
        losses = [(self.kl, _KL)]
        for kept, limits in (
            (self.cosine, _COSINE),
            (self.correlation, _COSINE),
            (self.neighbours, _NEIGHBOURS),
        ):
            losses.append((None if kept is None else 1 - kept, limits))
        ranks = [bisect_left(limits, loss) for loss, limits in losses if loss is not None]
        # Where the original hesitates, the least noise changes a word and all that follow it. So
        # words count only once the KL shows a real loss.
        if 1 in ranks and (self.word_error or 0) > _WORDS:
            ranks.append(2)
        return GRADES[max(ranks)] if ranks else None

    def sentence(self) -> str:
        """The KL, or else the cosine, and the grade."""
        figure = f"the KL from the original is {self.kl or 0:.2g}"
        if self.kl is None:
            figure = f"the embeddings' cosine to the original's is {self.cosine:.4f}"
        grade = self.grade() or ""
        return f"On {self.measured_on}, {figure}: {grade}, {MEANINGS[grade]}."

    def figures(self) -> list[tuple[str, str]]:
        """Labels and values, for people."""
        change = ""
        if self.perplexity and self.original_perplexity:
            change = f" ({self.perplexity / self.original_perplexity - 1:+.1%})"
        spread = f" +/- {self.kl_standard_error:.2g}" if self.kl_standard_error else ""
        unit = "token" if self.cosine is None else "prediction"
        rows = [
            ("original's perplexity", self.original_perplexity, ".2f", ""),
            ("perplexity", self.perplexity, ".2f", change),
            (f"KL, nats per {unit}", self.kl, ".3g", spread),
            (f"same top {unit}", self.top1, ".1%", ""),
            ("cosine of embeddings", self.cosine, ".4f", ""),
            ("correlation of scores", self.correlation, ".4f", ""),
            ("same nearest neighbours", self.neighbours, ".1%", ""),
            ("words changed", self.word_error, ".1%", ""),
        ]
        return [(name, f"{x:{style}}{more}") for name, x, style, more in rows if x is not None]


def divergence(original: Tensor, ours: Tensor) -> Tensor:
    """KL(original || ours) of each row of logits."""
    p, q = original.float().log_softmax(-1), ours.float().log_softmax(-1)
    return (p.exp() * (p - q).masked_fill(p.isneginf(), 0)).sum(-1)


def loss_share(ours: Tensor, original: Tensor) -> float:
    """A weight's part of a loss whose gradient `ours` holds.

    Near the original the loss is quadratic in the error, so it is half of the error's product with
    the gradient. That product is a sum over the weights, interactions included.
    """
    return 0.0 if ours.grad is None else float((ours.grad * (ours.detach() - original)).sum()) / 2
