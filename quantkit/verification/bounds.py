"""How far each method may move a weight, from the source and docs/commands.md alone.

Nothing here comes from `methods/`, or a fault in a scale rule would excuse itself.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from quantkit.checkpoint.manifest import Packing
from quantkit.verification.layout import NL4_LEVELS

_GPTQ_DRIFT = 0.75  # of a channel's norm
_NEIGHBOURS_PEAK = 64  # gptq rounds the layers that share an input on one tensor scale
_FLOAT32_ROUNDING = 2.0**-20  # of a group's largest value


def element_bound(weight: Tensor, packing: Packing, tensor_peak: float) -> Tensor:
    """The most that rounding may move each of some [N, K] float32 weights. It overwrites them.

    `tensor_peak` is the largest size in their whole tensor, for a format with a tensor scale.
    """
    k, scheme = weight.shape[1], packing.scheme
    width = scheme.group_size if scheme.group_size > 0 else k
    groups = (F.pad(weight, (0, -k % width)) if k % width else weight).view(len(weight), -1, width)
    below, above = -groups.amin(-1, True).clamp(max=0), groups.amax(-1, True).clamp(min=0)
    peak = torch.maximum(below, above)
    match scheme.format:
        case "mxfp4":  # the peak is from 3.5 to under 7 scales
            power = (peak.double() / 3.5).frexp().exponent.sub_(1).clamp_(min=-126)
            bound = _e2m1_bound(groups, torch.where(peak > 0, power.float().exp2(), 0))
        case "nvfp4":  # a scale rounds by a sixteenth, or by 2^-18 of the tensor's peak
            least = max(tensor_peak * 2.0**-18, 2.0**-125)
            bound = _e2m1_bound(groups, torch.maximum(peak * (17 / 96), peak / 6 + least))
        case "nl4":
            bound = _nl4_bound(groups, below, above, torch.finfo(packing.scale_dtype))
        case _:
            bound = _integer_bound(groups, below, above, packing)
    return bound.flatten(1)[:, :k]


def _e2m1_bound(groups: Tensor, scale: Tensor) -> Tensor:
    """A fifth of the weight, but at least a quarter of its scale and at most the scale."""
    return groups.abs_().div_(5).clamp_(scale / 4, scale).mul_(1 + 4 * _FLOAT32_ROUNDING)


def _nl4_bound(groups: Tensor, below: Tensor, above: Tensor, limits: torch.finfo) -> Tensor:
    """Half the gap between the levels around a weight, or the distance to the last level."""
    step = torch.maximum(below, above) / 127
    step.masked_fill_(step > limits.max, torch.nan)
    unit = step * (limits.eps + _FLOAT32_ROUNDING) + limits.tiny * limits.eps
    levels = groups.new_tensor(NL4_LEVELS)
    reach = groups.mul_(torch.where(above > below, -1.0, 1.0))  # the peak takes the lowest level
    gaps = levels.diff()[torch.bucketize(reach / step, levels[1:-1])]
    # A stored scale is up to one unit larger than `step`, which moves each level that many times.
    return torch.maximum(gaps * (step / 2), reach - 113 * step).add_(127 * unit)


def _integer_bound(groups: Tensor, below: Tensor, above: Tensor, packing: Packing) -> Tensor:
    """Half a step, or the distance to the last code."""
    scheme, limits = packing.scheme, torch.finfo(packing.scale_dtype)
    peak, half_range = torch.maximum(below, above), 2 ** (scheme.bits - 1)
    if scheme.zero_point:
        step = below / (2 * half_range - 1) + above / (2 * half_range - 1)
    else:
        step = peak / (half_range - (packing.method == "absmax"))
    step.masked_fill_(step > limits.max, torch.nan)  # or any value would be within bounds
    # A stored scale is at most one unit in its last place from `step`.
    unit, rounding = step * limits.eps + limits.tiny * limits.eps, peak * _FLOAT32_ROUNDING
    half_step = (step + unit) / 2 + rounding
    if scheme.zero_point:
        return groups.copy_(half_step)
    if packing.method == "absmax":
        reach, step = groups.abs_(), step - unit / 2
    else:  # the peak takes the lowest code, so only the other side can run out of codes
        reach = groups.mul_(torch.where(above > below, -1.0, 1.0))
    return reach.sub_(step * (half_range - 1) - rounding).clamp_(min=half_step)


def channel_bound(weight: Tensor, packing: Packing, tensor_peak: float) -> Tensor:
    """For gptq, which moves single weights further on purpose: the most for each error's norm."""
    rounding = element_bound(weight.clone(), packing, _NEIGHBOURS_PEAK * tensor_peak)
    rounding = torch.minimum(rounding, weight.abs())
    return torch.maximum(_GPTQ_DRIFT * weight.norm(dim=1), rounding.norm(dim=1)) * 1.0001
