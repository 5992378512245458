"""The README.md of a checkpoint: the source's own, and what was done to it."""

import json
import re
import shlex
from collections.abc import Iterator, Sequence

from quantkit.checkpoint.card import RESULTS, Card
from quantkit.checkpoint.files import CARD, DIFFUSERS_CLASS, Location, as_path
from quantkit.checkpoint.manifest import Entry
from quantkit.checkpoint.sources.source import Source
from quantkit.checkpoint.writer import describe
from quantkit.devices import dtype_name
from quantkit.display import printable
from quantkit.quantization.options import Options

_SECTION = """
# Quantized with quantkit

Most weights of this model are `{scheme}`, by the `{method}` method. This made them:

```sh
{command}
```

{loss}"""
_EXAMPLE = """With quantkit installed, this loads them:

```python
import quantkit

{call}({folder})  # this folder, or its Hugging Face id
```

"""


def model_card(source: Source, entries: Sequence[Entry], options: Options, loss: str = "") -> str:
    """Of the user's own names it holds only its folder's. `loss` tells what was measured."""
    card = Card.read(source.side_files.get(CARD))
    # The original's results do not hold for this model. A local folder's name is the user's own
    # affair, so its card keeps whatever it says of a base model.
    base = _hub_id(source)
    added = {"base_model": base, "base_model_relation": "quantized"} if base else {}
    words = ["quantkit", "quantize", base or "SOURCE", "OUTPUT", *flags(options, bool(source.repo))]
    loads = source.config.get("architectures") or DIFFUSERS_CLASS in source.config
    section = _SECTION.format(
        **describe(entries),
        command=printable(shlex.join(words)).replace("`", "\\x60"),
        loss=loss and f"{loss}\n\n",
    )
    section += loading_example(
        "model = quantkit.load" if loads else "weights = quantkit.load_weights", options.output
    )
    head = card.front_matter({RESULTS: None, **added})
    return head + section + (f"---\n\n{card.text}" if card.text.strip() else "")


def loading_example(call: str, output: Location) -> str:
    folder = printable(json.dumps(as_path(output).resolve().name, ensure_ascii=False)).replace(
        "`", "\\x60"
    )
    return _EXAMPLE.format(call=call, folder=folder)


def _hub_id(source: Source) -> str:
    """Also for a path into Hugging Face's cache."""
    cached = re.search(r"/models--([^/]+)/snapshots/", str(source.path.absolute()))
    return source.repo or (cached[1].replace("--", "/") if cached else "")


def flags(options: Options, is_public: bool) -> Iterator[str]:
    """Those that decide the output. Only a public source's subfolder is shown by its name."""
    scheme, tables = options.layer_scheme, options.table_scheme
    is_one_size = not tables or tables.group_size == scheme.group_size  # else each has its default
    valued = {
        "--scheme": options.scheme,
        "--bits": not options.scheme and not options.leaves_format_open and options.bits,
        "--group-size": not options.scheme and is_one_size and scheme.group_size,
        "--method": options.method,
        "--embeddings": options.embeddings,
        "--dtype": options.scale_dtype and dtype_name(options.scale_dtype),
        "--target-size": options.target_size,
        "--target-bits": options.target_bits,
        "--revision": options.revision,
        "--subfolder": options.subfolder and (options.subfolder if is_public else "SUBFOLDER"),
        "--calibration": options.calibration and "CALIBRATION",
        "--adapter": options.adapter and "ADAPTER",
        "--calibration-tokens": options.calibration_tokens,
    }
    yield from (word for flag, value in valued.items() if value for word in (flag, str(value)))
    yield from ["--zero-point"] * options.zero_point
    for pattern, chosen in options.override_schemes.items():
        yield from ("--set", f"{pattern}={chosen.name if chosen else 'dense'}")
