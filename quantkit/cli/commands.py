"""Each command reads its arguments, calls one public function and prints the result."""

import shlex
from typing import Annotated

import typer
from typer import Argument, Context, Option

import quantkit
from quantkit.cli import output as show
from quantkit.cli.arguments import (
    Adapter,
    Checkpoint,
    Compute,
    Device,
    Include,
    Inputs,
    Json,
    Output,
    Overwrite,
    Page,
    Revision,
    Subfolder,
    keywords,
)
from quantkit.cli.compare import compare
from quantkit.cli.generate import generate
from quantkit.cli.serve import serve
from quantkit.display import size

app = typer.Typer(
    help="Quantize model weights to int4 or int8, and check the result.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"quantkit {quantkit.__version__}")
        raise typer.Exit()


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def quantize(
    context: Context,
    source: Annotated[str, Argument(help="A model folder, weights file or Hugging Face id.")],
    output: Output,
    scheme: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="Such as int5, int4-g64-zp, nl4, mxfp4 or nvfp4. It takes the place of --bits, "
            "--group-size and --zero-point.",
        ),
    ] = None,
    bits: Annotated[int | None, Option(help="3, 4, 5, 6 or 8. [default: 4]")] = None,
    group_size: Annotated[
        int | None,
        Option(help="32, 64, 128, or -1 for per channel. [default: 128, but -1 for int8]"),
    ] = None,
    method: Annotated[
        str,
        Option(
            help="auto calibrates where that helps; gptq takes longer and loses less; rtn is quick "
            "and loses far more; absmax is Paddle's rule."
        ),
    ] = "auto",
    zero_point: Annotated[bool, Option("--zero-point", help="Add a zero point per group.")] = False,
    embeddings: Annotated[
        str | None,
        Option(metavar="BITS|SCHEME", help="Pack token embeddings and the head too."),
    ] = None,
    overrides: Annotated[
        list[str] | None,
        Option(
            "--set",
            metavar="GLOB=SCHEME",
            help="Give matching tensors a scheme: dense, int8, int4-g32, ... Repeatable.",
        ),
    ] = None,
    dtype: Annotated[
        str | None,
        Option(help="Of the scales: float16, bfloat16 or float32. [default: the source's]"),
    ] = None,
    calibration: Annotated[
        str | None,
        Option(
            metavar="PATH",
            help="Text, JSON Lines, or a folder of images or sound. [default: built-in text]",
        ),
    ] = None,
    calibration_tokens: Annotated[
        int | None,
        Option(
            metavar="N",
            help="More lose less, and take longer. [default: 6144 to 32768, and more for gptq]",
        ),
    ] = None,
    target_size: Annotated[
        str | None,
        Option(metavar="SIZE", help="Choose each tensor's scheme to fit a size, such as 4.5GB."),
    ] = None,
    target_bits: Annotated[
        float | None,
        Option(metavar="X", help="The same, for a mean number of bits per packed weight."),
    ] = None,
    adapter: Adapter = None,
    revision: Revision = None,
    subfolder: Subfolder = None,
    include: Include = None,
    device: Device = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Show the plan; write nothing.")] = False,
    overwrite: Overwrite = False,
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Run the model code that SOURCE brings.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Quantize a checkpoint."""
    context.params["overrides"] = _parse_overrides(overrides or [])
    if bits is None:
        del context.params["bits"]
    if embeddings and embeddings.isdecimal():
        context.params["embeddings"] = int(embeddings)
    summary = quantkit.quantize_checkpoint(**keywords(context), progress=True)
    lines = list(show.summary_lines(summary, each_tensor=dry_run))
    if not dry_run:
        flags = {"--adapter": adapter, "--revision": revision, "--subfolder": subfolder}
        given = [word for flag, value in flags.items() if value for word in (flag, value)]
        command = shlex.join(["quantkit", "verify", output, "--against", source, *given])
        measuring = f"To measure the loss: {command} --quality (images or sound: --inputs FOLDER)"
        lines.append(f"To check every weight: {command}" if summary.quality else measuring)
    show.emit(summary, lines, as_json)


def _parse_overrides(settings: list[str]) -> dict[str, str]:
    patterns: dict[str, str] = {}
    for setting in settings:
        pattern, _, scheme = setting.rpartition("=")
        if not pattern:
            raise quantkit.QuantkitError(
                f"--set takes GLOB=SCHEME, such as '*.down_proj.weight=int8', not {setting!r}"
            )
        patterns.pop(pattern, None)  # a repeat takes the later place too
        patterns[pattern] = scheme
    return patterns


@app.command()
def verify(
    context: Context,
    checkpoint: Checkpoint,
    against: Annotated[
        str | None, Option(metavar="SOURCE", help="Also compare every tensor with the original.")
    ] = None,
    text: Annotated[
        str | None,
        Option(metavar="FILE", help="Score perplexity on this text; with --against, KL too."),
    ] = None,
    quality: Annotated[
        bool, Option("--quality", help="Measure and grade the loss, with no text of yours.")
    ] = False,
    inputs: Inputs = None,
    max_kl: Annotated[
        float | None, Option(metavar="X", help="Fail if the KL divergence is above X.")
    ] = None,
    report: Page = None,
    adapter: Adapter = None,
    revision: Revision = None,
    subfolder: Subfolder = None,
    compute: Compute = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Check a checkpoint, and exit with 1 if it has a fault."""
    result = quantkit.verify(**keywords(context), progress=True)
    show.emit(result, show.report_lines(result), as_json)
    if not result.ok:
        raise typer.Exit(1)


@app.command()
def inspect(checkpoint: Checkpoint, as_json: Json = False) -> None:
    """List a checkpoint's tensors, schemes and sizes."""
    summary = quantkit.inspect(checkpoint)
    show.emit(summary, show.summary_lines(summary, each_tensor=True), as_json)


@app.command()
def convert(
    context: Context,
    source: Annotated[str, Argument(help="A quantized folder, or its Hugging Face id.")],
    output: Output,
    to: Annotated[
        str,
        Option(
            help="From one of ours: dense, compressed-tensors for vLLM and SGLang, or gguf. "
            "From GPTQ, AWQ, compressed-tensors, MXFP4 or NVFP4: quantkit."
        ),
    ],
    converter: Annotated[
        str | None,
        Option(
            metavar="PATH", help="For gguf: convert_hf_to_gguf.py. [default: the installed one]"
        ),
    ] = None,
    include: Include = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Write a checkpoint in another format."""
    summary = quantkit.convert(**keywords(context), progress=True)
    written = f"{summary.path}: {len(summary.tensors)} tensors, {size(summary.stored_bytes)}"
    show.emit(summary, [written, *summary.notes], as_json)


app.command()(compare)
app.command()(generate)
app.command(context_settings={"ignore_unknown_options": True})(serve)
