"""Quantize one tensor in memory."""

import torch
from torch import Tensor

from quantkit.errors import QuantkitError
from quantkit.methods.rounding import AUTO, check_method, check_underflow, round_to_codes
from quantkit.schemes import Scheme
from quantkit.weight import FLOAT_DTYPES, QuantizedWeight, rows_per_piece


def quantize(
    tensor: Tensor,
    bits: int = 4,
    group_size: int | None = None,
    method: str = "rtn",
    zero_point: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> QuantizedWeight:
    """Quantize an [N, K] weight, or [E, N, K] experts, on the device where it lies.

    `group_size` defaults to 128 for int4 and to -1, per channel, for int8. The scales have the
    tensor's dtype unless `dtype` says otherwise.
    """
    scheme = Scheme.of(bits, group_size, zero_point)
    method = "rtn" if method == AUTO else method  # a bare tensor has no inputs to calibrate on
    check_method(method, scheme)
    if tensor.ndim not in (2, 3) or not tensor.numel() or tensor.dtype not in FLOAT_DTYPES:
        raise QuantkitError(
            "a weight must be a non-empty [N, K] or [E, N, K] tensor of float16, bfloat16 or "
            f"float32, not {list(tensor.shape)} {tensor.dtype}"
        )
    try:
        check_underflow([tensor], scheme, dtype or tensor.dtype)
        return round_channels(tensor, scheme, method, dtype or tensor.dtype)
    except QuantkitError as error:
        raise QuantkitError(f"cannot quantize the weight: {error}") from None


def round_channels(
    channels: Tensor, scheme: Scheme, method: str, dtype: torch.dtype
) -> QuantizedWeight:
    """Some or all of a weight's channels."""
    pieces = torch.split(channels, rows_per_piece(channels.shape[-1], channels.device), -2)
    parts = [
        QuantizedWeight.from_codes(*round_to_codes(piece, scheme, method, dtype), scheme)
        for piece in pieces
    ]
    return QuantizedWeight.cat(parts) if len(parts) > 1 else parts[0]
