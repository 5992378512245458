"""The layouts that torch's own CPU kernels read. They exist only in memory, never in a checkpoint.

int8 is signed and row-major. int4 goes by blocks of B channels, K-major, with channel i in a low
nibble and channel i + B / 2 in the high one; B follows the CPU's vector width. Both are held as
[blocks, B, bytes in a row, 1, 1], a rank that no stored weight has, so that a tensor always says
which layout it is in, also to another CPU.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from quantkit.compat import pack_int4_for_cpu
from quantkit.scheme import PER_CHANNEL, Scheme

RANK = 5
ROW_MULTIPLE = K_MULTIPLE = 64


def why_no_kernel(scheme: Scheme) -> str | None:
    if scheme.bits == 8 and (scheme.group_size != PER_CHANNEL or scheme.zero_point):
        return f"none takes {scheme.name}"
    return None if block_rows(scheme) else "the int4 one needs AVX2 or AVX-512"


def block_rows(scheme: Scheme) -> int:
    return ROW_MULTIPLE if scheme.bits == 8 else _int4_block()


def packed_shape(n: int, k: int, scheme: Scheme, block: int) -> tuple[int, ...]:
    return ((n + -n % ROW_MULTIPLE) // block, block, (k + -k % K_MULTIPLE) * scheme.bits // 8, 1, 1)


def pack(codes: Tensor, scheme: Scheme) -> Tensor:
    (n, k), block = codes.shape, block_rows(scheme)
    codes = F.pad(codes, (0, -k % K_MULTIPLE, 0, -n % ROW_MULTIPLE), value=scheme.midpoint)
    data = codes ^ 128 if scheme.bits == 8 else _pack_int4(codes, block)
    return data.contiguous().view(torch.int8).view(packed_shape(n, k, scheme, block))


def as_rows(data: Tensor) -> Tensor:
    """As the kernels take it: [padded N, bytes in a row]."""
    return data.view(-1, data.shape[2])


def unpack(data: Tensor, scheme: Scheme) -> Tensor:
    """The codes of whole blocks of rows, padding included."""
    if scheme.bits == 8:
        return as_rows(data).view(torch.uint8) ^ 128
    blocks = _nibble_pairs(data).mT.contiguous()
    return torch.cat([blocks & 15, blocks >> 4], 1).flatten(0, 1)


def gather(data: Tensor, rows: Tensor, scheme: Scheme) -> Tensor:
    """The codes of any rows, with K still padded."""
    if scheme.bits == 8:
        return as_rows(data).view(torch.uint8)[rows] ^ 128
    half = data.shape[1] // 2
    pairs = _nibble_pairs(data)[rows // (2 * half), :, rows % half]
    return pairs >> (rows // half % 2 * 4).to(torch.uint8)[:, None] & 15


def _nibble_pairs(data: Tensor) -> Tensor:
    """[blocks, K, B / 2]"""
    return data.view(torch.uint8).view(len(data), -1, data.shape[1] // 2)


@functools.cache
def _int4_block() -> int:
    """B, found by asking torch's own packer; 0 if its layout is none of those above."""
    generator = torch.Generator().manual_seed(0)
    codes = torch.randint(16, (128, 64), dtype=torch.uint8, generator=generator, device="cpu")
    theirs = pack_int4_for_cpu(codes.int(), 1).flatten()
    return next((b for b in (64, 32) if torch.equal(_pack_int4(codes, b).flatten(), theirs)), 0)


def _pack_int4(codes: Tensor, block: int) -> Tensor:
    halves = torch.unflatten(codes, 0, (-1, 2, block // 2))
    return (halves[:, 0] | halves[:, 1] << 4).mT.contiguous()
