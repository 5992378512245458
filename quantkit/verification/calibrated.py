"""Check a calibrated weight, which no per-element bound describes."""

import torch

from quantkit.checkpoint.manifest import Entry
from quantkit.checkpoint.reader import Checkpoint
from quantkit.checkpoint.tensor_file import StoredTensor


def calibrated_faults(
    checkpoint: Checkpoint,
    entry: Entry,
    source: StoredTensor,
    device: torch.device,
    relative_error: float,
    max_error: float,
) -> list[str]:
    """The errors are those measured against `source`, and may be NaN or Inf."""
    return [f"{entry.name} was made by 'gptq', whose bound is unknown"]
