"""Choose how checkpoints are measured, from the kind of model that they are."""

from collections.abc import Sequence

import torch

from quantkit.checkpoint.files import as_path
from quantkit.checkpoint.manifest import is_packed
from quantkit.checkpoint.reader import Checkpoint
from quantkit.checkpoint.sources.source import plain_config
from quantkit.errors import QuantkitError
from quantkit.models.opening import SourceModel
from quantkit.models.skeleton import Skeleton
from quantkit.ops.linear import fp8
from quantkit.running.weights import Weights
from quantkit.verification.language import LanguageCheck
from quantkit.verification.options import Options
from quantkit.verification.outputs import OutputCheck

Scoring = LanguageCheck | OutputCheck
_PURPOSE = "measuring quality"


def prepare_scoring(
    checkpoints: Sequence[Checkpoint],
    source: SourceModel | None,
    options: Options,
    device: torch.device,
) -> Scoring:
    """`options.compute` applies to the first checkpoint."""
    given = options.inputs or options.text
    data, ours = as_path(given) if given else None, []
    for checkpoint in checkpoints:
        if (skeleton := Skeleton.of(plain_config(checkpoint.config()))) is None:
            raise QuantkitError(
                f"{_PURPOSE} needs a model class that transformers ships, and "
                f"{checkpoint.folder} names none; leave that option out"
            )
        ours.append(Weights.of_checkpoint(checkpoint, skeleton, device, _PURPOSE))
    original = Weights.of_source(source, device, _PURPOSE) if source else None
    packed = filter(is_packed, checkpoints[0].entries.values() if options.compute else ())
    in_fp8 = {entry.name for entry in packed if fp8.takes(entry.packing.scheme)}
    scoring: Scoring
    if ours[0].skeleton.is_causal and not options.inputs:
        scoring = LanguageCheck(ours, original, in_fp8, data, device)
    elif original:
        scoring = OutputCheck(ours, original, in_fp8, data, device)
    else:
        raise QuantkitError(
            f"{ours[0].skeleton.name} is no causal language model, so it has no perplexity; "
            "pass --against to compare its outputs with the original's"
        )
    if options.compute:
        scoring.notes.append(f"The inputs of {len(in_fp8)} weights were rounded to fp8.")
    return scoring
