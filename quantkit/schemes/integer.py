"""Evenly spaced levels: a code means itself, less the zero point. csrc/integer.cuh matches it."""

from typing import Any

import torch
from torch import Tensor

from quantkit.schemes.scheme import Scheme, divided, rounded_outward

_JUST_UNDER_HALF = 0.5 - 2.0**-25  # adding 0.5 itself would carry this very value up to 1


class Integer(Scheme):
    def levels(self, codes: Tensor, zeros: Tensor | int) -> Tensor:
        return codes.float().sub_(zeros)

    def codes(self, levels: Tensor, zeros: Tensor) -> Tensor:
        return levels.add_(zeros).to(torch.int16).to(torch.uint8)

    def lowest_level(self, zeros: Tensor) -> Tensor:
        return -zeros

    def nearest(self, x: Tensor, lowest: Any, highest: Any, out: Tensor | None = None) -> Tensor:
        return torch.round(x, out=out).clamp_(lowest, highest)

    def choose_scales(self, low: Tensor, high: Tensor, absmax: bool, dtype: torch.dtype) -> Tensor:
        if absmax:
            return divided(torch.maximum(low.abs(), high.abs()), self.midpoint - 1).to(dtype)
        if self.zero_point:
            exact = divided(high.clamp(min=0), self.span) - divided(low.clamp(max=0), self.span)
        else:
            exact = torch.where(high > -low, high, low) / -self.midpoint
        return rounded_outward(exact, dtype)

    def encode(self, ratios: Tensor, low: Tensor, absmax: bool) -> tuple[Tensor, Tensor | None]:
        middle, zeros = self.midpoint, None
        if absmax:  # Paddle rounds ties away from zero, and leaves the lowest code unused
            ratios.add_(ratios.sign(), alpha=_JUST_UNDER_HALF).clamp_(1 - middle, middle - 1)
        elif self.zero_point:
            zeros = self.nearest(-low, 0, self.span)
            ratios.round_().add_(zeros - middle).clamp_(-middle, middle - 1)
            zeros = zeros.squeeze(-1).to(torch.uint8)
        else:
            self.nearest(ratios, -middle, middle - 1, out=ratios)
        # Truncates, as absmax needs. Through int8, as torch has no vector conversion to uint8.
        return ratios.to(torch.int8).view(torch.uint8).add_(middle), zeros
