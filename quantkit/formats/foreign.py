"""What other tools' formats have in common: unsigned codes packed into words."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from quantkit.checkpoint.blocks import Block, blocks
from quantkit.checkpoint.manifest import is_packed
from quantkit.checkpoint.reader import Checkpoint
from quantkit.checkpoint.sources.quantized import USE_THE_ORIGINAL
from quantkit.checkpoint.tensor_file import StoredTensor, TensorSpec
from quantkit.errors import QuantkitError
from quantkit.schemes import PER_CHANNEL
from quantkit.sizes import ceil_div
from quantkit.weight import FLOAT_DTYPES, QuantizedWeight

Tensors = Mapping[str, StoredTensor]
WORD_DTYPES = (torch.int32, torch.int16, torch.int8, torch.int64)


class Module(NamedTuple):
    """A layer as transformers builds it, whose name may differ from the one on disk."""

    name: str
    kind: str  # "Linear" or "Embedding"


Modules = Mapping[str, Module]


@dataclass(frozen=True)
class ForeignWeight:
    """A weight in another tool's files, which are read later. `format` is ours for its levels.

    `group_size` is whatever the config says. Scales and zero points are read whole, as
    [channels, G]. The channels of a stack of experts are counted through.
    """

    name: str  # of the dense weight
    shape: tuple[int, ...]
    format: str
    group_size: int
    symmetric: bool
    scale_dtype: torch.dtype
    keys: tuple[str, ...]  # of the tensors that it is made of
    read_codes: Callable[[int, int], Tensor]  # of a range of channels
    read_scales: Callable[[], Tensor]
    read_zeros: Callable[[], Tensor] | None
    column_groups: StoredTensor | None = None  # the group of each input, where the format lists it
    zeros_advice: str = "correct the config, if you know which is right"
    tensor_scale: float | None = None  # as schemes/nvfp4.py has it


def our_blocks(checkpoint: Checkpoint, name: str) -> Iterator[tuple[Block, QuantizedWeight]]:
    """A packed weight of ours, a few channels at a time."""
    if is_packed(entry := checkpoint.entries[name]):
        for block in blocks(entry.shape, entry.packing.transposed, torch.device("cpu")):
            yield block, checkpoint.read_block(entry, block)


def unpack_words(words: Tensor, bits: int) -> Tensor:
    """The uint8 fields of the words along the last axis, lowest bits first."""
    data = words.contiguous().view(torch.uint8)
    if bits in (4, 8):
        return data if bits == 8 else torch.stack([data & 15, data >> 4], -1).flatten(-2)
    # Other fields run on from word to word, and `bits` bytes hold eight of them.
    runs = torch.unflatten(F.pad(data, (0, -data.shape[-1] % bits)), -1, (-1, bits))
    numbers = F.pad(runs, (0, 8 - bits)).view(torch.int64)
    fields = (numbers >> bits * torch.arange(8)).to(torch.uint8) & (1 << bits) - 1
    return fields.flatten(-2)


def pack_words(codes: Tensor, bits: int) -> Tensor:
    """The inverse for 4 or 8 bits, into int32 words whose unused fields are 0."""
    data = F.pad(codes, (0, -codes.shape[-1] % (32 // bits)))
    data = data if bits == 8 else data[..., ::2] | data[..., 1::2] << 4
    return data.contiguous().flatten().view(torch.int32).view(*codes.shape[:-1], -1)


def modules_with(tensors: Tensors, suffix: str) -> list[str]:
    return [key.removesuffix(f".{suffix}") for key in tensors if key.endswith(f".{suffix}")]


def keys_of(module: str, *suffixes: str) -> tuple[str, ...]:
    return tuple(f"{module}.{suffix}" for suffix in suffixes)


def refuse(name: str, problem: str) -> NoReturn:
    """`problem` may end in a remedy of its own, after a semicolon."""
    remedy = "" if ";" in problem else f"; {USE_THE_ORIGINAL}"
    raise QuantkitError(f"{name.removesuffix('.weight')} cannot be imported: {problem}{remedy}")


def check_scheme(module: str, bits: Any, group_size: Any, widths: Sequence[int]) -> None:
    if type(bits) is not int or bits not in widths:
        refuse(module, f"it has {bits!r} bits, and not one of {', '.join(map(str, widths))}")
    if type(group_size) is not int or not (group_size > 0 or group_size == PER_CHANNEL):
        refuse(module, f"its group size is {group_size!r}; repair the config")


def count_groups(k: int, group_size: int) -> int:
    return 1 if group_size == PER_CHANNEL else ceil_div(k, group_size)


def part(
    tensors: Tensors,
    key: str,
    shape: tuple[int | None, ...],
    dtypes: tuple[torch.dtype, ...] = FLOAT_DTYPES,
) -> StoredTensor:
    """A tensor that must exist with this shape, in which None is any size but 0."""
    if key not in tensors:
        raise QuantkitError(f"{key} is missing; fetch the checkpoint again")
    spec: TensorSpec = tensors[key].spec
    fits = len(spec.shape) == len(shape) and all(
        size == (wanted or size) > 0 for size, wanted in zip(spec.shape, shape, strict=True)
    )
    if not fits or spec.dtype not in dtypes:
        wanted = f"[{', '.join(str(size or 'any') for size in shape)}]"
        raise QuantkitError(
            f"{key} is {spec}, but the quantization config calls for {wanted} in "
            f"{' or '.join(map(str, dtypes))}; use the config that belongs to these weights"
        )
    return tensors[key]
