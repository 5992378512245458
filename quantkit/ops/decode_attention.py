"""Attention of one new token per sequence to a cache, whose live length lies on the device."""

import functools
from collections.abc import Sequence
from ctypes import Structure, c_float, c_int, c_int64, c_void_p
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from quantkit.ops.dispatch import define
from quantkit.ops.operands import address
from quantkit.runtime.gpu import describe
from quantkit.runtime.launch import KernelSpec, fields, instantiate, load_kernel
from quantkit.sizes import ceil_div

MOST_OPERANDS = 24  # of csrc/rows.cuh
_MOST_SPLITS = 32  # the last block reads all the others' partial results


class Context(NamedTuple):
    """What a query attends to, and how. `AttentionArgs` of the kernel explains the fields."""

    keys: Tensor  # [B, KV heads, capacity, D], contiguous
    values: Tensor
    slot: Tensor
    mask: Tensor  # [B or 1, capacity]
    first: Tensor
    sinks: Tensor | None
    window: int
    scale: float
    soft_cap: float

    def live(self) -> tuple[Tensor, Tensor, Tensor]:
        """The keys, values and mask of the tokens in the window."""
        end = int(self.slot) + 1
        live = max(end - self.window, 0), min(end, self.window)
        mask = self.mask.narrow(1, *live).view(-1, 1, 1, live[1])
        return self.keys.narrow(2, *live), self.values.narrow(2, *live), mask


def has_kernel(dtype: torch.dtype, key_size: int, value_size: int) -> bool:
    sizes = key_size, value_size
    return dtype.itemsize == 2 and all(size % 8 == 0 and size <= 256 for size in sizes)


def first_visible(mask: Tensor) -> Tensor:
    """For each row of a mask, a token before which all are hidden."""
    visible = mask if mask.dtype == torch.bool else mask > torch.finfo(mask.dtype).min
    tokens = torch.arange(mask.shape[-1], device=mask.device, dtype=torch.float32)
    return (-torch.where(visible, -tokens, -mask.shape[-1]).amax(-1)).int()


def decode_attention(q: Tensor, context: Context) -> Tensor:
    """[B, heads, value size] for q [B, heads, D]. The new token is in its slot already.

    quantkit/fusion/ folds writing that token, and computing the three rows, into the same kernel.
    """
    return _attend(q, *context)


def reference(q: Tensor, *arguments: Any) -> Tensor:
    c = Context(*arguments)
    (keys, values, mask), wide = c.live(), torch.promote_types(q.dtype, torch.float32)
    scores = torch.unflatten(q, 1, (keys.shape[1], -1)).to(wide) @ keys.to(wide).mT * c.scale
    if c.soft_cap:
        scores = torch.tanh(scores / c.soft_cap) * c.soft_cap
    scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    total = scores.logsumexp(-1, keepdim=True).clamp(min=torch.finfo(wide).min)
    if c.sinks is not None:
        total = torch.logaddexp(total, c.sinks.to(wide).view(keys.shape[1], -1, 1))
    return ((scores - total).exp() @ values.to(wide)).flatten(1, 2).to(q.dtype)


def on_cpu(q: Tensor, *arguments: Any) -> Tensor:
    """Through torch's own kernel where that applies, which is quicker than the reference."""
    c = Context(*arguments)
    if c.soft_cap or c.sinks is not None or c.mask.dtype not in (torch.bool, q.dtype):
        return reference(q, *c)
    keys, values, mask = c.live()
    # The heads that share keys pass for several queries, which is up to nine times as fast.
    q = torch.unflatten(q, 1, (keys.shape[1], -1))
    return F.scaled_dot_product_attention(q, keys, values, mask, scale=c.scale).flatten(1, 2)


class _Arguments(Structure):
    _fields_ = (
        ("operands", c_void_p * MOST_OPERANDS),
        *fields(c_void_p, "keys values out mask first slot sinks partials arrivals"),
        *fields(c_int64, "capacity mask_stride first_stride"),
        ("window", c_int),
        *fields(c_float, "scale soft_cap"),
    )


