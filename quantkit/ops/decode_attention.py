"""Attention of a few new tokens to a cache, whose address and length lie on the device."""

import functools
from collections.abc import Sequence
from ctypes import Structure, c_char, c_float, c_int, c_int64, c_void_p
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantkit.compat import SDPA
from quantkit.ops.dispatch import define
from quantkit.ops.operands import address
from quantkit.runtime.gpu import describe
from quantkit.runtime.launch import KernelSpec, fields, instantiate, load_kernel
from quantkit.sizes import ceil_div

MOST_OPERANDS = 24  # of csrc/rows.cuh
_MOST_SPLITS = 32  # as in the kernel


class Context(NamedTuple):
    """What the queries attend to, and how. `AttentionArgs` of the kernel explains the fields.

    Each query is the next token of a sequence or, in a chain, all are those of one sequence.
    """

    place: Tensor  # the addresses of keys and values, their capacity, and their first token
    counts: Tensor  # of the cache's tokens, and of the queries that are no padding
    mask: Tensor  # [queries or 1, any width that holds the text]
    first: Tensor
    sinks: Tensor | None
    is_chain: bool
    window: int
    scale: float
    soft_cap: float


def has_kernel(dtype: torch.dtype, key_size: int, value_size: int) -> bool:
    sizes = key_size, value_size
    return dtype.itemsize == 2 and all(size % 8 == 0 and size <= 256 for size in sizes)


def first_visible(mask: Tensor) -> Tensor:
    """For each row of a mask, a token before which all are hidden."""
    visible = mask if mask.dtype == torch.bool else mask > torch.finfo(mask.dtype).min
    tokens = torch.arange(mask.shape[-1], device=mask.device, dtype=torch.float32)
    return (-torch.where(visible, -tokens, -mask.shape[-1]).amax(-1)).int()


def decode_attention(q: Tensor, key: Tensor, value: Tensor, context: Context) -> Tensor:
    """[queries, heads, value size] for [queries, heads, D]. The key and value join the cache.

    The results for padding repeat the last real one. quantkit/fusion/ folds the work that makes the
    three inputs into the same kernel.
    """
    return _attend(q, key, value, *context)


def attend(
    q: Tensor, keys: Tensor, values: Tensor, mask: Tensor, sinks: Any, scale: float, cap: float
) -> Tensor:
    """In plain torch, for keys [queries or 1, KV heads, tokens, D] and a mask [queries, tokens]."""
    # The heads that share keys pass for several queries, which is up to nine times as fast.
    q, mask = torch.unflatten(q, 1, (keys.shape[1], -1)), mask[:, None, None]
    is_plain = not cap and sinks is None and mask.dtype in (torch.bool, q.dtype)
    if is_plain and q.is_cpu and len(q) == len(keys):
        return SDPA(q, keys, values, mask, scale=scale).flatten(1, 2)
    wide = torch.promote_types(q.dtype, torch.float32)
    scores = q.to(wide) @ keys.to(wide).mT * scale
    if cap:
        scores = torch.tanh(scores / cap) * cap
    scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    total = scores.logsumexp(-1, keepdim=True).clamp(min=torch.finfo(wide).min)
    if sinks is not None:
        total = torch.logaddexp(total, sinks.to(wide).view(keys.shape[1], -1, 1))
    return ((scores - total).exp() @ values.to(wide)).flatten(1, 2).to(q.dtype)


def reference(q: Tensor, key: Tensor, value: Tensor, *arguments: Any) -> Tensor:
    """For a cache in the host's memory."""
    c = Context(*arguments)
    (*addresses, capacity, first), (length, live, *_) = c.place.tolist(), c.counts.tolist()
    start, end = max(length + 1 - c.window, 0), length + (live if c.is_chain else 1)
    caches = []
    for at, new in zip(addresses, (key, value), strict=True):
        shape = torch.Size((1 if c.is_chain else live, new.shape[1], capacity, new.shape[2]))
        memory = (c_char * (shape.numel() * new.itemsize)).from_address(at)
        cache = torch.frombuffer(memory, dtype=new.dtype).view(shape)
        rows = new[:live].transpose(0, 1) if c.is_chain else new[:live, :, None]
        cache.narrow(2, length - first, end - length).copy_(rows)
        caches.append(cache.narrow(2, start - first, end - start))
    mask = c.mask[:live, start:end]
    if c.is_chain:
        is_old = torch.arange(start, end) <= torch.arange(length, end)[:, None] - c.window
        mask = mask.masked_fill(is_old, False if mask.dtype == torch.bool else -torch.inf)
    y = attend(q[:live], caches[0], caches[1], mask, c.sinks, c.scale, c.soft_cap)
    return y if live == len(q) else y[torch.arange(len(q)).clamp(max=live - 1)]


