"""Lower the loss of rounded channels further, by refitting their scales and then their codes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from quantkit.methods.in_order import take_rows
from quantkit.methods.scale_search import reciprocal
from quantkit.schemes import Scheme
from quantkit.weight import rows_per_piece

_INPUTS_PER_MOVE = 96  # about one code in this many gains by moving
_MOVES = 8, 48  # the fewest and the most


def polish(
    target: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor, hessian: Tensor, scheme: Scheme
) -> tuple[Tensor, Tensor]:
    """New codes and scales for [B, N, K] weights. No channel's error e gets a larger e H e'."""
    k = target.shape[-1]
    groups = torch.arange(k, device=target.device) // scheme.group_width(k)
    offsets = zeros.float()[..., groups]
    levels, lowest = scheme.levels(codes, offsets), scheme.lowest_level(offsets)
    error = target - levels * scales.float()[..., groups]
    slope = error @ hessian
    if not scheme.scale_fields:  # a byte is too coarse to gain by a refit
        change = _scale_change(levels, slope, hessian, scheme)
        refitted = scheme.nearest_scales(scales + change, scales.dtype)
        new_error = target - levels * refitted.float()[..., groups]
        new_slope = new_error @ hessian
        # The scales' dtype may round the gain away.
        gains = (new_error * new_slope).sum(-1, True) < (error * slope).sum(-1, True)
        gains &= (refitted.sign() == scales.sign()).all(-1, True)
        scales, slope = torch.where(gains, refitted, scales), torch.where(gains, new_slope, slope)
    _descend(levels, scales.float()[..., groups], slope, hessian, lowest, scheme)
    return scheme.codes(levels, offsets), scales


def _scale_change(levels: Tensor, slope: Tensor, hessian: Tensor, scheme: Scheme) -> Tensor:
    """Least squares for all of a channel's scales together, with its codes fixed."""
    k = levels.shape[-1]
    width, count = scheme.group_width(k), scheme.groups(k)
    padded = F.pad(hessian, (0, -k % width) * 2) if k % width else hessian
    grouped = scheme.split_groups(levels)
    by_group, curvatures = padded.view(len(hessian), count, width, -1), []
    for piece in torch.split(
        grouped, rows_per_piece(len(levels) * count * k // 4, levels.device), 1
    ):
        through = torch.unflatten(piece.transpose(1, 2) @ by_group, -1, (count, width))
        curvatures.append(through.mul_(piece[:, None]).sum(-1).transpose(1, 2))
    curvature = torch.cat(curvatures, 1)
    curvature.diagonal(0, -2, -1).add_(1e-3)  # for a group whose levels are all zero
    pull = (scheme.split_groups(slope) * grouped).sum(-1)
    change: Tensor = torch.linalg.solve_ex(curvature, pull).result
    return change


def _descend(
    levels: Tensor, steps: Tensor, slope: Tensor, hessian: Tensor, lowest: Tensor, scheme: Scheme
) -> None:
    """Greedy coordinate descent, in place: each channel moves the one code that gains most."""
    stiffness = hessian.diagonal(0, 1, 2)[:, None] * steps
    per_slope, price = reciprocal(stiffness), stiffness * steps
    down, up = lowest - levels, lowest + scheme.span - levels
    for _ in range(min(max(levels.shape[-1] // _INPUTS_PER_MOVE, _MOVES[0]), _MOVES[1])):
        ideal = slope * per_slope
        moves = scheme.nearest(ideal, down, up)
        best = ideal.sub_(moves, alpha=0.5).mul_(moves).mul_(price).max(-1, True).indices
        move = moves.gather(-1, best)
        levels.scatter_add_(-1, best, move)
        down.scatter_add_(-1, best, -move)
        up.scatter_add_(-1, best, -move)
        slope.addcmul_(take_rows(hessian, best[..., 0]), move * steps.gather(-1, best), value=-1)
