"""How an expert turns its gate and up channels into one: `Product::gated` of csrc/linear.cuh."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from quantkit.ops.activation import ACTIVATIONS


class Gate(NamedTuple):
    activation: str
    interleaved: bool = False
    limit: float = math.inf
    alpha: float = 1.0
    up_offset: float = 0.0

    def __call__(self, gate_up: Tensor) -> Tensor:
        wide = gate_up.float()
        gate, up = (wide[..., ::2], wide[..., 1::2]) if self.interleaved else wide.chunk(2, -1)
        if self.limit < math.inf:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        if self.alpha == 1:
            gate = ACTIVATIONS[self.activation](gate)
        else:
            gate = gate * torch.sigmoid(self.alpha * gate)
        return (gate * (up + self.up_offset if self.up_offset else up)).to(gate_up.dtype)
