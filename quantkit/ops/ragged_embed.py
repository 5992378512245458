"""`ops.ragged_embed`: token and position embeddings of sequences laid end to end."""

import functools
from ctypes import Structure, c_int64, c_uint64, c_void_p
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from quantkit.errors import QuantkitError
from quantkit.ops import packed
from quantkit.ops.dispatch import define
from quantkit.ops.operands import address, as_rows, describe, vector_length
from quantkit.runtime.launch import KernelSpec, fields, instantiate, launch_over
from quantkit.sizes import ceil_div
from quantkit.weight import FLOAT_DTYPES, QuantizedWeight

Table = Tensor | QuantizedWeight
_VECTORS = 4  # for each thread: enough loads in flight to cover the wait for its id


def ragged_embed(
    ids: Tensor,
    table: Table,
    position_table: Table | None = None,
    *,
    sequences: Tensor | None = None,
    starts: Tensor | None = None,
    seen: Tensor | None = None,
    offset: int = 0,
    live_tokens: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """out[t] = table[ids[t]] + position_table[p], in `dtype` or the table's.

    Token t belongs to sequence s = sequences[t], and p = seen[s] + t - starts[s] + offset, clamped
    to the position table. What is left out counts as 0. A token whose id or sequence does not exist
    gets a row of NaN. Rows from `live_tokens` on, one number on the device, are zeros.
    """
    _check_indices("ids", ids, ids, None)
    _check_table("table", table, ids, None)
    if position_table is not None:
        _check_table("position_table", position_table, ids, table.shape[1])
        if ids.ndim != 1:
            raise QuantkitError(f"with positions, ids must be flat, not {describe(ids)}")
    elif sequences is not None or starts is not None or seen is not None:
        raise QuantkitError("sequences, starts and seen only apply with a position_table")
    if sequences is not None and starts is None:
        raise QuantkitError("sequences needs starts, the first token of each sequence")
    count = 1 if sequences is None or starts is None else max(starts.numel(), 1)
    _check_indices("sequences", sequences, ids, ids.numel())
    _check_indices("starts", starts, ids, count)
    _check_indices("seen", seen, ids, count)
    _check_indices("live_tokens", live_tokens, ids, 1)
    dtype = dtype or table.dtype
    if dtype not in FLOAT_DTYPES:
        raise QuantkitError(f"embeddings are float16, bfloat16 or float32, not {dtype}")
    if any(getattr(t, "order", None) is not None for t in (table, position_table)):
        raise QuantkitError("a weight with an activation order cannot serve as a table")
    tables = *_flatten(table), *_flatten(position_table)
    return _embed(ids, *tables, table.shape[1], sequences, starts, seen, live_tokens, offset, dtype)


def _check_indices(name: str, value: Tensor | None, ids: Tensor, count: int | None) -> None:
    if value is None and count is not None:
        return
    if (
        not isinstance(value, Tensor)
        or value.dtype not in (torch.int32, torch.int64)
        or value.device != ids.device
        or (count is not None and (value.ndim > 1 or value.numel() != count))
    ):
        shape = "" if count is None else f" [{count}], on the device of the ids"
        raise QuantkitError(
            f"{name} must be an int32 or int64 tensor{shape}, not {describe(value)}"
        )


def _check_table(name: str, table: Table, ids: Tensor, width: int | None) -> None:
    if (
        not isinstance(table, Tensor | QuantizedWeight)
        or len(table.shape) != 2
        or 0 in table.shape
        or table.shape[1] != (width or table.shape[1])
        or table.dtype not in FLOAT_DTYPES
        or table.device != ids.device
    ):
        found = table if isinstance(table, QuantizedWeight) else describe(table)
        raise QuantkitError(
            f"{name} must be a float or quantized [rows, {width or 'width'}] on {ids.device}, "
            f"not {found}"
        )


def _flatten(table: Table | None) -> tuple[Tensor | None, Tensor | None, Tensor | None, str, int]:
    if not isinstance(table, QuantizedWeight):
        return table, None, None, "", 0
    qweight, scales, extra, _, format, group_size = packed.operands(table)
    return qweight, scales, extra, format, group_size


class _Lookup(NamedTuple):
    ids: Tensor
    table: Table
    position_table: Table | None
    sequences: Tensor | None
    starts: Tensor | None
    seen: Tensor | None
    live_tokens: Tensor | None
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, ids: Tensor, *flat: Any) -> "_Lookup":
        """From the registered op's arguments."""
        table, position_table = (
            data if scales is None else packed.from_operands(data, scales, extra, flat[10], *scheme)
            for data, scales, extra, *scheme in (flat[:5], flat[5:10])
        )
        return cls(ids, table, position_table, *flat[11:])


