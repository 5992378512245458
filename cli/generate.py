"""The `generate` command, whose result streams instead of arriving as a table."""

import json
import sys
from dataclasses import asdict
from typing import Annotated

from typer import Argument, Context, Option

import quantkit
from quantkit.display import printable

from .arguments import Device, keywords


def generate(
    context: Context,
    checkpoint: Annotated[str, Argument(help="A folder that `quantize` wrote.")],
    prompt: Annotated[str, Argument(help="It goes through the chat template, if there is one.")],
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
    as_json: Annotated[bool, Option("--json", help="Print one JSON object at the end.")] = False,
) -> None:
    """Write text with a quantized model."""
    result = quantkit.generate(**keywords(context), on_text=None if as_json else _show)
    if as_json:
        print(json.dumps(asdict(result)))
        return
    print(flush=True)
    rate = f", {result.tokens_per_second:.1f} tokens/s" if result.tokens_per_second else ""
    summary = f"{len(result.token_ids)} tokens in {result.seconds:.2f} s{rate}"
    print(f"{summary}; stopped by {result.stopped_by}", file=sys.stderr)


def _show(text: str) -> None:
    """A model can be made to write anything: only line breaks and tabs may act on the terminal."""
    print("".join(c if c in "\n\t" else printable(c) for c in text), end="", flush=True)
