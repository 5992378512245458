"""The stored layout of codes: CUTLASS's mixed-input `sm80` order. docs/format.md has its formula.

A line holds 64 inputs of R channels, one channel after the other. R is 4, or 2 at 8 bits. Within a
channel, each 16-byte chunk holds 8R consecutive inputs, seen as R x 8 and transposed. Codes are
unsigned, and a byte of 4-bit codes has its first in the low nibble.

Codes of 3, 5 or 6 bits are cut into two planes, and a line holds the low plane and then the high
one. Each plane is laid out as 4-bit codes are. Then two or four neighbouring 32-bit words become
one, each shifted into the bits of the nibbles that the others leave free.
"""

from collections.abc import Sequence
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from quantkit.sizes import ceil_div

LINE_INPUTS = 64


class LineLayout:
    """The part of a `Scheme` that packs its codes."""

    bits: ClassVar[int]

    @property
    def midpoint(self) -> int:
        """The zero point of a scheme that stores none, and the code that pads a line."""
        return 1 << (self.bits - 1)

    @property
    def planes(self) -> dict[int, int]:
        """The bit of a code at which each plane starts, and its width."""
        low = 1 << (self.bits.bit_length() - 1)
        return {0: low} if low == self.bits else {0: low, low: self.bits - low}

    @property
    def channels_per_line(self) -> int:
        return 2 if self.bits == 8 else 4

    @property
    def line_bytes(self) -> int:
        return self.channels_per_line * LINE_INPUTS * self.bits // 8

    def packed_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """[..., N, K] is stored as [..., ceil(N / R), ceil(K / 64), a line's bytes]."""
        *experts, n, k = shape
        rows, lines = ceil_div(n, self.channels_per_line), ceil_div(k, LINE_INPUTS)
        return (*experts, rows, lines, self.line_bytes)

    def pack(self, codes: Tensor) -> Tensor:
        """Lay out uint8 codes [..., N, K] as int8 lines."""
        shape = self.packed_shape(codes.shape)
        r = self.channels_per_line
        rows, lines = shape[-3:-1]
        padding = (0, lines * LINE_INPUTS - codes.shape[-1], 0, rows * r - codes.shape[-2])
        if any(padding):
            codes = F.pad(codes, padding, value=self.midpoint)
        if len(self.planes) == 1:
            return _to_lines(codes, r, lines).view(shape)
        planes = [
            _narrowed(_to_lines(codes >> start & (1 << width) - 1, r, lines), width)
            for start, width in self.planes.items()
        ]
        return torch.cat(planes, -1).view(shape)

    def unpack(self, qweight: Tensor, shape: Sequence[int]) -> Tensor:
        """The exact inverse of `pack`: uint8 codes of the logical `shape`."""
        r = self.channels_per_line
        *experts, rows, lines, _ = qweight.shape
        if len(self.planes) == 1:
            codes = _from_lines(qweight, r, lines)
        else:
            low_bits, high_bits = self.planes.values()
            low, high = qweight.tensor_split([32 * low_bits], -1)
            codes = _from_lines(_widened(low, low_bits), r, lines)
            codes.add_(_from_lines(_widened(high, high_bits), r, lines), alpha=1 << low_bits)
        return codes.view(*experts, rows * r, lines * LINE_INPUTS)[..., : shape[-2], : shape[-1]]


def _to_lines(codes: Tensor, r: int, lines: int) -> Tensor:
    """Codes of 16 / r bits that fill whole lines, as int8 [rows, lines, 128]."""
    # Eight codes that stay together move as one int64, which is far quicker than bytes.
    runs = _as_words(codes).view(-1, r)
    if r == 4:
        first, second = (runs[:, i].add(runs[:, i + 1], alpha=16) for i in (0, 2))
    else:
        first, second = runs[:, 0].contiguous(), runs[:, 1].contiguous()
    # A chunk alternates the bytes of `first` and `second`.
    low, high = (half.flatten().view(torch.uint8).to(torch.int16) for half in (first, second))
    chunks = low.add_(high, alpha=256).view(torch.int64).view(-1, r, lines, 16 // r)
    return torch.stack(chunks.unbind(1), 2).flatten(2).view(torch.int8)


def _from_lines(data: Tensor, r: int, lines: int) -> Tensor:
    chunks = _as_words(data).view(-1, lines, r, 16 // r)
    pairs = chunks.transpose(1, 2).contiguous().flatten().view(torch.int16)
    runs = [half.to(torch.uint8).view(torch.int64) for half in (pairs, pairs >> 8)]
    if r == 4:
        runs = [run & 0x0F0F0F0F0F0F0F0F for half in runs for run in (half, half >> 4)]
    return torch.stack(runs, -1).view(torch.uint8)


def _narrowed(lines: Tensor, width: int) -> Tensor:
    """Lines whose nibbles use only `width` bits, without the others."""
    first, *others = torch.unflatten(lines.view(torch.int32), -1, (-1, 4 // width)).unbind(-1)
    for place, word in enumerate(others, 1):
        first = first | word << width * place
    return first.contiguous().view(torch.int8)


def _widened(plane: Tensor, width: int) -> Tensor:
    words, mask = _as_words(plane).view(torch.int32), 0x11111111 * ((1 << width) - 1)
    if width < 4:
        words = torch.stack([words >> shift & mask for shift in range(0, 4, width)], -1)
    return words.view(torch.int8)


def _as_words(data: Tensor) -> Tensor:
    flat = data.contiguous().flatten()
    may_be_misaligned = torch.compiler.is_compiling() or flat.storage_offset() % 8
    return (flat.clone() if may_be_misaligned else flat).view(torch.int64)
