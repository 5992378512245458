"""nl4: the 16 levels of ggml's IQ4_NL, which lie closer where weights are many."""

from bisect import bisect_right
from itertools import pairwise
from typing import ClassVar

import torch
from torch import Tensor

from quantkit.schemes.scheme import divided, rounded_outward
from quantkit.schemes.uneven import Uneven, look_up

_LEVELS = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
# Twice a border between two levels is a whole number, so the floor of 2x decides x's code.
_BORDERS = [low + high for low, high in pairwise(_LEVELS)]
_CODES = tuple(bisect_right(_BORDERS, twice) for twice in range(-256, 256))
_NEAREST = tuple(_LEVELS[code] for code in _CODES)


class Nl4(Uneven):
    format, table, span = "nl4", _LEVELS, 240
    scale_factors = (1.0, *(0.8 + 0.0175 * step for step in range(24)))
    policy = "Nl4"
    ggml_types: ClassVar = {False: "IQ4_NL"}

    def round(self, x: Tensor) -> Tensor:
        return look_up(_NEAREST, _place(x))

    def codes(self, levels: Tensor, zeros: Tensor) -> Tensor:
        return look_up(_CODES, _place(levels)).to(torch.int8).view(torch.uint8)

    def choose_scales(self, low: Tensor, high: Tensor, absmax: bool, dtype: torch.dtype) -> Tensor:
        return rounded_outward(divided(torch.where(high > -low, high, low), _LEVELS[0]), dtype)


def _place(x: Tensor) -> Tensor:
    return x.mul_(2).floor_().nan_to_num_().clamp_(-256, 255).add_(256)
