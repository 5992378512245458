"""What a calibration is given beside its model."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch

from quantkit.methods.gptq import Search
from quantkit.running.ranks import Ranks


class Effort(NamedTuple):
    """The trade of time for quality. benchmarks/accuracy.py plots it."""

    fewest_tokens: int
    most_tokens: int
    files: int  # of images or sound
    search: Search

    def tokens(self, widest: int) -> int:
        """The default, for a model whose widest layer has that many inputs."""
        return min(max(_TOKENS_PER_INPUT * widest, self.fewest_tokens), self.most_tokens)


_TOKENS_PER_INPUT = 4  # a Hessian has a dimension to fill for each
QUICK = Effort(6144, 32768, 64, Search(passes=4, factor_stride=3, polishes=False))
THOROUGH = Effort(24576, 65536, 128, Search(passes=8, factor_stride=1, polishes=True))


@dataclass(frozen=True)
class Calibration:
    """`data` is a text file, or a folder of text, images or sound. `tokens` is how much to use.

    Unless it `is_required`, a model that cannot be calibrated is rounded plainly.
    """

    device: torch.device
    data: Path | None = None
    tokens: int | None = None
    progress: bool = False
    ranks: Ranks = field(default_factory=Ranks)
    effort: Effort = THOROUGH
    is_required: bool = True
    notes: list[str] = field(default_factory=list)  # for the summary
