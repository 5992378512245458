"""Round each weight to the nearest level of its group: `rtn` and `absmax`."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from quantkit.errors import QuantkitError
from quantkit.scheme import Scheme

METHODS = ("rtn", "absmax")
CALIBRATED = "gptq"
_JUST_UNDER_HALF = 0.5 - 2.0**-25  # adding 0.5 itself would carry this very value up to 1


def check_method(method: str, scheme: Scheme) -> None:
    if method == CALIBRATED:
        raise QuantkitError(
            "gptq calibrates a whole checkpoint on text; call quantize_checkpoint, or use rtn"
        )
    if method not in METHODS:
        raise QuantkitError(f"the method must be rtn, absmax or gptq, not {method!r}")
    if method == "absmax" and scheme.zero_point:
        raise QuantkitError("absmax is symmetric and has no zero points; use the rtn method")


def round_to_codes(
    weight: Tensor, scheme: Scheme, method: str, scale_dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Floats [..., K] to uint8 codes [..., K], scales [..., G] and uint8 zero points or None."""
    check_method(method, scheme)
    groups = _split_groups(weight, scheme, copy=True)
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    scales = _choose_scales(low, high, scheme, method, scale_dtype)
    divisors = scales.to(torch.float32, copy=True)
    if not math.isfinite(divisors.abs().amax()):
        raise QuantkitError(_why_not_finite(weight, scale_dtype))
    # A zero scale means a group of zeros, or of values too small to tell from them.
    levels = groups.div_(divisors.masked_fill_(divisors == 0, torch.inf))
    middle, zeros = scheme.midpoint, None
    if method == "absmax":  # Paddle rounds ties away from zero, and leaves the lowest code unused
        levels.add_(levels.sign(), alpha=_JUST_UNDER_HALF).clamp_(1 - middle, middle - 1)
    elif scheme.zero_point:
        zeros = (-low / divisors).round_().clamp_(0, 2 * middle - 1)
        levels.round_().add_(zeros - middle).clamp_(-middle, middle - 1)
        zeros = zeros.squeeze(-1).to(torch.uint8)
    else:
        levels.round_().clamp_(-middle, middle - 1)
    # Truncates, as absmax needs. Through int8, as torch has no vector conversion to uint8.
    codes = levels.to(torch.int8).view(torch.uint8).add_(middle)
    codes = codes.flatten(-2)[..., : weight.shape[-1]]
    return codes, scales.squeeze(-1), zeros


def error_bound(
    weight: Tensor, scheme: Scheme, method: str, scale_dtype: torch.dtype, overwrite: bool = False
) -> Tensor:
    """The most that each float32 dequantized value may differ from `weight`, from the source alone.

    That is half a step, or the distance to the end of the code range for a value beyond it.
    With `overwrite`, the result may take the memory of `weight`.
    """
    groups = _split_groups(weight, scheme, copy=not overwrite)
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    scales = _choose_scales(low, high, scheme, method, scale_dtype).float()
    step = scales.abs().nan_to_num_(torch.nan, posinf=torch.nan)  # or any value would be in bound
    float32_rounding = torch.maximum(-low, high) * 2.0**-20
    half_step = step / 2 + float32_rounding
    if scheme.zero_point:  # the scale is rounded up, so no value is clipped by over half a step
        bound = groups.copy_(half_step)
    else:
        # Only absmax is ever clipped at the lowest code: rtn's scales are rounded up.
        reach = groups.abs_() if method == "absmax" else groups.mul_(scales.sign())
        bound = reach.sub_(step * (scheme.midpoint - 1) - float32_rounding).clamp_(min=half_step)
    return bound.flatten(-2)[..., : weight.shape[-1]]


def _split_groups(weight: Tensor, scheme: Scheme, copy: bool) -> Tensor:
    """Float32 [..., G, width]. Every range includes zero, so padding changes no scale."""
    k = weight.shape[-1]
    width = scheme.group_width(k)
    wide = weight.detach().to(torch.float32, memory_format=torch.contiguous_format, copy=copy)
    return torch.unflatten(F.pad(wide, (0, -k % width)) if k % width else wide, -1, (-1, width))


def _choose_scales(
    low: Tensor, high: Tensor, scheme: Scheme, method: str, dtype: torch.dtype
) -> Tensor:
    def over(value: Tensor, levels: int) -> Tensor:
        # CUDA would multiply by the reciprocal of a Python number, which rounds differently.
        return value / torch.full_like(value, levels)

    if method == "absmax":
        return over(torch.maximum(low.abs(), high.abs()), scheme.midpoint - 1).to(dtype)
    if scheme.zero_point:
        levels = 2 * scheme.midpoint - 1
        exact = over(high.clamp(min=0), levels) - over(low.clamp(max=0), levels)
    else:
        exact = torch.where(high > -low, high, low) / -scheme.midpoint
    # Round away from zero: a scale that fell short would clip the largest weight of its group.
    scales = exact.to(dtype)
    larger = scales.nextafter(torch.full_like(exact, torch.inf).copysign(exact).to(dtype))
    return torch.where(scales.float().abs() < exact.abs(), larger, scales)


def _why_not_finite(weight: Tensor, scale_dtype: torch.dtype) -> str:
    bad = weight[~weight.isfinite()]
    if len(bad):
        return f"it holds {'NaN' if bad[0].isnan() else 'Inf'}; repair it or keep it dense"
    return (
        f"its largest weight, {weight.abs().max().item():.3g}, needs a scale that does not fit "
        f"{str(scale_dtype).removeprefix('torch.')}; choose the dtype bfloat16 or float32"
    )
