"""Quantize one tensor in memory."""

import torch
from torch import Tensor

from quantkit.errors import QuantkitError
from quantkit.methods.rounding import AUTO, check_method, check_underflow, round_to_codes
from quantkit.schemes import DEFAULT_BITS, Scheme
from quantkit.weight import FLOAT_DTYPES, QuantizedWeight, rows_per_piece


def quantize(
    tensor: Tensor,
    bits: int = DEFAULT_BITS,
    group_size: int | None = None,
    method: str = "rtn",
    zero_point: bool = False,
    *,
    scheme: str | None = None,
    dtype: torch.dtype | None = None,
) -> QuantizedWeight:
    """Quantize an [N, K] weight, or [E, N, K] experts, on the device where it lies.

    `scheme` is a name such as "nl4-g64", in place of `bits`, `group_size` and `zero_point`.
    `group_size` defaults to 128, or to -1, per channel, for int8. Scales that are floats have the
    tensor's dtype unless `dtype` says otherwise.
    """
    chosen = Scheme.chosen(scheme, bits, group_size, zero_point)
    method = "rtn" if method == AUTO else method  # a bare tensor has no inputs to calibrate on
    check_method(method, chosen)
    if tensor.ndim not in (2, 3) or not tensor.numel() or tensor.dtype not in FLOAT_DTYPES:
        raise QuantkitError(
            "a weight must be a non-empty [N, K] or [E, N, K] tensor of float16, bfloat16 or "
            f"float32, not {list(tensor.shape)} {tensor.dtype}"
        )
    try:
        check_underflow([tensor], chosen, dtype := chosen.scale_dtype(dtype or tensor.dtype))
        return round_channels(tensor, chosen, method, dtype)
    except QuantkitError as error:
        raise QuantkitError(f"cannot quantize the weight: {error}") from None


def round_channels(
    channels: Tensor, scheme: Scheme, method: str, dtype: torch.dtype
) -> QuantizedWeight:
    """All of a weight's channels, or some of them with a scheme from `for_tensor`."""
    pieces = torch.split(channels, rows_per_piece(channels.shape[-1], channels.device), -2)
    scheme = scheme.for_tensor(pieces)
    parts = [
        QuantizedWeight.from_rounded(*round_to_codes(piece, scheme, method, dtype), scheme)
        for piece in pieces
    ]
    return QuantizedWeight.cat(parts) if len(parts) > 1 else parts[0]