class Shape(NamedTuple):
    """All that the kernel is compiled for. Neither the capacity nor the length is among it."""

    dtype: torch.dtype
    mask_dtype: torch.dtype
    batch: int
    heads: int
    kv_heads: int
    key_size: int
    value_size: int

    @classmethod
    def of(cls, q: Any, keys: Any, values: Any, mask: Any) -> "Shape":
        """From tensors, or anything else with their shapes and dtypes."""
        batch, heads, key_size = q.shape
        return cls(q.dtype, mask.dtype, batch, heads, keys.shape[1], key_size, values.shape[3])

    @property
    def block_heads(self) -> int:
        group = self.heads // self.kv_heads
        return ceil_div(group, ceil_div(group, 8))

    @property
    def columns(self) -> int:
        """Blocks for each split of the cache."""
        return self.batch * self.kv_heads * ceil_div(self.heads // self.kv_heads, 8)

    def tiling(self, multiprocessors: int) -> tuple[int, int, int]:
        """Warps in a block, the tiles that are worth a block, and the most splits."""
        resident_warps = 12 if max(self.key_size, self.value_size) <= 128 else 8  # by registers
        warps = resident_warps if 2 * self.columns <= multiprocessors else 4
        blocks = multiprocessors * resident_warps // warps
        return warps, 2 * warps, max(min(blocks // self.columns, _MOST_SPLITS), 1)


@functools.cache
def kernel_spec(
    shape: Shape, multiprocessors: int, appends: bool, early: bool, rows: str = ""
) -> KernelSpec:
    """`rows` is C++ that defines `NewRows`, in place of `StoredQuery`."""
    warps, split_tiles, _ = shape.tiling(multiprocessors)
    sizes = shape.key_size, shape.value_size
    instance = instantiate(
        "decode_attention",
        *(shape.dtype, shape.mask_dtype),
        "NewRows" if rows else instantiate("StoredQuery", shape.dtype, shape.key_size),
        *(shape.kv_heads, shape.heads // shape.kv_heads, *sizes),
        *(appends, early, warps, split_tiles),
    )
    shared = 4 * warps * shape.block_heads * (shape.value_size + 4)
    return KernelSpec("decode_attention.cuh", instance, _Arguments, 32 * warps, shared, code=rows)


def launch(
    spec: KernelSpec, shape: Shape, operands: Sequence[int], c: Context, arrivals: Tensor
) -> Tensor:
    """`arrivals` is `shape.columns` int32 zeros, which kernels of one stream can share."""
    device = c.keys.get_device()
    splits = shape.tiling(describe(device).multiprocessors)[2]
    out = c.keys.new_empty(shape.batch, shape.heads, shape.value_size)
    floats = shape.columns * splits * shape.block_heads * (shape.value_size + 2)
    partials = out.new_empty(floats if splits > 1 else 0, dtype=torch.float32)
    tensors = c.keys, c.values, out, c.mask, c.first, c.slot, c.sinks, partials, arrivals
    strides = (0 if len(t) == 1 else t.stride(0) for t in (c.mask, c.first))
    numbers = c.keys.shape[2], *strides, c.window, c.scale, c.soft_cap
    arguments = _Arguments(tuple(operands), *map(address, tensors), *numbers)
    load_kernel(spec, device).launch((shape.columns, splits), arguments)
    return out


def _launch(q: Tensor, *arguments: Any) -> Tensor:
    c, q = Context(*arguments), q.contiguous()
    shape = Shape.of(q, c.keys, c.values, c.mask)
    spec = kernel_spec(shape, describe(q.get_device()).multiprocessors, False, False)
    return launch(spec, shape, [q.data_ptr()], c, q.new_zeros(shape.columns, dtype=torch.int32))


_attend = define(
    "decode_attention(Tensor q, Tensor keys, Tensor values, Tensor slot, Tensor mask, "
    "Tensor first, Tensor? sinks, int window, float scale, float soft_cap) -> Tensor",
    reference,
    _launch,
    fake=lambda q, keys, values, *_: q.new_empty(*q.shape[:2], values.shape[3]),
)
