"""Convert between our format and others."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from quantkit.checkpoint.files import Location
from quantkit.checkpoint.manifest import Entry, is_packed
from quantkit.checkpoint.pipeline import Pipeline
from quantkit.checkpoint.reader import load_weights
from quantkit.checkpoint.sources.hub import locate
from quantkit.checkpoint.summary import Summary
from quantkit.errors import QuantkitError
from quantkit.formats import compressed_export, compressed_tensors, gguf
from quantkit.formats.exporting import (
    export_compressed,
    export_dense,
    export_pipeline,
    ties_to_undo,
)
from quantkit.formats.gguf_export import export_gguf, find_converter, why_no_gguf
from quantkit.formats.importing import import_checkpoint
from quantkit.models.skeleton import Skeleton

_FORMATS = "dense", "quantkit", "compressed-tensors", "gguf"


def convert(
    source: Location,
    output: Location,
    to: str = "dense",
    *,
    converter: Location | None = None,
    include: Sequence[str] | None = None,
    overwrite: bool = False,
    progress: bool = False,
) -> Summary:
    """Write a checkpoint in another format, with every dequantized value kept.

    `to` is "dense" (the original's keys, shapes and dtypes), "compressed-tensors" or "gguf" for one
    of ours, and "quantkit" for a GPTQ, AWQ, compressed-tensors, MXFP4 or NVFP4 checkpoint. "gguf"
    runs llama.cpp's convert_hf_to_gguf.py: the installed one, or `converter`.
    """
    if to not in _FORMATS:
        raise QuantkitError(f"the formats to convert to are {', '.join(_FORMATS)}, not {to!r}")
    if converter is not None and to != "gguf":
        raise QuantkitError(f"{to} needs no converter; pass --to gguf, or drop --converter")
    options = Path(output).expanduser(), overwrite, progress
    if to == "quantkit":
        return import_checkpoint(source, *options, include or ())
    if pipeline := Pipeline.at(locate(source)):
        if to != "dense":
            raise QuantkitError(f"{source} is a pipeline, which converts only --to dense")
        return export_pipeline(pipeline, *options, include or ())
    if to == "gguf":
        if include:
            raise QuantkitError("a GGUF file takes no other file along; drop --include")
        script = find_converter(converter)
        return export_gguf(load_weights(source), script, *options)
    export = export_dense if to == "dense" else export_compressed
    return export(load_weights(source), *options, include or ())


def exports_possible(
    entries: Sequence[Entry], config: Mapping[str, Any], skeleton: Skeleton | None
) -> str:
    """One line on what `convert` will take a plan to, so that nobody finds out hours later."""
    possible, refused = ["dense"], []
    try:
        ties_to_undo(entries, skeleton)
        compressed_export.plan_export(entries, lambda _: False)
        possible += [compressed_tensors.METHOD] if config.get("architectures") else []
    except QuantkitError as error:
        refused.append(f" Not {compressed_tensors.METHOD}: {str(error).partition(';')[0]}.")
    if why := why_no_gguf(entries, config, skeleton):
        refused.append(f" Not gguf: {why}.")
    else:
        count = sum(bool(gguf.obstacle(entry)) for entry in filter(is_packed, entries))
        dense = f", with {count} more tensors dense" if count else ""
        possible.append(f"gguf (if llama.cpp knows the architecture{dense})")
    return f"It converts to: {', '.join(possible)}.{''.join(refused if config else ())}"
