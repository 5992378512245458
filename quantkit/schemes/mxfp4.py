"""mxfp4: E2M1 codes, with a power of two for each 32 of them, stored as its exponent plus 127."""

import math
from typing import ClassVar

import torch
from torch import Tensor

from quantkit.schemes.e2m1 import E2M1, leading_bit
from quantkit.schemes.uneven import look_up

_SCALES = (*(2.0 ** (byte - 127) for byte in range(255)), math.nan)
_LEAST = 2.0**-126  # the least that we write, as a processor may take a smaller float32 for zero


class Mxfp4(E2M1):
    format, default_group_size, group_sizes = "mxfp4", 32, (32,)
    scale_fields = 8, 0
    scale_factors = 1.0, 0.5
    policy = "Mxfp4"
    held_by = ("compressed-tensors",)
    ggml_types: ClassVar = {False: "MXFP4"}

    def choose_scales(self, low: Tensor, high: Tensor, absmax: bool, dtype: torch.dtype) -> Tensor:
        """The largest weight is from 3.5 to under 7 scales, so none is off by more than one."""
        power = leading_bit(peak := torch.maximum(-low, high))
        return torch.where(peak >= 1.75 * power, power / 2, power / 4).clamp_(min=_LEAST)

    def nearest_scales(self, scales: Tensor, dtype: torch.dtype) -> Tensor:
        return leading_bit(scales * math.sqrt(2)).clamp_(min=_LEAST)

    def store_scales(self, scales: Tensor) -> tuple[Tensor, Tensor | None]:
        return (scales.view(torch.int32) >> 23).to(torch.uint8), None

    def scale_values(self, scales: Tensor, tensor_scales: Tensor | None) -> Tensor:
        return look_up(_SCALES, scales)
