"""int4: 16 even levels."""

import functools
import math
from typing import ClassVar

import torch
from torch import Tensor

from quantkit import compat
from quantkit.schemes.integer import Integer
from quantkit.schemes.layout_cpu import CpuLayout


class _Nibbles(CpuLayout):
    """Blocks of B channels, K-major, with channel i in a low nibble and i + B / 2 in the high."""

    def block_rows(self) -> int:
        return _block_rows()

    def group_width(self, padded_k: int, group_size: int) -> int:
        return math.gcd(padded_k, max(group_size, 0), 256)

    def pack(self, codes: Tensor) -> Tensor:
        return _pack(codes, _block_rows())

    def unpack(self, data: Tensor) -> Tensor:
        blocks = _pairs(data).mT.contiguous()
        return torch.cat([blocks & 15, blocks >> 4], 1).flatten(0, 1)

    def gather(self, data: Tensor, rows: Tensor) -> Tensor:
        half = data.shape[1] // 2
        pairs = _pairs(data)[rows // (2 * half), :, rows % half]
        return pairs >> (rows // half % 2 * 4).to(torch.uint8)[:, None] & 15

    def dequantize(self, data: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
        wide = torch.complex128  # 16 bytes move as one element
        pairs = _pairs(data).view(wide).transpose(0, 1).contiguous().view(torch.uint8)
        codes = torch.stack([(pairs & 15).view(wide), (pairs >> 4).view(wide)], 2).view(torch.uint8)
        codes = codes.view(len(scales), -1, scales.shape[1])
        levels = codes.sub_(8 if zeros is None else zeros[:, None]).view(torch.int8).float()
        return levels.mul_(scales[:, None].float().contiguous()).flatten(0, 1)

    def table(self, scales: Tensor, zeros: Tensor | None) -> Tensor:
        """[groups, N, 2], for weights of (code - 8) * scale + offset."""
        offsets = (0 if zeros is None else 8 - zeros.float()) * scales
        return torch.stack([scales, offsets], -1).bfloat16()

    def matmul(self, x: Tensor, rows: Tensor, table: Tensor) -> Tensor:
        return compat.int4_matmul_on_cpu(x, rows, x.shape[1] // table.shape[0], table)


def _pack(codes: Tensor, block: int) -> Tensor:
    halves = torch.unflatten(codes, 0, (-1, 2, block // 2))
    return (halves[:, 0] | halves[:, 1] << 4).mT.contiguous()


def _pairs(data: Tensor) -> Tensor:
    """[blocks, K, B / 2]"""
    return data.view(torch.uint8).view(len(data), -1, data.shape[1] // 2)


@functools.cache
def _block_rows() -> int:
    """B follows the CPU's vector width, so ask torch's packer. 0 if it has another layout."""
    generator = torch.Generator().manual_seed(0)
    codes = torch.randint(16, (128, 64), dtype=torch.uint8, generator=generator, device="cpu")
    theirs = compat.pack_int4_for_cpu(codes.int(), 1).flatten()
    return next((b for b in (64, 32) if torch.equal(_pack(codes, b).flatten(), theirs)), 0)


class Int4(Integer):
    format, bits, span = "int4", 4, 15
    default_group_size = 128
    # Factors above 1 waste range, but may put a vital weight right on a level.
    scale_factors = (1.0, *(0.76 + 0.0175 * step for step in range(24)))
    policy, has_fp8_kernel, cpu = "Int4", True, _Nibbles()
    held_by = "compressed-tensors", "paddle"
    ggml_types: ClassVar = {False: "Q4_0", True: "Q4_1"}

    def why_no_cpu_kernel(self) -> str | None:
        return None if _block_rows() else "the int4 one needs AVX2 or AVX-512"
