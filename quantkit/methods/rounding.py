"""Round each weight to the nearest level of its group: `rtn` and `absmax`."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from quantkit.devices import dtype_name
from quantkit.errors import QuantkitError
from quantkit.schemes import Scheme

METHODS = ("rtn", "absmax")
CALIBRATED = "gptq"
AUTO = "auto"  # a quick gptq where calibration helps and can run, and rtn elsewhere
_SMALLEST_FLOAT16_SCALE = 2.0**-22  # float16 steps by 2^-24 there, so rounding adds up to a quarter


def check_method(method: str, scheme: Scheme) -> None:
    if method == CALIBRATED:
        raise QuantkitError(
            "gptq calibrates a whole model on text; call quantize_checkpoint, or use rtn"
        )
    if method not in METHODS:
        raise QuantkitError(f"the method must be auto, rtn, absmax or gptq, not {method!r}")
    if method == "absmax" and scheme.table:
        raise QuantkitError(f"absmax is a rule for integers; use the rtn method for {scheme.name}")
    if method == "absmax" and scheme.zero_point:
        raise QuantkitError("absmax is symmetric and has no zero points; use the rtn method")


def round_to_codes(
    weight: Tensor, scheme: Scheme, method: str, scale_dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Floats [..., K] to uint8 codes [..., K], scales' values [..., G], and any zero points."""
    check_method(method, scheme)
    wide = weight.detach().to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    groups = scheme.split_groups(wide)  # every range includes zero, so padding changes no scale
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    scales = scheme.choose_scales(low, high, method == "absmax", scale_dtype)
    divisors = scales.to(torch.float32, copy=True)
    if not math.isfinite(largest := float(divisors.abs().amax())):
        raise QuantkitError(_why_not_finite(weight, scale_dtype))
    # A zero scale means a group of zeros, or of values too small to tell from them.
    divisors.masked_fill_(divisors == 0, torch.inf)
    codes, zeros = scheme.encode(groups.div_(divisors), low / divisors, method == "absmax")
    codes, scales = codes.flatten(-2)[..., : weight.shape[-1]], scales.squeeze(-1)
    narrow = min(weight.dtype, scales.dtype, key=lambda dtype: torch.finfo(dtype).max)
    may_overflow = (scheme.span + 1) * largest > torch.finfo(narrow).max
    if may_overflow and not scheme.decode(codes, scales, zeros, narrow).isfinite().all():
        wider = "" if narrow == weight.dtype else ", or choose a wider dtype"
        raise QuantkitError(
            f"its largest weight, {weight.abs().max().item():.5g}, would dequantize to "
            f"infinity in {dtype_name(narrow)}; keep it dense{wider}"
        )
    return codes, scales, zeros


def check_underflow(pieces: Iterable[Tensor], scheme: Scheme, scale_dtype: torch.dtype) -> None:
    """Refuse a weight whose every scale is too small for float16. A few such groups do no harm.

    The other dtypes reach as far down as any weight does. Reading ends at the first sound piece.
    """
    if scale_dtype != torch.float16:
        return
    largest = 0.0
    for piece in pieces:
        largest = max(float(piece.detach().abs().amax()), largest)
        if not largest < (scheme.span + 1) / 2 * _SMALLEST_FLOAT16_SCALE:
            return
    if largest:
        raise QuantkitError(
            f"its largest weight, {largest:.3g}, needs a scale too small for float16; "
            "choose the dtype bfloat16 or float32"
        )


def _why_not_finite(weight: Tensor, scale_dtype: torch.dtype) -> str:
    bad = weight[~weight.isfinite()]
    if len(bad):
        return f"it holds {'NaN' if bad[0].isnan() else 'Inf'}; repair it or keep it dense"
    return (
        f"its largest weight, {weight.abs().max().item():.3g}, needs a scale that does not fit "
        f"{dtype_name(scale_dtype)}; choose the dtype bfloat16 or float32"
    )
