"""Choose each group's scale for the inputs that matter, rather than for its largest weight."""

import torch
from torch import Tensor

from quantkit.methods.rounding import round_to_codes
from quantkit.schemes import Scheme
from quantkit.weight import rows_per_piece


def search_scales(
    weight: Tensor, importance: Tensor, scheme: Scheme, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """For [N, K] weights and [C, K] weightings of the squared error: [C, N, G] scales and zeros.

    Both are floats. Each scale is a value of `dtype`, and a symmetric zero is the midpoint.
    """
    pieces = torch.split(weight, rows_per_piece(4 * weight.shape[1], weight.device))
    scales, zeros = zip(*(_search(p, importance, scheme, dtype) for p in pieces), strict=True)
    return torch.cat(scales, 1), torch.cat(zeros, 1)


def reciprocal(scales: Tensor) -> Tensor:
    """Zero for a scale that is zero, or too small to invert."""
    return scales.reciprocal().nan_to_num_(posinf=0, neginf=0)


def _search(
    weight: Tensor, importance: Tensor, scheme: Scheme, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    _, widest, points = round_to_codes(weight, scheme, "rtn", dtype)
    widest = widest.float()
    zeros = torch.full_like(widest, scheme.midpoint) if points is None else points.float()
    groups, heights = scheme.split_groups(weight), -scheme.lowest_level(zeros)[..., None]
    cost = scheme.split_groups(importance / importance.amax(1, True))
    best = widest.expand(len(importance), -1, -1)
    least = torch.full_like(best, torch.inf)
    for factor in scheme.scale_factors:
        scales = scheme.nearest_scales(widest * factor, dtype).float()
        above_lowest = torch.addcmul(heights, groups, reciprocal(scales)[..., None])
        misses = scheme.nearest(above_lowest, 0, scheme.span).sub_(above_lowest)
        loss = torch.einsum("ngw,cgw->cng", misses.square_(), cost) * (scales / widest).square()
        better = (loss < least) & (scales != 0)  # never true of a scale that overflowed
        best, least = torch.where(better, scales, best), torch.where(better, loss, least)
    return best, zeros.expand_as(best)
