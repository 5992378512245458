"""The README.md of a checkpoint: the source's own, and what was done to it."""

import io
import json
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import yaml

from quantkit.checkpoint.files import CARD
from quantkit.checkpoint.manifest import Entry
from quantkit.checkpoint.sources.source import Source
from quantkit.checkpoint.writer import describe
from quantkit.devices import dtype_name
from quantkit.display import printable
from quantkit.errors import warn
from quantkit.quantization.plan import Recipe

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?\n)??---[ \t]*(\n|$)", re.DOTALL)
_SECTION = """
# Quantized with quantkit

Most weights of this model are `{scheme}`, by the `{method}` method. This made them:

```sh
{command}
```

With quantkit installed, this loads them:

```python
import quantkit

{call}("OUTPUT")  # this folder, or its Hugging Face id
```

"""


def model_card(
    source: Source, entries: Sequence[Entry], recipe: Recipe, options: Mapping[str, object]
) -> str:
    """`options` are the command's other flags. The card holds no path of this machine."""
    metadata, text = _read_card(source.side_files.get(CARD))
    # The original's results do not hold for this model. A local folder's name is the user's own
    # affair, so its card keeps whatever it says of a base model.
    base = _hub_id(source)
    added = {"base_model": base, "base_model_relation": "quantized"} if base else {}
    kept = [pair for pair in metadata if pair[0].value not in ("model-index", *added)]
    fields = yaml.SafeDumper(io.StringIO()).represent_data(added)
    fields.value[:0] = kept
    words = ["quantkit", "quantize", base or "SOURCE", "OUTPUT", *_flags(recipe, options)]
    loads = bool(source.config.get("architectures"))
    section = _SECTION.format(
        **describe(entries),
        command=printable(shlex.join(words)).replace("`", "\\x60"),
        call="model = quantkit.load" if loads else "weights = quantkit.load_weights",
    )
    head = f"---\n{yaml.serialize(fields, allow_unicode=True)}---\n"
    return head + section + (f"---\n\n{text}" if text.strip() else "")


def _read_card(path: Path | None) -> tuple[list[tuple[yaml.Node, yaml.Node]], str]:
    """Its metadata and its text. YAML's nodes keep each value as it was spelled, such as `no`."""
    data = path.read_bytes() if path else b""
    text = data.decode(json.detect_encoding(data), "replace").replace("\r\n", "\n")
    if "\ufffd" in text:
        warn(f"{path} is not UTF-8, so the new card lacks some of its letters; save it as UTF-8")
    if not (front := _FRONT_MATTER.match(text)):
        return [], text
    try:
        node = yaml.compose(front[1] or "{}")
    except yaml.YAMLError as error:
        warn(f"the metadata of {path} does not parse, and was kept as text ({error})")
        return [], text
    return (node.value, text[front.end() :]) if isinstance(node, yaml.MappingNode) else ([], text)


def _hub_id(source: Source) -> str:
    """Also for a path into Hugging Face's cache."""
    cached = re.search(r"/models--([^/]+)/snapshots/", str(source.path.absolute()))
    return source.repo or (cached[1].replace("--", "/") if cached else "")


def _flags(recipe: Recipe, options: Mapping[str, object]) -> Iterator[str]:
    valued = {
        "--bits": recipe.scheme.bits,
        "--group-size": recipe.scheme.group_size,
        "--method": recipe.method,
        "--embeddings": recipe.embeddings and recipe.embeddings.bits,
        "--dtype": recipe.scale_dtype and dtype_name(recipe.scale_dtype),
        **options,
    }
    if recipe.embeddings and recipe.embeddings.group_size != recipe.scheme.group_size:
        del valued["--group-size"]  # each has the default of its bits
    yield from (word for flag, value in valued.items() if value for word in (flag, str(value)))
    yield from ["--zero-point"] * recipe.scheme.zero_point
    for pattern, scheme in recipe.overrides.items():
        yield from ("--set", f"{pattern}={scheme.name if scheme else 'dense'}")
