"""What mxfp4 and nvfp4 share: a code is a 4-bit float, and a scale is a byte.

A code has a sign, two bits of exponent and one of mantissa. csrc/e2m1.cuh matches this file.
"""

import torch
from torch import Tensor

from quantkit.schemes.uneven import Uneven

_MAGNITUDES = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0


class E2M1(Uneven):
    table, span = (*_MAGNITUDES, *(-level for level in _MAGNITUDES)), 12
    scale_dtypes = (torch.uint8,)

    def round(self, x: Tensor) -> Tensor:
        return round_mantissa(x.clamp_(-6, 6), 1, 1.0)

    def codes(self, levels: Tensor, zeros: Tensor) -> Tensor:
        is_negative, size = levels < 0, levels.abs_()
        # From one code to the next, a level grows by a half up to 2, by 1 up to 4, and then by 2.
        codes = torch.minimum(size * 2, size + 2).clamp_(max=7).add_(is_negative, alpha=8)
        return codes.to(torch.int8).view(torch.uint8)


def leading_bit(x: Tensor) -> Tensor:
    """The greatest power of two within each float32's size. Infinity for NaN too."""
    return (x.view(torch.int32) & 0x7F800000).view(torch.float32)


def round_mantissa(x: Tensor, bits: int, least_normal: float) -> Tensor:
    """To the nearest floats with so many bits of mantissa, ties to even. It overwrites x."""
    step = leading_bit(x).clamp_(min=least_normal).mul_(2.0**-bits)
    return x.div_(step).round_().mul_(step)
