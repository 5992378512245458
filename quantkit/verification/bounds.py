"""How far each method may move a weight, from the source and docs/commands.md alone.

Nothing here comes from `methods/`, or a fault in a scale rule would excuse itself.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from quantkit.checkpoint.manifest import Packing

_GPTQ_DRIFT = 0.75  # of a channel's norm
_FLOAT32_ROUNDING = 2.0**-20  # of a group's largest value


def element_bound(weight: Tensor, packing: Packing) -> Tensor:
    """Half a step, or the distance to the last code. It overwrites the float32 [N, K] `weight`."""
    k, scheme, limits = weight.shape[1], packing.scheme, torch.finfo(packing.scale_dtype)
    width, half_range = scheme.group_size if scheme.group_size > 0 else k, 2 ** (scheme.bits - 1)
    groups = (F.pad(weight, (0, -k % width)) if k % width else weight).view(len(weight), -1, width)
    below, above = -groups.amin(-1, True).clamp(max=0), groups.amax(-1, True).clamp(min=0)
    peak = torch.maximum(below, above)
    if scheme.zero_point:
        step = below / (2 * half_range - 1) + above / (2 * half_range - 1)
    else:
        step = peak / (half_range - (packing.method == "absmax"))
    step.masked_fill_(step > limits.max, torch.nan)  # or any value would be within bounds
    # A stored scale is at most one unit in its last place from `step`.
    unit, rounding = step * limits.eps + limits.tiny * limits.eps, peak * _FLOAT32_ROUNDING
    half_step = (step + unit) / 2 + rounding
    if scheme.zero_point:
        return groups.copy_(half_step).flatten(1)[:, :k]
    if packing.method == "absmax":
        reach, step = groups.abs_(), step - unit / 2
    else:  # the peak takes the lowest code, so only the other side can run out of codes
        reach = groups.mul_(torch.where(above > below, -1.0, 1.0))
    return reach.sub_(step * (half_range - 1) - rounding).clamp_(min=half_step).flatten(1)[:, :k]


def channel_bound(weight: Tensor, packing: Packing) -> Tensor:
    """For gptq, which moves single weights further on purpose: the most for each error's norm."""
    rounding = torch.minimum(element_bound(weight.clone(), packing), weight.abs())
    return torch.maximum(_GPTQ_DRIFT * weight.norm(dim=1), rounding.norm(dim=1)) * 1.0001
