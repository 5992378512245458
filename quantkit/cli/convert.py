"""`quantkit convert`."""

from typing import Annotated

from typer import Argument, Option

import quantkit
from quantkit.cli import output as show
from quantkit.cli.arguments import Include, Json, Output, Overwrite
from quantkit.display import size


def convert(
    source: Annotated[str, Argument(help="A quantized folder, or its Hugging Face id.")],
    output: Output,
    to: Annotated[
        str,
        Option(
            help="From one of ours: dense, compressed-tensors for vLLM and SGLang, or gguf. "
            "From GPTQ, AWQ or compressed-tensors: quantkit."
        ),
    ],
    converter: Annotated[
        str | None, Option(metavar="PATH", help="For gguf: llama.cpp's convert_hf_to_gguf.py.")
    ] = None,
    include: Include = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Write a checkpoint in another format."""
    summary = quantkit.convert(
        source, output, to, converter=converter, include=include, overwrite=overwrite, progress=True
    )
    written = f"{summary.path}: {len(summary.tensors)} tensors, {size(summary.stored_bytes)}"
    show.emit(summary, [written, *summary.notes], as_json)
