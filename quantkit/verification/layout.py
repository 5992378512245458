"""Read some weights by the formula of docs/format.md, with none of the code that packed them."""

import torch
from torch import Tensor

from quantkit.checkpoint.blocks import Block
from quantkit.checkpoint.manifest import PackedEntry
from quantkit.checkpoint.reader import Checkpoint
from quantkit.weight import QuantizedWeight

NL4_LEVELS = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
_CHANNELS, _INPUTS = 8, 512  # the layout repeats after 4 and 64
_PLANES = {3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2)}


def layout_faults(checkpoint: Checkpoint, entry: PackedEntry) -> list[str]:
    """A fault that the packer and its inverse share would pass every other check on a CPU."""
    if entry.packing.ordered:
        return []
    n, k = entry.shape[-2:]
    weight = checkpoint.read_block(entry, Block(0, 0, min(n, _CHANNELS)), range(min(k, _INPUTS)))
    if torch.allclose(weight.dequantize(torch.float32), values(weight), 0, 0, equal_nan=True):
        return []
    return [f"{entry.name} is not read as the format says; this quantkit is faulty"]


def values(weight: QuantizedWeight) -> Tensor:
    """The float32 [N, K] that the stored tensors mean."""
    scheme, (n, k) = weight.scheme, weight.shape
    codes = _codes(weight.qweight.view(torch.uint8), scheme.bits, n, k)
    group = torch.arange(k) // (scheme.group_size if scheme.group_size > 0 else k)
    scales = weight.scales[:, group]
    if scheme.format == "nl4":
        return torch.tensor(NL4_LEVELS)[codes].float() * scales.float()
    if scheme.format not in ("mxfp4", "nvfp4"):
        zeros = 2 ** (scheme.bits - 1) if weight.zeros is None else weight.zeros[:, group]
        return (codes - zeros).float() * scales.float()
    exponent, mantissa = codes >> 1 & 3, codes & 1
    levels = torch.where(exponent > 0, (2 + mantissa << exponent) / 4, mantissa / 2)
    levels = torch.where(codes < 8, levels, -levels)
    if (whole := weight.tensor_scales) is None:
        return levels * scales.view(torch.float8_e8m0fnu).float()
    own = scales.view(torch.float8_e4m3fn).float()
    return levels * torch.where(whole < 0, own / -whole, own * whole)


def _codes(data: Tensor, bits: int, n: int, k: int) -> Tensor:
    channel, column, r = torch.arange(n)[:, None], torch.arange(k), 2 if bits == 8 else 4
    chunk, i = column % 64 // (8 * r), column % (8 * r)
    slot = channel % r * 64 + chunk * 8 * r + i % 8 * r + i // 8
    if bits == 8:
        return data[channel // r, column // 64, slot].long()
    codes, done = torch.zeros(n, k, dtype=torch.int64), 0
    for width in _PLANES[bits]:
        word, shift = slot // 8 * width // 4, slot // 8 * width % 4
        bit = 256 * done + 32 * word + 4 * (slot % 8) + shift
        codes |= (data[channel // r, column // 64, bit // 8] >> bit % 8 & 2**width - 1) << done
        done += width
    return codes
