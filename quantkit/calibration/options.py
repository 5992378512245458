"""What a calibration is given beside its model."""

from dataclasses import dataclass, field
from pathlib import Path

import torch

from quantkit.running.ranks import Ranks


@dataclass(frozen=True)
class Calibration:
    """`data` is a text file, or a folder of text, images or sound. `tokens` is how much to use."""

    device: torch.device
    data: Path | None = None
    tokens: int | None = None
    trust_remote_code: bool = False
    progress: bool = False
    ranks: Ranks = field(default_factory=Ranks)
    notes: list[str] = field(default_factory=list)  # for the summary
