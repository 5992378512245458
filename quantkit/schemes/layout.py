"""The stored layout of 4-bit and 8-bit codes: CUTLASS's mixed-input `sm80` order.

A 128-byte line holds 64 inputs of R = 16 / bits channels, one channel after the other. Within a
channel, each 16-byte chunk holds 8R consecutive inputs, seen as R x 8 and transposed. Codes are
unsigned (the signed value plus 2^(bits-1)), and an int4 byte has its first code in the low nibble.
"""

from collections.abc import Sequence
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from quantkit.sizes import ceil_div

LINE_BYTES = 128
LINE_INPUTS = 64


class LineLayout:
    """The part of a `Scheme` that packs its codes."""

    bits: ClassVar[int]

    @property
    def midpoint(self) -> int:
        """The zero point of a scheme that stores none."""
        return 1 << (self.bits - 1)

    @property
    def channels_per_line(self) -> int:
        return 16 // self.bits

    def packed_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """[..., N, K] is stored as [..., ceil(N / R), ceil(K / 64), 128] bytes."""
        *experts, n, k = shape
        return (*experts, ceil_div(n, self.channels_per_line), ceil_div(k, LINE_INPUTS), LINE_BYTES)

    def pack(self, codes: Tensor) -> Tensor:
        """Lay out uint8 codes [..., N, K] as int8 lines. Padding holds the midpoint."""
        shape = self.packed_shape(codes.shape)
        r = self.channels_per_line
        rows, lines = shape[-3:-1]
        padding = (0, lines * LINE_INPUTS - codes.shape[-1], 0, rows * r - codes.shape[-2])
        if any(padding):
            codes = F.pad(codes, padding, value=self.midpoint)
        # Eight codes that stay together move as one int64, which is far quicker than bytes.
        runs = _as_words(codes).view(-1, r)
        if self.bits == 4:
            first, second = (runs[:, i].add(runs[:, i + 1], alpha=16) for i in (0, 2))
        else:
            first, second = runs[:, 0].contiguous(), runs[:, 1].contiguous()
        # A chunk alternates the bytes of `first` and `second`.
        low, high = (half.flatten().view(torch.uint8).to(torch.int16) for half in (first, second))
        chunks = low.add_(high, alpha=256).view(torch.int64).view(-1, r, lines, 16 // r)
        return torch.stack(chunks.unbind(1), 2).view(torch.int8).view(shape)

    def unpack(self, qweight: Tensor, shape: Sequence[int]) -> Tensor:
        """The exact inverse of `pack`: uint8 codes of the logical `shape`."""
        r = self.channels_per_line
        *experts, rows, lines, _ = qweight.shape
        chunks = _as_words(qweight).view(-1, lines, r, 16 // r)
        pairs = chunks.transpose(1, 2).contiguous().flatten().view(torch.int16)
        runs = [half.to(torch.uint8).view(torch.int64) for half in (pairs, pairs >> 8)]
        if self.bits == 4:
            runs = [run & 0x0F0F0F0F0F0F0F0F for half in runs for run in (half, half >> 4)]
        codes = torch.stack(runs, -1).view(torch.uint8)
        return codes.view(*experts, rows * r, lines * LINE_INPUTS)[..., : shape[-2], : shape[-1]]


def _as_words(data: Tensor) -> Tensor:
    flat = data.contiguous().flatten()
    may_be_misaligned = torch.compiler.is_compiling() or flat.storage_offset() % 8
    return (flat.clone() if may_be_misaligned else flat).view(torch.int64)
