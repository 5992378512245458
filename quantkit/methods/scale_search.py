"""Choose each group's scale for the inputs that matter, rather than for its largest weight."""

from collections.abc import Sequence

import torch
from torch import Tensor

from quantkit.methods.rounding import round_to_codes
from quantkit.schemes import Scheme
from quantkit.weight import rows_per_piece


def search_scales(
    weight: Tensor, importance: Tensor, factors: Sequence[float], scheme: Scheme, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """[B, N, G] scales and zeros, for [B, N, K] weights whose squared errors cost `importance`.

    Both are floats. Each scale is one that the format can store, near one of `factors` times rtn's.
    A symmetric zero is the midpoint.
    """
    cost = scheme.split_groups(importance / importance.amax(-1, True))[:, None]
    pieces = torch.split(weight, rows_per_piece(4 * importance.numel(), weight.device), 1)
    scales, zeros = zip(*(_search(p, cost, factors, scheme, dtype) for p in pieces), strict=True)
    return torch.cat(scales, 1), torch.cat(zeros, 1)


def reciprocal(scales: Tensor) -> Tensor:
    """Zero for a scale that is zero, or too small to invert."""
    return scales.reciprocal().nan_to_num_(posinf=0, neginf=0)


def _search(
    weight: Tensor, cost: Tensor, factors: Sequence[float], scheme: Scheme, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    _, widest, points = round_to_codes(weight, scheme, "rtn", dtype)
    widest = widest.float()
    zeros = torch.full_like(widest, scheme.midpoint) if points is None else points.float()
    groups, heights = scheme.split_groups(weight), -scheme.lowest_level(zeros)[..., None]
    scales = scheme.nearest_scales(torch.stack([widest * f for f in factors]), dtype).float()
    losses, (above_lowest, misses) = torch.empty_like(scales), groups.new_empty(2, *groups.shape)
    for per_step, loss in zip(reciprocal(scales)[..., None], losses, strict=True):
        torch.mul(groups, per_step, out=above_lowest).add_(heights)
        scheme.nearest(above_lowest, 0, scheme.span, out=misses).sub_(above_lowest)
        torch.sum(misses.square_().mul_(cost), -1, out=loss)
    losses *= (scales / widest).square()
    is_usable = losses.isfinite() & (scales != 0)  # a scale may overflow or underflow
    best = losses.masked_fill_(~is_usable, torch.inf).min(0, keepdim=True).indices
    return torch.where(is_usable.any(0), scales.gather(0, best)[0], widest), zeros
