"""Predict the KL that plain rounding of each tensor would add, from one backward pass."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from quantkit.calibration import gradients
from quantkit.calibration.data import Data
from quantkit.calibration.options import Calibration
from quantkit.checkpoint.manifest import Packing
from quantkit.methods.gptq import round_plainly
from quantkit.weight import rows_per_piece


def measure_harm(
    data: Data, packings: Mapping[str, Sequence[Packing]], options: Calibration, folder: Path
) -> dict[str, list[float]]:
    """For each packing of each tensor, the KL in nats for one whole pass over `data.measured`.

    To second order that is half of each squared error times its weight's Fisher information.
    Tensors that fill one parameter together have it under the first of their names.
    """
    model, ranks = data.model, options.ranks
    by_tie = {model.roles[key].tie: next(iter(r.sources)) for key, r in model.routes.items()}
    harm: dict[str, list[float]] = {}

    @contextmanager
    def watch(held: Sequence[str]) -> Iterator[None]:
        names = {key: by_tie.get(model.roles[key].tie, "") for key in held}
        keys = [key for key, name in names.items() if name in packings]
        with gradients.squared_gradients(model, keys) as fisher:
            yield
        model.check_finite(keys, *map(ranks.add_up, fisher.values()))
        for key in ranks.mine(keys):
            pair = model.model.get_parameter(key).detach(), fisher.pop(key)
            weight, cost = ((t.mT if model.roles[key].transposed else t) for t in pair)
            weight, cost = weight.flatten(0, -2), cost.flatten(0, -2)
            totals = harm.setdefault(names[key], [0.0] * len(packings[names[key]]))
            used = cost.amax(1).nonzero()[:, 0]  # few rows of an embedding are ever looked up
            for rows in torch.split(used, rows_per_piece(weight.shape[1], model.device)):
                piece, costs = weight[rows], cost[rows]
                for place, packing in enumerate(packings[names[key]] if len(rows) else ()):
                    rounded = round_plainly(piece, packing.scheme, packing.scale_dtype)
                    error = rounded.values(packing.scheme).sub_(piece)
                    totals[place] += error.square_().mul_(costs).sum().item() / 2

    inner = model.prefixes
    tables = [key for key in model.outer_keys if not key.startswith(tuple(inner))]
    gradients.backpropagate(
        model, data.measured, lambda n: watch(model.keys(n)), folder, options, lambda: watch(tables)
    )
    found: dict[str, list[float]] = {}
    for name, totals in (item for share in ranks.gather(harm) for item in share.items()):
        found[name] = [
            a + b for a, b in zip(totals, found.get(name, [0] * len(totals)), strict=True)
        ]
    return found
