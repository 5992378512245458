"""Quantize a checkpoint's weights against calibration text."""

from collections.abc import Mapping
from pathlib import Path

import torch

from quantkit.checkpoint.manifest import Entry
from quantkit.checkpoint.source import Location, Source
from quantkit.errors import QuantkitError
from quantkit.weight import QuantizedWeight


def calibrate(
    source: Source,
    entries: list[Entry],
    calibration: Location | None,
    device: torch.device,
    scratch: Path,
    progress: bool,
) -> Mapping[str, tuple[QuantizedWeight, dict[str, float]]]:
    """A lazy mapping from entry name to weight and manifest record. `scratch` survives a kill."""
    raise QuantkitError("the gptq method is not supported yet")
