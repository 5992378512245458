"""Round each weight to the nearest level of its group: `rtn` and `absmax`."""

import math
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from quantkit.devices import dtype_name
from quantkit.errors import QuantkitError
from quantkit.scheme import Scheme

METHODS = ("rtn", "absmax")
CALIBRATED = "gptq"
_JUST_UNDER_HALF = 0.5 - 2.0**-25  # adding 0.5 itself would carry this very value up to 1
_SMALLEST_FLOAT16_SCALE = 2.0**-22  # float16 steps by 2^-24 there, so rounding adds up to a quarter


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
    divisors = scales.to(torch.float32, copy=True)
    if not math.isfinite(largest := float(divisors.abs().amax())):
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
    narrow = min(weight.dtype, scale_dtype, key=lambda dtype: torch.finfo(dtype).max)
    if 2 * middle * largest > torch.finfo(narrow).max:
        offsets = middle if zeros is None else zeros[..., None].float()
        if not ((codes.float() - offsets) * scales.float()).to(narrow).isfinite().all():
            raise QuantkitError(
                f"its largest weight, {weight.abs().max().item():.5g}, would dequantize to "
                f"infinity in {dtype_name(narrow)}; keep it dense, or choose a wider dtype"
            )
    codes = codes.flatten(-2)[..., : weight.shape[-1]]
    return codes, scales.squeeze(-1), zeros


def check_underflow(pieces: Iterable[Tensor], scheme: Scheme, scale_dtype: torch.dtype) -> None:
    """Refuse a weight whose every scale is too small for float16. A few such groups do no harm.

    The other dtypes reach as far down as any weight does. Reading ends at the first sound piece.
    """
    if scale_dtype != torch.float16:
        return
    largest = 0.0
    for piece in pieces:
        largest = max(float(piece.detach().abs().amax()), largest)
        if not largest < scheme.midpoint * _SMALLEST_FLOAT16_SCALE:
            return
    if largest:
        raise QuantkitError(
            f"its largest weight, {largest:.3g}, needs a scale too small for float16; "
            "choose the dtype bfloat16 or float32"
        )


def _split_groups(weight: Tensor, scheme: Scheme) -> Tensor:
    """Float32 [..., G, width]. Every range includes zero, so padding changes no scale."""
    k = weight.shape[-1]
    width = scheme.group_width(k)
    wide = weight.detach().to(torch.float32, memory_format=torch.contiguous_format, copy=True)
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
        f"{dtype_name(scale_dtype)}; choose the dtype bfloat16 or float32"
    )