def _rows(table: Table, rows: Tensor, dtype: torch.dtype) -> Tensor:
    rows = rows.clamp(0, table.shape[0] - 1)
    if isinstance(table, QuantizedWeight):
        return table.lookup(rows, dtype)
    return F.embedding(rows, table).to(dtype)


def _reference(*arguments: Any) -> Tensor:
    call = _Lookup.of(*arguments)
    ids = call.ids.flatten().long()
    tokens = torch.arange(len(ids), device=ids.device)
    valid = (ids >= 0) & (ids < call.table.shape[0])
    out = _rows(call.table, ids, call.dtype)
    if call.position_table is not None:
        count = 1 if call.starts is None else call.starts.numel()
        named = torch.zeros_like(ids) if call.sequences is None else call.sequences.flatten()
        sequences = named.clamp(0, count - 1)
        valid &= sequences == named
        positions = tokens + call.offset
        if call.starts is not None:
            positions -= call.starts.flatten()[sequences]
        if call.seen is not None:
            positions += call.seen.flatten()[sequences]
        out = out + _rows(call.position_table, positions, call.dtype)
    out = torch.where(valid[:, None], out, torch.nan)
    if call.live_tokens is not None:
        out = torch.where((tokens < call.live_tokens)[:, None], out, 0.0)
    return out.view(*call.ids.shape, out.shape[1])


def _addressable(table: Table | None) -> tuple[Table | None, str, tuple[int, int, int]]:
    """The table or a copy that the kernel can read, its C++ type, and that type's fields."""
    if table is None:
        return None, "DenseTable<f32, 0>", (0, 0, 0)
    if isinstance(table, QuantizedWeight):
        owner, pointers = packed.addressable(table)
        return owner, packed.weight_type(table.scheme, table.dtype, *table.shape), pointers
    rows = as_rows(table, table.shape[1])
    return (
        rows,
        instantiate("DenseTable", rows.dtype, len(rows)),
        (rows.data_ptr(), rows.stride(0), 0),
    )


class _Arguments(Structure):
    _fields_ = (
        *fields(c_uint64 * 3, "table positions"),  # each a Weight or a DenseTable
        *fields(c_void_p, "ids sequences starts seen live out"),
        *fields(c_int64, "tokens sequence_count offset"),
    )


@functools.cache
def kernel_spec(*types_width_and_length: object) -> KernelSpec:
    instance = instantiate("ragged_embed", *types_width_and_length, _VECTORS)
    return KernelSpec("ragged_embed.cuh", instance, _Arguments, 256)


def _launch(*arguments: Any) -> Tensor:
    call = _Lookup.of(*arguments)
    ids, width = call.ids.contiguous(), call.table.shape[1]
    out = ids.new_empty((*ids.shape, width), dtype=call.dtype)
    tables, types, words = zip(*map(_addressable, (call.table, call.position_table)), strict=True)
    given = call.sequences, call.starts, call.seen, call.live_tokens
    wide = any(t is not None and t.dtype == torch.int64 for t in given)
    index_dtype = torch.int64 if wide else torch.int32
    indices = [None if t is None else t.to(index_dtype).contiguous() for t in given]
    length = vector_length(width, out.itemsize, *(t for t in tables if isinstance(t, Tensor)))
    spec = kernel_spec(call.dtype, *types, ids.dtype, index_dtype, width, length)
    pointers = *words, *map(address, (ids, *indices, out))
    count = 1 if call.starts is None else call.starts.numel()
    threads = ids.numel() * ceil_div(width, length * _VECTORS)
    launch_over(threads, spec, ids, _Arguments(*pointers, ids.numel(), count, call.offset))
    return out


_TABLE = "Tensor? {0}, Tensor? {0}_scales, Tensor? {0}_extra, str {0}_format, SymInt {0}_group"
_embed = define(
    f"ragged_embed(Tensor ids, {_TABLE.format('table')}, {_TABLE.format('positions')}, "
    "SymInt width, Tensor? sequences, Tensor? starts, Tensor? seen, Tensor? live_tokens, "
    "SymInt offset, ScalarType dtype) -> Tensor",
    _reference,
    _launch,
    fake=lambda ids, *flat: ids.new_empty((*ids.shape, flat[10]), dtype=flat[-1]),
)
