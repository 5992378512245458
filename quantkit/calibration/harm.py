"""Predict the KL that plain rounding of each tensor would add, from one backward pass."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from quantkit.calibration import gradients
from quantkit.calibration.data import Data
from quantkit.calibration.options import Calibration
from quantkit.checkpoint.manifest import Packing
from quantkit.methods.gptq import round_plainly

_SAMPLED_WEIGHTS = {"cpu": 1 << 16, "cuda": 1 << 20}  # of each tensor
_FEWEST_ROWS, _RUN = 64, 32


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
            totals = harm.setdefault(names[key], [0.0] * len(packings[names[key]]))
            found = _harm(weight.flatten(0, -2), cost.flatten(0, -2), packings[names[key]])
            totals[:] = map(sum, zip(totals, found, strict=True))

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


def _harm(weight: Tensor, fisher: Tensor, packings: Sequence[Packing]) -> list[float]:
    """Rounding every row in every scheme would take longer than the backward pass.

    So rows are sampled in proportion to what they are likely to lose.
    """
    k = weight.shape[1]
    likely = (fisher.sum(1).double() * weight.abs().amax(1).double().square()).cpu()
    if not (total := float(likely.sum())):
        return [0.0] * len(packings)
    count = max(_SAMPLED_WEIGHTS[weight.device.type] // k, _FEWEST_ROWS)
    marks = (torch.arange(count, dtype=torch.float64) + 0.5) * (total / count)
    rows, draws = torch.unique(torch.searchsorted(likely.cumsum(0), marks), return_counts=True)
    stands_for = (draws * (total / count) / likely[rows]).to(fisher)
    weight, cost = weight[rows], fisher[rows] * stands_for[:, None]
    # Which weights of a group happen to lie near a level says little, as calibration moves them.
    runs = F.pad(cost, (0, -k % _RUN)).view(len(rows), -1, _RUN).sum(-1)
    cost = runs / (k - torch.arange(0, k, _RUN, device=runs.device)).clamp(max=_RUN)
    cost = cost.repeat_interleave(_RUN, 1)[:, :k]
    each = (round_plainly(weight, p.scheme, p.scale_dtype).values(p.scheme) for p in packings)
    sums = [values.sub_(weight).square_().mul_(cost).sum() / 2 for values in each]
    return list(torch.stack(sums).tolist())
