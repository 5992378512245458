"""`quantkit convert`."""

from typing import Annotated

from typer import Argument, Option

import quantkit
from quantkit.display import size

from . import output as show
from .arguments import Json, Output, Overwrite


def convert(
    source: Annotated[str, Argument(help="A quantized folder, or its Hugging Face id.")],
    output: Output,
    to: Annotated[
        str,
        Option(
            help="From one of ours: dense, or compressed-tensors for vLLM. "
            "From GPTQ, AWQ or compressed-tensors: quantkit."
        ),
    ],
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Write a checkpoint in another format."""
    summary = quantkit.convert(source, output, to, overwrite=overwrite, progress=True)
    written = f"{summary.path}: {len(summary.tensors)} tensors, {size(summary.stored_bytes)}"
    show.emit(summary, [written, *summary.notes], as_json)
