"""Arguments that several commands take."""

from typing import Annotated, Any

from typer import Argument, Context, Option

Checkpoint = Annotated[
    str, Argument(help="A folder that `quantize` wrote, or its Hugging Face id.")
]
Output = Annotated[str, Argument(help="The folder to write.")]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N. [default: the GPU, if any]")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what quantkit wrote in OUTPUT.")]
Adapter = Annotated[
    str | None, Option(metavar="PATH", help="A LoRA adapter to merge into the source.")
]
Revision = Annotated[
    str | None, Option(metavar="REV", help="A branch, tag or commit on Hugging Face.")
]
Subfolder = Annotated[
    str | None, Option(metavar="DIR", help="The folder within the source that holds the model.")
]
Compute = Annotated[
    str | None, Option(metavar="fp8", help="Round activations to 8 bits, for faster prompts.")
]
Include = Annotated[
    list[str] | None,
    Option(metavar="GLOB", help="Also take along these files of the source. Repeatable."),
]
Inputs = Annotated[
    str | None, Option(metavar="FOLDER", help="Measure the loss on these images or recordings.")
]
Page = Annotated[str | None, Option(metavar="FILE.html", help="Write the result as a web page.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object instead of the table.")]


def keywords(context: Context) -> dict[str, Any]:
    """Each of a command's parameters but `--json` is a keyword of its Python function."""
    return {name: value for name, value in context.params.items() if name != "as_json"}
