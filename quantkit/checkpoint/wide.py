"""Weights whose rows are so long that even one line of channels is worked on in slabs of inputs."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from quantkit.checkpoint.blocks import Block, read_block
from quantkit.checkpoint.manifest import CODES, TENSOR_SCALE, PackedEntry, split_parts
from quantkit.checkpoint.tensor_file import StoredTensor
from quantkit.schemes import PER_CHANNEL
from quantkit.schemes.layout import LINE_INPUTS
from quantkit.weight import QuantizedWeight

SLAB = 1 << 19  # inputs: whole lines, and whole groups of any size


def is_wide(entry: PackedEntry) -> bool:
    return entry.shape[-1] > SLAB


def read_slabs(
    entry: PackedEntry, tensor: StoredTensor, block: Block, device: torch.device
) -> Iterator[tuple[range, int, Tensor]]:
    """Each slab's inputs, how many columns were put in front of its values, and the values.

    With one scale per channel, a line in front holds each channel's least and greatest weight, so
    that every slab calls for the scale of the whole row.
    """
    k = entry.shape[-1]
    slabs = [range(start, min(start + SLAB, k)) for start in range(0, k, SLAB)]

    def read(inputs: range) -> Tensor:
        return read_block(tensor, entry.packing.transposed, block, device, inputs)

    if len(slabs) == 1 or entry.packing.scheme.group_size != PER_CHANNEL:
        yield from ((inputs, 0, read(inputs)) for inputs in slabs)
        return
    ends = _ends(torch.cat([_ends(read(inputs)) for inputs in slabs], 1))
    front = F.pad(ends, (0, LINE_INPUTS - 2))
    yield from ((inputs, LINE_INPUTS, torch.cat([front, read(inputs)], 1)) for inputs in slabs)


def _ends(rows: Tensor) -> Tensor:
    return torch.stack([rows.amin(1), rows.amax(1)], 1)


def round_in_slabs(
    entry: PackedEntry,
    tensor: StoredTensor,
    block: Block,
    device: torch.device,
    round_weight: Callable[[Tensor], QuantizedWeight],
) -> Iterator[dict[str, Tensor]]:
    """Consecutive pieces of the block's stored tensors, with the bytes that whole rows give."""
    step = entry.packing.scheme.channels_per_line
    for start in range(block.start, block.stop, step):
        line, per_group = Block(block.expert, start, min(start + step, block.stop)), []
        for inputs, front, values in read_slabs(entry, tensor, line, device):
            parts = split_parts(round_weight(values))
            yield {CODES: parts.pop(CODES)[:, front // LINE_INPUTS :]}
            if (copies := parts.pop(TENSOR_SCALE, None)) is not None and not inputs.start:
                yield {TENSOR_SCALE: copies}
            if not front or not inputs.start:
                per_group.append(parts)
        yield {suffix: torch.cat([p[suffix] for p in per_group], 1) for suffix in per_group[0]}
