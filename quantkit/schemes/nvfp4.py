"""nvfp4: E2M1 codes, with an E4M3 for each 16 of them and a float32 for the tensor.

Each channel has a copy of the float32, so tensors can be cut and joined without loss. A positive
one multiplies the E4M3, as ModelOpt's does. A negative one divides it by its size, as that of
compressed-tensors does. Ours is a power of two, so both give the same weights.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from quantkit.schemes.e2m1 import E2M1, leading_bit, round_mantissa
from quantkit.schemes.scheme import divided
from quantkit.schemes.uneven import look_up

_E4M3 = torch.float8_e4m3fn
_SCALES = tuple(torch.arange(256, dtype=torch.uint8, device="cpu").view(_E4M3).tolist())
_LEAST_NORMAL, _LEAST, _MOST = 2.0**-6, 2.0**-9, 448.0  # of an E4M3
_LEAST_TENSOR_SCALE = 2.0**-116  # its products with an E4M3 and a level are still normal


@dataclass(frozen=True)
class Nvfp4(E2M1):
    tensor_scale: float | None = field(default=None, compare=False, repr=False)  # of `for_tensor`

    format, default_group_size, group_sizes = "nvfp4", 16, (16,)
    scale_fields, has_tensor_scale = (4, 3), True
    # Near 1.5 the largest weight takes the level 4, and the wide gap above that goes unused.
    scale_factors = 1.0, 0.86, 1.08, 0.93, 1.16, 1.25, 1.5, 1.4, 1.6
    policy = "Nvfp4"
    held_by = ("compressed-tensors",)

    def for_tensor(self, pieces: Iterable[Tensor]) -> Self:
        """The largest weight gets a scale from 85 to 171, which leaves gptq room to raise it."""
        if self.tensor_scale:
            return self
        peak = max(float(piece.detach().abs().amax()) for piece in pieces)
        power = 2.0 ** (math.frexp(peak)[1] - 10) if peak else 0.0
        return replace(self, tensor_scale=max(power, _LEAST_TENSOR_SCALE))

    def choose_scales(self, low: Tensor, high: Tensor, absmax: bool, dtype: torch.dtype) -> Tensor:
        exact = divided(torch.maximum(-low, high), 6)
        # Subnormal scales are far apart, so the nearest might clip much. The next one up is taken.
        least = _LEAST * (self.tensor_scale or _LEAST_TENSOR_SCALE)
        upward = divided(exact, least).ceil_().mul_(least)
        is_normal = (exact >= 8 * least) & exact.isfinite()
        return torch.where(is_normal, self.nearest_scales(exact, dtype), upward)

    def nearest_scales(self, scales: Tensor, dtype: torch.dtype) -> Tensor:
        most = _MOST * (self.tensor_scale or math.inf)
        least_normal = _LEAST_NORMAL * (self.tensor_scale or _LEAST_TENSOR_SCALE)
        return round_mantissa(scales.clamp(max=most), 3, least_normal)

    def store_scales(self, scales: Tensor) -> tuple[Tensor, Tensor | None]:
        """Without a tensor scale, each matrix takes the least that holds its scales."""
        if self.tensor_scale:
            power = scales.new_full((), self.tensor_scale)
        else:
            power = leading_bit(most := scales.amax((-2, -1), keepdim=True) / 256)
            power = torch.where(most > 1.75 * power, 2 * power, power).clamp_(_LEAST_TENSOR_SCALE)
        copies = power.expand(*scales.shape[:-1], 1).contiguous()
        return (scales / copies).to(_E4M3).view(torch.uint8), copies

    def scale_values(self, scales: Tensor, tensor_scales: Tensor | None) -> Tensor:
        assert tensor_scales is not None
        own = look_up(_SCALES, scales)
        return torch.where(tensor_scales < 0, own / -tensor_scales, own * tensor_scales)
