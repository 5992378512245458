"""Read some weights by the formula of docs/format.md, with none of the code that packed them."""

import torch

from quantkit.checkpoint.blocks import Block
from quantkit.checkpoint.manifest import PackedEntry
from quantkit.checkpoint.reader import Checkpoint

_CHANNELS, _INPUTS = 8, 512  # the layout repeats after 4 and 64


def layout_faults(checkpoint: Checkpoint, entry: PackedEntry) -> list[str]:
    """A fault that the packer and its inverse share would pass every other check on a CPU."""
    if entry.packing.ordered:
        return []
    scheme, (n, k) = entry.packing.scheme, entry.shape[-2:]
    weight = checkpoint.read_block(entry, Block(0, 0, min(n, _CHANNELS)), range(min(k, _INPUTS)))
    n, k = weight.shape
    channel, column, r = torch.arange(n)[:, None], torch.arange(k), 16 // scheme.bits
    chunk, i = column % 64 // (8 * r), column % (8 * r)
    slot = channel % r * 64 + chunk * 8 * r + i % 8 * r + i // 8
    codes = weight.qweight.view(torch.uint8)[channel // r, column // 64, slot * scheme.bits // 8]
    codes = codes.long() if scheme.bits == 8 else codes >> 4 * (slot % 2) & 15
    group = column // (scheme.group_size if scheme.group_size > 0 else k)
    zeros = 2 ** (scheme.bits - 1) if weight.zeros is None else weight.zeros[:, group]
    expected = (codes - zeros).float() * weight.scales[:, group].float()
    if torch.allclose(weight.dequantize(torch.float32), expected, 0, 0, equal_nan=True):
        return []
    return [f"{entry.name} is not read as the format says; this quantkit is faulty"]
