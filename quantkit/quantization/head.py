"""Round a causal language model's head against its inputs, once its blocks are calibrated.

A few directions hold most of the last hidden states, so errors can be moved out of them. That
about halves the head's loss, and hardly adds to that of an embedding which is tied to it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from quantkit.calibration.driver import Calibrator
from quantkit.calibration.gradients import add_gram, mirrored
from quantkit.calibration.results import Results, to_stored
from quantkit.checkpoint.manifest import Entry, PackedEntry, is_packed
from quantkit.methods.gptq import INPUT_DAMPING, FactoredHessian, Rounded, round_calibrated
from quantkit.methods.rounding import CALIBRATED
from quantkit.quantization.options import TABLES, Recipe
from quantkit.running.causal import CausalRunner
from quantkit.running.patching import StopForward
from quantkit.running.weights import Weights
from quantkit.weight import rows_per_piece

_FILE = "head"


def head_names(weights: Weights) -> dict[str, str]:
    """The source's name for each key of the head's weight, which may be the embedding's too."""
    skeleton = weights.skeleton
    head = skeleton.model.get_output_embeddings() if skeleton.is_causal else None  # type: ignore[no-untyped-call]
    paths = (path for path, module in skeleton.model.named_modules() if module is head)
    ties = {skeleton.roles[f"{path}.weight"].tie for path in paths if isinstance(head, nn.Linear)}
    return {
        route.targets[0]: next(iter(route.sources))
        for route in skeleton.routes(weights.shapes)
        if route.converter is None and skeleton.roles[route.targets[0]].tie in ties
    }


def with_head(
    results: Results, calibrator: Calibrator, entries: Sequence[Entry], recipe: Recipe
) -> Results:
    """The results, and those of a head that is packed in a scheme that the recipe calibrates."""
    model, store = calibrator.data.model, calibrator.store
    tables = {
        entry.name: entry
        for entry in filter(is_packed, entries)
        if entry.role in TABLES and recipe.method_for("linear", entry.packing.scheme) == CALIBRATED
    }
    names = head_names(model.weights) if tables and isinstance(model, CausalRunner) else {}
    if not (heads := {key: tables[name] for key, name in names.items() if name in tables}):
        return results
    if not store.has(_FILE):
        hessian = _hessian(calibrator, next(iter(heads.values())).shape[1])
        if store.is_mine:
            store.save(_FILE, {key: _round(e, hessian, calibrator) for key, e in heads.items()})
    files = {**results.files, **dict.fromkeys(heads, store.path(_FILE))}
    return Results(model, {**results.entries, **tables}, files)


@torch.no_grad()
def _hessian(calibrator: Calibrator, width: int) -> FactoredHessian:
    data, ranks = calibrator.data, calibrator.options.ranks
    total = torch.zeros(width, width, dtype=torch.float32, device=data.model.device)

    def add(_: nn.Module, args: Any) -> None:
        add_gram(total, args[0].flatten(0, -2))
        raise StopForward(args[0])  # the logits would take long, and are not needed

    with data.model.model.get_output_embeddings().register_forward_pre_hook(add):
        for _ in data.model.outputs(ranks.mine(data.batches)):
            pass
    tokens = sum(batch["input_ids"].numel() for batch in data.batches)
    return FactoredHessian(ranks.add_up(mirrored(total))[None], [tokens], INPUT_DAMPING)


def _round(entry: PackedEntry, hessian: FactoredHessian, calibrator: Calibrator) -> list[Any]:
    model, search = calibrator.data.model, calibrator.options.effort.search
    weight = model.weights.read(entry.name)
    pieces = torch.split(weight, rows_per_piece(entry.shape[1], model.device))
    scheme, dtype = entry.packing.scheme.for_tensor(pieces), entry.packing.scale_dtype
    each = (piece.to(model.device, torch.float32)[None] for piece in pieces)
    parts = [round_calibrated(w, w, hessian, [], scheme, dtype, search).joined() for w in each]
    return to_stored(Rounded.cat(parts), scheme)