class _Arguments(Structure):
    _fields_ = (
        ("operands", c_void_p * MOST_OPERANDS),
        *fields(c_void_p, "out place counts mask first sinks partials arrivals"),
        *fields(c_int64, "mask_stride first_stride"),
        *fields(c_int, "queries window"),
        *fields(c_float, "scale soft_cap"),
    )


class Shape(NamedTuple):
    """All that the kernel is compiled for. Neither the capacity nor the length is among it."""

    dtype: torch.dtype
    mask_dtype: torch.dtype
    queries: int
    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    is_chain: bool

    @classmethod
    def of(cls, q: Any, key: Any, value: Any, c: Context) -> "Shape":
        """From tensors, or anything else with their shapes and dtypes."""
        sizes = *q.shape[:2], *key.shape[1:], value.shape[2]
        return cls(q.dtype, c.mask.dtype, *sizes, c.is_chain)  # type: ignore[call-arg]

    @property
    def block_heads(self) -> int:
        group = self.heads // self.kv_heads
        return ceil_div(group, ceil_div(group, 8))

    @property
    def columns(self) -> int:
        """Blocks for each split of the cache."""
        return self.queries * self.kv_heads * ceil_div(self.heads // self.kv_heads, 8)

    @property
    def counters(self) -> int:
        return self.columns * self.block_heads

    def tiling(self, multiprocessors: int) -> tuple[int, int, int]:
        """Warps in a block, the tiles that are worth a block, and the most splits."""
        resident_warps = 12 if max(self.key_size, self.value_size) <= 128 else 8  # by registers
        blocks_each = ceil_div(2 * self.columns, multiprocessors)  # with room for two splits
        warps = max(resident_warps // blocks_each, 4)
        blocks = multiprocessors * resident_warps // warps
        return warps, max(2 * warps, 16), max(min(blocks // self.columns, _MOST_SPLITS), 1)


@functools.cache
def kernel_specs(
    shape: Shape, multiprocessors: int, early: bool, rows: str = ""
) -> list[KernelSpec]:
    """In the order of their launch. `rows` is C++ that defines `NewRows`, for `StoredRows`."""
    warps, split_tiles, _ = shape.tiling(multiprocessors)
    sizes, header = (shape.key_size, shape.value_size), "decode_attention.cuh"
    stored = instantiate("StoredRows", shape.dtype, *sizes)
    common = shape.dtype, shape.mask_dtype, "NewRows" if rows else stored, shape.kv_heads, *sizes
    form = shape.heads // shape.kv_heads, shape.is_chain, early and not shape.is_chain
    instance = instantiate("decode_attention", *common, *form, warps, split_tiles)
    shared = 4 * warps * shape.block_heads * (shape.value_size + 4)
    append = KernelSpec(header, instantiate("append_chain", *common), _Arguments, 64, code=rows)
    last = KernelSpec(header, instance, _Arguments, 32 * warps, shared, code=rows)
    return [append, last] if shape.is_chain else [last]


def launch(
    specs: list[KernelSpec], shape: Shape, operands: Sequence[int], c: Context, arrivals: Tensor
) -> Tensor:
    """`arrivals` is `shape.counters` int32 zeros, which kernels of one stream can share."""
    device = arrivals.get_device()
    blocks = shape.columns * shape.tiling(describe(device).multiprocessors)[2]
    out = arrivals.new_empty(shape.queries, shape.heads, shape.value_size, dtype=shape.dtype)
    floats = blocks * shape.block_heads * (shape.value_size + 2)
    partials = out.new_empty(floats, dtype=torch.float32)
    tensors = out, c.place, c.counts, c.mask, c.first, c.sinks, partials, arrivals
    strides = (0 if len(t) == 1 else t.stride(0) for t in (c.mask, c.first))
    numbers = *strides, shape.queries, c.window, c.scale, c.soft_cap
    arguments = _Arguments(tuple(operands), *map(address, tensors), *numbers)
    if shape.is_chain:
        load_kernel(specs[0], device).launch((shape.queries, shape.kv_heads), arguments)
    load_kernel(specs[-1], device).launch((blocks, 1), arguments)
    return out


def _launch(q: Tensor, key: Tensor, value: Tensor, *arguments: Any) -> Tensor:
    c, rows = Context(*arguments), [x.contiguous() for x in (q, key, value)]
    shape = Shape.of(q, key, value, c)
    specs = kernel_specs(shape, describe(q.get_device()).multiprocessors, False)
    arrivals = q.new_zeros(shape.counters, dtype=torch.int32)
    return launch(specs, shape, [x.data_ptr() for x in rows], c, arrivals)


_attend = define(
    "decode_attention(Tensor q, Tensor key, Tensor value, Tensor place, Tensor counts, "
    "Tensor mask, Tensor first, Tensor? sinks, bool is_chain, int window, float scale, "
    "float soft_cap) -> Tensor",
    reference,
    _launch,
    fake=lambda q, key, value, *_: q.new_empty(*q.shape[:2], value.shape[2]),
)
