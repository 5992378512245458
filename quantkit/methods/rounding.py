"""Round each weight to the nearest level of its group: `rtn` and `absmax`."""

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
    groups = _split_groups(weight, scheme)
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    scales = _choose_scales(low, high, scheme, method, scale_dtype)
    if not scales.isfinite().all():
        raise QuantkitError(_why_not_finite(weight, scale_dtype))
    # A zero scale means a group of zeros, or of values too small to tell from them.
    divisors = scales.float().masked_fill(scales == 0, torch.inf)
    levels = groups.div_(divisors)
    middle, top = scheme.midpoint, 2 * scheme.midpoint - 1
    zeros = None
    if method == "absmax":  # Paddle rounds ties away from zero, and leaves the lowest code unused
        levels.add_(levels.sign(), alpha=_JUST_UNDER_HALF).clamp_(1 - middle, middle - 1)
        levels = levels.to(torch.int16).add_(middle)  # truncates, many times faster than trunc_
    elif scheme.zero_point:
        zeros = (-low / divisors).round_().clamp_(0, top)
        levels.round_().add_(zeros).clamp_(0, top)
        zeros = zeros.squeeze(-1).to(torch.uint8)
    else:
        levels.round_().add_(middle).clamp_(0, top)
    # Through int16, because torch has no vector conversion from float to uint8.
    codes = levels.to(torch.int16).to(torch.uint8).flatten(-2)[..., : weight.shape[-1]]
    return codes, scales.squeeze(-1), zeros


def error_bound(weight: Tensor, scheme: Scheme, method: str, scale_dtype: torch.dtype) -> Tensor:
    """The most that each float32 dequantized value may differ from `weight`, from the source alone.

    That is half a step, or the distance to the end of the code range for a value beyond it.
    """
    groups = _split_groups(weight, scheme)
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    scales = _choose_scales(low, high, scheme, method, scale_dtype).float()
    step = scales.abs()
    float32_rounding = torch.maximum(-low, high) * 2.0**-20
    if scheme.zero_point:  # the scale is rounded up, so no value is clipped by over half a step
        beyond = groups.zero_()
    else:
        # Only absmax is ever clipped at the lowest code: rtn's scales are rounded up.
        reach = groups.abs_() if method == "absmax" else groups.mul_(scales.sign())
        beyond = reach.sub_(step * (scheme.midpoint - 0.5)).clamp_(min=0)
    return beyond.add_(step / 2 + float32_rounding).flatten(-2)[..., : weight.shape[-1]]


def _split_groups(weight: Tensor, scheme: Scheme) -> Tensor:
    """A float32 copy [..., G, width]. Every range includes zero, so padding changes no scale."""
    k = weight.shape[-1]
    width = scheme.group_width(k)
    copy = weight.detach().to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    return torch.unflatten(F.pad(copy, (0, -k % width)) if k % width else copy, -1, (-1, width))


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
