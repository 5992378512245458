"""Dropout's mask in plain torch, bit for bit that of csrc/philox.cuh."""

import math

import torch
from torch import Tensor

from quantkit.sizes import ceil_div

_WORD = 0xFFFFFFFF


def threshold(p: float) -> int:
    """An element is kept if its 16-bit draw, as a fraction, is at least p."""
    return math.ceil(p * 65536)


def philox(counter: list[Tensor], key: Tensor) -> list[Tensor]:
    """Philox4x32-10 on 32-bit words held in int64, whose products wrap as unsigned ones do."""
    low, high = key & _WORD, key >> 32 & _WORD
    for _ in range(10):
        a, b = counter[0] * 0xD2511F53, counter[2] * 0xCD9E8D57
        mixed = (b >> 32 ^ counter[1] ^ low, b, a >> 32 ^ counter[3] ^ high, a)
        counter = [word & _WORD for word in mixed]
        low, high = low + 0x9E3779B9, high + 0xBB67AE85
    return counter


def keep_mask(seed: Tensor, rows: int, width: int, p: float) -> Tensor:
    """bool [rows, width]"""
    row = torch.arange(rows, device=seed.device)[:, None]
    eighth = torch.arange(ceil_div(width, 8), device=seed.device)
    words = philox([eighth, torch.zeros_like(eighth), row & _WORD, row >> 32], seed)
    kept = [(word >> shift & 0xFFFF) >= threshold(p) for word in words for shift in (0, 16)]
    return torch.stack(kept, -1).flatten(1)[:, :width].contiguous()
