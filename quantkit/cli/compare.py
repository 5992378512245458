"""The `compare` command."""

from typing import Annotated

from typer import Argument, Context, Option

import quantkit
from quantkit.cli import output as show
from quantkit.cli.arguments import (
    Adapter,
    Device,
    Inputs,
    Json,
    Page,
    Revision,
    Subfolder,
    keywords,
)


def compare(
    context: Context,
    source: Annotated[str, Argument(help="The original: a folder or Hugging Face id.")],
    checkpoints: Annotated[
        list[str], Argument(help="Checkpoints of it: ours, or any that convert imports.")
    ],
    text: Annotated[
        str | None, Option(metavar="FILE", help="Measure on this text. [default: built-in text]")
    ] = None,
    inputs: Inputs = None,
    report: Page = None,
    card: Annotated[
        bool, Option("--card", help="Write the scores into each checkpoint's README.md.")
    ] = False,
    adapter: Adapter = None,
    revision: Revision = None,
    subfolder: Subfolder = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Set checkpoints side by side: size, loss and speed."""
    result = quantkit.compare(**keywords(context), progress=True)
    show.emit(result, show.comparison_lines(result), as_json)
