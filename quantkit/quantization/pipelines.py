"""Quantize the large components of a diffusers pipeline, and copy the rest."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from quantkit.checkpoint.card import RESULTS, Card
from quantkit.checkpoint.files import CARD
from quantkit.checkpoint.pipeline import Pipeline
from quantkit.checkpoint.staging import staged
from quantkit.checkpoint.summary import Summary, joined
from quantkit.errors import QuantkitError
from quantkit.quantization.model_card import loading_example
from quantkit.quantization.options import Options
from quantkit.running.ranks import RANKS

# An autoencoder is small, mostly convolutions, and its errors go straight into the picture.
_LARGE = re.compile(r"transformer|unet|text_encoder|^prior$")


def quantize_pipeline(
    pipeline: Pipeline, options: Options, quantize: Callable[[Options], Summary]
) -> Summary:
    large, output = list(filter(_LARGE.search, pipeline.components)), Path(options.output)
    of_one_model = options.has_budget, options.adapter, options.calibration, options.overrides
    if any(of_one_model) or not large or len(RANKS.get().gather(None)) > 1:
        raise QuantkitError(
            f"{options.source} is a pipeline. A target size, --adapter, --calibration, --set and "
            "several ranks are for one of its models, and only a transformer, unet or text encoder "
            f"is taken unasked; pass --subfolder with one of {', '.join(pipeline.components)}"
        )

    def each(folder: Path) -> dict[str, Summary]:
        shared = replace(options, include=None, overwrite=True)
        return {n: quantize(replace(shared, subfolder=n, output=folder / n)) for n in large}

    if options.dry_run:
        return joined(output, each(output))
    others = pipeline.files_but(large, options.include or ())
    room = sum(path.stat().st_size for path in others.values())
    with staged(output, [pipeline.folder], options.overwrite, room) as folder:
        summary = joined(output, each(folder))
        card = Card.read(others.get(CARD))
        section = f"\n# Quantized with quantkit\n\nThese are packed: {', '.join(large)}. "
        section += loading_example("pipeline = quantkit.load", output)
        pipeline.write(
            folder, others | {CARD: card.front_matter({RESULTS: None}) + section + card.text}
        )
    kept = ", ".join(name for name in pipeline.components if name not in large)
    notes = [f"These were copied as they are: {kept}.", *pipeline.left_behind(others)]
    return replace(summary, notes=summary.notes + notes)
