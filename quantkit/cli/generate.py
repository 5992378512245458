"""The `generate` command, whose result streams instead of arriving as a table."""

import json
import sys
from collections.abc import Iterator
from dataclasses import asdict
from typing import Annotated, Any

from typer import Argument, Context, Option

import quantkit
from quantkit.cli.arguments import Compute, Device, keywords
from quantkit.display import printable_lines


def generate(
    context: Context,
    checkpoint: Annotated[
        str, Argument(metavar="MODEL", help="A quantized or dense folder, or its Hugging Face id.")
    ],
    prompt: Annotated[
        str | None,
        Argument(
            help="It goes through the chat template, if any. - reads stdin. None starts a chat."
        ),
    ] = None,
    system: Annotated[str | None, Option(metavar="TEXT", help="A system prompt.")] = None,
    max_new_tokens: Annotated[int, Option(help="The most tokens to write.")] = 256,
    temperature: Annotated[
        float | None, Option(help="0 is greedy. [default: the checkpoint's]")
    ] = None,
    top_k: Annotated[int | None, Option(help="Sample among this many tokens; 0 is all.")] = None,
    top_p: Annotated[float | None, Option(help="Sample within this much probability.")] = None,
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None,
    chat: Annotated[bool, Option(help="--no-chat continues the prompt as it is.")] = True,
    device: Device = None,
    dtype: Annotated[
        str | None, Option(help="float16, bfloat16 or float32. [default: the source's]")
    ] = None,
    compute: Compute = None,
    draft: Annotated[
        str | None,
        Option(metavar="MODEL|lookup", help="A small model, or the text so far, guesses ahead."),
    ] = None,
    adapter: Annotated[
        str | None, Option(metavar="PATH", help="A LoRA adapter, which runs unmerged.")
    ] = None,
    as_json: Annotated[
        bool, Option("--json", help="Print one JSON object for each reply.")
    ] = False,
) -> None:
    """Write text with a model, or chat with it."""
    options: dict[str, Any] = keywords(context) | {"on_text": None if as_json else _show}
    if prompt is not None:
        options["prompt"] = "".join(_stdin()).removesuffix("\n") if prompt == "-" else prompt
        _finish(quantkit.generate(**options), as_json)
        return
    if not chat:
        raise quantkit.QuantkitError("--no-chat continues a prompt; give one, or - for stdin")
    from quantkit.generation.chat import Chat

    del options["prompt"], options["chat"]
    of_the_model = "checkpoint", "system", "device", "dtype", "compute", "draft", "adapter"
    talk = Chat(*map(options.pop, of_the_model))
    for line in _typed() if sys.stdin.isatty() else _stdin():
        if line.strip():
            _finish(talk.say(line.strip(), **options), as_json)


def _stdin() -> Iterator[str]:
    try:
        for line in sys.stdin.buffer:
            yield line.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeError:
        raise quantkit.QuantkitError("stdin is not UTF-8 text; save it as UTF-8") from None


def _typed() -> Iterator[str]:
    print(
        "Type a message and Enter. Ctrl-D ends the chat.\n> ", end="", file=sys.stderr, flush=True
    )
    for line in _stdin():
        yield line
        print("> ", end="", file=sys.stderr, flush=True)
    print(file=sys.stderr)


def _show(text: str) -> None:
    """A model can be made to write anything: only line breaks and tabs may act on the terminal."""
    print(printable_lines(text), end="", flush=True)


def _finish(result: "quantkit.Generation", as_json: bool) -> None:
    print(json.dumps(asdict(result)) if as_json else "", flush=True)
    if not as_json:
        rate = f", {result.tokens_per_second:.1f} tokens/s" if result.tokens_per_second else ""
        summary = f"{len(result.token_ids)} tokens in {result.seconds:.2f} s{rate}"
        print(f"{summary}; stopped by {result.stopped_by}", file=sys.stderr)
