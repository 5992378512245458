"""The layouts that torch's own CPU kernels read. They exist only in memory, never in a file.

int8 is signed and row-major. int4 goes by blocks of B channels, K-major, with channel i in a low
nibble and channel i + B / 2 in the high one; B follows the CPU's vector width. Both are held as
[padded N, bytes in a row, 1, 1, 1], a rank that no stored weight has, so that a tensor always says
which layout it is in.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from quantkit.compat import pack_int4_for_cpu
from quantkit.scheme import Scheme

RANK = 5
ROW_MULTIPLE = 64


def padded_k(k: int, scheme: Scheme) -> int:
    return k + -k % max(64, scheme.group_size)


def packed_shape(n: int, k: int, scheme: Scheme) -> tuple[int, ...]:
    return (n + -n % ROW_MULTIPLE, padded_k(k, scheme) * scheme.bits // 8, 1, 1, 1)


def pack(codes: Tensor, scheme: Scheme) -> Tensor:
    n, k = codes.shape
    codes = F.pad(codes, (0, padded_k(k, scheme) - k, 0, -n % ROW_MULTIPLE), value=scheme.midpoint)
    data = codes ^ 128 if scheme.bits == 8 else _pack_int4(codes, int4_block())
    return data.contiguous().view(torch.int8).view(packed_shape(n, k, scheme))


def unpack(data: Tensor, scheme: Scheme) -> Tensor:
    """The codes of whole blocks of rows, padding included."""
    flat = data.view(torch.uint8).flatten(1)
    if scheme.bits == 8:
        return flat ^ 128
    blocks = flat.view(-1, 2 * flat.shape[1], int4_block() // 2).mT.contiguous()
    return torch.cat([blocks & 15, blocks >> 4], 1).flatten(0, 1)


def gather(data: Tensor, rows: Tensor, scheme: Scheme) -> Tensor:
    """The codes of any rows, with K still padded."""
    flat = data.view(torch.uint8).flatten(1)
    if scheme.bits == 8:
        return flat[rows] ^ 128
    half = int4_block() // 2
    pairs = flat.view(-1, 2 * flat.shape[1], half)[rows // (2 * half), :, rows % half]
    return pairs >> (rows // half % 2 * 4).to(torch.uint8)[:, None] & 15


@functools.cache
def int4_block() -> int:
    """B, found by asking torch's own packer; 0 if its layout is none of those above."""
    generator = torch.Generator().manual_seed(0)
    codes = torch.randint(16, (128, 64), dtype=torch.uint8, generator=generator, device="cpu")
    theirs = pack_int4_for_cpu(codes.int(), 1).flatten()
    return next((b for b in (64, 32) if torch.equal(_pack_int4(codes, b).flatten(), theirs)), 0)


def _pack_int4(codes: Tensor, block: int) -> Tensor:
    halves = torch.unflatten(codes, 0, (-1, 2, block // 2))
    return (halves[:, 0] | halves[:, 1] << 4).mT.contiguous()
