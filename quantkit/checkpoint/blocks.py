"""Walk a stored weight a few output channels at a time, whichever way round it is stored."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from quantkit.checkpoint.tensor_file import StoredTensor
from quantkit.schemes import FORMATS, Scheme
from quantkit.weight import rows_per_piece

_NARROW_ROW = 128  # a shorter one is padded to a line or a group
_WIDE_ROW = 1 << 15  # past this, even the fewest rows of a piece are too many
_WHOLE_LINES = math.lcm(*(Scheme.parse(name).channels_per_line for name in FORMATS))  # in channels


class Block(NamedTuple):
    """Output channels `start:stop` of one expert. A plain matrix is expert 0."""

    expert: int
    start: int
    stop: int


def blocks(shape: Sequence[int], transposed: bool, device: torch.device) -> Iterator[Block]:
    """Cover a weight of logical shape [..., N, K] in order, with blocks that start on a line."""
    *experts, n, k = shape
    step = rows_per_piece(max(k, _NARROW_ROW), device)
    if k > _WIDE_ROW:
        step = max(1, step * _WIDE_ROW // k // _WHOLE_LINES) * _WHOLE_LINES
    elif transposed and device.type == "cpu":  # a band of columns costs K reads, however narrow
        step *= 8
    for expert in range(math.prod(experts)):
        for start in range(0, n, step):
            yield Block(expert, start, min(start + step, n))


def read_block(
    tensor: StoredTensor,
    transposed: bool,
    block: Block,
    device: torch.device,
    inputs: range | None = None,
) -> Tensor:
    """The block as [channels, K] on `device`, or only some of its inputs."""
    first, runs, stride = _locate(tensor, transposed, block)
    inputs = inputs or range(runs if transposed else stride)
    if transposed:
        first, count, runs = first + inputs.start * stride, block.stop - block.start, len(inputs)
    else:
        first, count = first + inputs.start, len(inputs)
    data = tensor.read(first, count, runs, stride, pinned=device.type == "cuda").to(device)
    return data.t().contiguous() if transposed else data


def write_block(tensor: StoredTensor, transposed: bool, block: Block, data: Tensor) -> None:
    """The inverse of `read_block`."""
    first, runs, stride = _locate(tensor, transposed, block)
    tensor.write(first, data.t() if transposed else data, runs, stride)


def _locate(tensor: StoredTensor, transposed: bool, block: Block) -> tuple[int, int, int]:
    """The block's first element, how many stored rows it touches, and their length."""
    rows, columns = tensor.spec.shape[-2:]
    matrix = block.expert * rows * columns
    if transposed:
        return matrix + block.start, rows, columns
    return matrix + block.start * columns, block.stop - block.start, columns
