"""Convert between our format and others."""

from pathlib import Path

from quantkit.checkpoint.reader import load_weights
from quantkit.checkpoint.sources.hub import Location
from quantkit.checkpoint.summary import Summary
from quantkit.errors import QuantkitError
from quantkit.pipeline.exporting import export_checkpoint
from quantkit.pipeline.importing import import_checkpoint

_FORMATS = "dense", "quantkit", "compressed-tensors"


def convert(
    source: Location,
    output: Location,
    to: str = "dense",
    *,
    overwrite: bool = False,
    progress: bool = False,
) -> Summary:
    """Write a checkpoint in another format, with every dequantized value kept.

    `to` is "dense" (the original's keys, shapes and dtypes) or "compressed-tensors" for one of
    ours, and "quantkit" for a GPTQ, AWQ or compressed-tensors checkpoint.
    """
    if to not in _FORMATS:
        raise QuantkitError(f"the formats to convert to are {', '.join(_FORMATS)}, not {to!r}")
    if to == "quantkit":
        return import_checkpoint(source, Path(output), overwrite, progress)
    return export_checkpoint(load_weights(source), to, Path(output), overwrite, progress)
