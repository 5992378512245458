"""The README.md of a checkpoint: the source's own, and what was done to it."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence

from huggingface_hub import ModelCard

from quantkit.checkpoint.manifest import Entry
from quantkit.checkpoint.sources.source import Source
from quantkit.checkpoint.writer import describe
from quantkit.devices import dtype_name
from quantkit.errors import warn
from quantkit.pipeline.plan import Recipe

CARD = "README.md"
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
    original = source.side_files.get(CARD)
    text = original.read_text(encoding="utf-8-sig", errors="replace") if original else ""
    has_metadata = text.lstrip().startswith("---")
    try:
        card = ModelCard(
            text if has_metadata else f"---\n{{}}\n---\n{text}", ignore_metadata_errors=True
        )
    except Exception as error:  # YAML's own errors come through
        warn(f"the metadata of {original} does not parse, and was kept as text ({error})")
        card = ModelCard(f"---\n{{}}\n---\n{text}")
    base = _hub_id(source) or (source.path.resolve().name if original else None)
    card.data["base_model"], card.data["base_model_relation"] = base, "quantized"
    card.data["eval_results"] = None  # they are the original's
    words = ["quantkit", "quantize", base or "SOURCE", "OUTPUT", *_flags(recipe, options)]
    loads = bool(source.config.get("architectures"))
    section = _SECTION.format(
        **describe(entries),
        command=shlex.join(words),
        call="model = quantkit.load" if loads else "weights = quantkit.load_weights",
    )
    card.text = section + (f"---\n\n{card.text}" if card.text.strip() else "")
    return str(card)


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
