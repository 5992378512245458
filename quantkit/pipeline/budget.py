"""Spend a size budget where it helps most."""

import torch

from quantkit.checkpoint.manifest import Entry
from quantkit.checkpoint.source import Location, Source
from quantkit.errors import QuantkitError


def fit_to_size(
    source: Source,
    entries: list[Entry],
    target_size: int | str,
    calibration: Location | None,
    device: torch.device,
    progress: bool,
    pinned: set[str],
) -> list[Entry]:
    """The plan with its schemes changed to fit `target_size`. `pinned` entries keep theirs."""
    raise QuantkitError("a target size is not supported yet")
