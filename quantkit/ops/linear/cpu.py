"""The matmul where our CUDA kernels do not run: those for CPUs, or plain torch."""

import functools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from quantkit import compat
from quantkit.ops import packed
from quantkit.ops.linear import cpu_kernels
from quantkit.schemes.layout import LINE_INPUTS
from quantkit.weight import QuantizedWeight, rows_per_piece

_TILE = 1 << 21  # weights dequantized at a time: smaller tiles cost BLAS more than the cache saves
_LINES_PER_THREAD = 256  # with fewer, waking a thread takes longer than its work
_ROWS_AT_ONCE = 4 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 2  # in registers
_multiplies_bfloat16 = functools.cache(compat.cpu_multiplies_bfloat16)


def linear(x: Tensor, w: QuantizedWeight, bias: Tensor | None) -> Tensor:
    *leading, k = x.shape
    rows = x.reshape(math.prod(leading), k)
    if not (x.is_cpu and len(rows)):
        y = _plain_product(rows, w, bias)
    elif len(rows) > _most_rows(x.dtype):
        y = _tiled_product(rows, w, bias)
    else:
        rows = rows.float() if x.dtype == torch.float16 else rows
        rows = (F.pad(rows, (0, -k % LINE_INPUTS)) if k % LINE_INPUTS else rows).contiguous()
        bias = None if bias is None else bias.to(rows.dtype).contiguous()
        bind(rows, w, bias, y := rows.new_empty(len(rows), w.shape[0]))()
    return y.to(x.dtype).view(*leading, w.shape[0])


def _most_rows(dtype: torch.dtype) -> int:
    """With more, it is quicker to dequantize, and far sooner so where BLAS has bfloat16."""
    return 12 if dtype == torch.bfloat16 and _multiplies_bfloat16() else 32


def can_bind(x: Tensor, w: QuantizedWeight, bias: Tensor | None, y: Tensor) -> bool:
    is_few = 0 < x.numel() <= _most_rows(x.dtype) * x.shape[-1] and x.shape[-1] % LINE_INPUTS == 0
    operands = [tensor for tensor in (x, bias, y) if tensor is not None]
    is_plain = all(t.is_contiguous() and t.dtype == x.dtype != torch.float16 for t in operands)
    return is_few and is_plain


def bind(x: Tensor, w: QuantizedWeight, bias: Tensor | None, y: Tensor) -> Callable[[], None]:
    """A function that leaves in y the product of what x then holds, with the least Python."""
    (w, weight), rows = _operands(w), x.numel() // x.shape[-1]
    tile, items, lines = min(rows, _ROWS_AT_ONCE), *w.qweight.shape[:2]
    kernel = cpu_kernels.matmul(w.scheme, w.scales.dtype, x.dtype, tile, bias is not None)
    staged = x.new_empty(rows * lines * cpu_kernels.staged_per_line(w.scheme), dtype=torch.float32)
    addresses = (0 if t is None else t.data_ptr() for t in (x, staged, bias, y))
    call = functools.partial(
        kernel, items, _LINES_PER_THREAD // (lines * rows) + 1, *weight, *addresses, rows
    )
    vars(call)["memory"] = w, x, staged, bias, y
    return call


def _operands(w: QuantizedWeight) -> tuple[QuantizedWeight, tuple[int, ...]]:
    w, addresses = packed.addressable(w)
    return w, (*addresses, *w.scales.shape, w.qweight.shape[1])


def _tiled_product(x: Tensor, w: QuantizedWeight, bias: Tensor | None) -> Tensor:
    """Where torch only imitates 16-bit arithmetic, float32 is several times faster."""
    x = x if x.dtype == torch.bfloat16 and _multiplies_bfloat16() else x.float()
    (w, weight), (n, k), r = _operands(w), w.shape, w.scheme.channels_per_line
    kernel = cpu_kernels.dequantize(w.scheme, w.scales.dtype, x.dtype)
    items, lines, _ = w.qweight.shape
    step = math.ceil(items / math.ceil(n * k / _TILE))
    dense, y = x.new_empty(step * r, lines * LINE_INPUTS), x.new_empty(len(x), n)
    for first in range(0, items, step):
        count, columns = min(step, items - first), slice(first * r, (first + step) * r)
        kernel(count, _LINES_PER_THREAD // lines + 1, *weight, dense.data_ptr(), first)
        tile = dense[: min(count * r, n - first * r), :k].t()
        if bias is None:
            torch.mm(x, tile, out=y[:, columns])
        else:
            torch.addmm(bias[columns].to(x.dtype), x, tile, out=y[:, columns])
    return y


def _plain_product(x: Tensor, w: QuantizedWeight, bias: Tensor | None) -> Tensor:
    pieces = []
    step = rows_per_piece(w.shape[1], w.device)
    for start in range(0, w.shape[0], step):  # so that the dense weight never exists
        dense = w.rows(start, start + step).stored_columns(x.dtype)
        pieces.append(F.linear(x, dense, None if bias is None else bias[start : start + step]))
    return torch.cat(pieces, -1)
