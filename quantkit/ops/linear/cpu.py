"""The matmul where our kernels do not run: torch's packed CPU kernels, or plain torch."""

import functools
import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from quantkit import compat, layout_cpu
from quantkit.errors import warn_once
from quantkit.ops.dispatch import is_traced
from quantkit.weight import FLOAT_DTYPES, QuantizedWeight, decode

Product = Callable[[Tensor, int | None, Tensor | None], Tensor]  # of x [M, K], an expert and a bias

_KERNEL_ROWS = 32  # with more, it is quicker to dequantize
_LARGE = 1 << 18  # weights in a matrix whose product outlasts the Python around it
_TILE = 1 << 22  # weights dequantized at a time: smaller tiles cost BLAS more than the cache saves
_TABLES: dict[int, tuple[Any, ...]] = {}  # by the scales' id: their state, and each expert's table
_multiplies_bfloat16 = functools.cache(compat.cpu_multiplies_bfloat16)


def linear(x: Tensor, w: QuantizedWeight, bias: Tensor | None) -> Tensor:
    *leading, k = x.shape
    rows = math.prod(leading)
    return product_with(w, x)(x.reshape(rows, k), None, bias).view(*leading, w.shape[0])


def product_with(w: QuantizedWeight, like: Tensor) -> Product:
    """For rows of the dtype and device of `like`, through `w` or through one expert of it."""
    data = w.for_cpu_kernels() if like.is_cpu and like.numel() else None
    if data is None and like.is_cpu and (reason := layout_cpu.why_no_kernel(w.scheme)):
        warn_once(
            "dequantizing for each product, which is slower than dense: of torch's CPU kernels "
            f"{reason}; they take int4, and int8 with one scale per channel"
        )
    # The kernels are vectorized for bfloat16 alone.
    kernel = _Kernel(w, data) if data is not None and like.dtype == torch.bfloat16 else None

    def product(x: Tensor, expert: int | None, bias: Tensor | None) -> Tensor:
        if kernel and x.shape[0] <= _KERNEL_ROWS:
            return kernel(x, expert) if bias is None else kernel(x, expert).add_(bias)
        matrix = w if expert is None else w.expert(expert)
        if data is None:
            return _plain_product(x, matrix, bias)
        own = data if expert is None else torch.unflatten(data, 0, (w.shape[0], -1))[expert]
        return _tiled_product(_padded(x), matrix, own, bias)

    return product


def decode_step(x: Tensor, w: QuantizedWeight, bias: Tensor | None) -> Tensor | None:
    """A model's product for one new token in each sequence, or None if x is anything else.

    It takes the least Python. A large one is done in bfloat16 whatever x's dtype, since torch's
    kernels are 40 times slower in any other.
    """
    if is_traced(x) or torch.is_grad_enabled() or compat.is_any_autocast_enabled():
        return None
    (n, k), shape, dtype = w.shape, x.shape, x.dtype
    if shape[1:] != (1, k) or not 0 < shape[0] <= _KERNEL_ROWS or w.order is not None:
        return None
    is_exact = dtype == torch.bfloat16
    if not (is_exact or (n * k >= _LARGE and dtype in FLOAT_DTYPES)):
        return None
    if (data := w.for_cpu_kernels()) is None:
        return None
    if not is_exact:
        warn_once("on a CPU, decode steps multiply in bfloat16, for speed; fuse=False avoids that")
        x = x.bfloat16()
    y = _Kernel(w, data)(x.reshape(-1, k), None).view(shape[0], 1, n)
    y = y if is_exact else y.to(dtype)
    return y if bias is None else y.add_(bias)


def _padded(x: Tensor) -> Tensor:
    padding = -x.shape[1] % layout_cpu.K_MULTIPLE
    if padding or not x.is_contiguous() or x.data_ptr() % 64:  # the kernels use aligned loads
        return F.pad(x.contiguous(), (0, padding))
    return x


def _plain_product(x: Tensor, w: QuantizedWeight, bias: Tensor | None) -> Tensor:
    pieces = []
    for rows, codes in w.code_pieces():  # so that the dense weight never exists
        zeros = None if w.zeros is None else w.zeros[rows]
        dense = decode(codes, w.scales[rows], zeros, w.scheme, x.dtype)
        pieces.append(F.linear(x, dense, None if bias is None else bias[rows]))
    return torch.cat(pieces, -1)


class _Kernel:
    """torch's kernel, with one weight's codes and tables."""

    def __init__(self, w: QuantizedWeight, data: Tensor) -> None:
        # Scales that were replaced or edited in place need new tables.
        scales, zeros = w.scales, w.zeros
        state = [(t.data_ptr(), compat.version_of(t)) for t in (scales, zeros) if t is not None]
        known = _TABLES.get(key := id(scales))
        if known is None or known[0] != state:
            known = _TABLES[key] = state, {}, weakref.ref(scales, lambda _: _TABLES.pop(key, None))
        rows = data.view(*w.shape[:-2], -1, data.shape[2])
        self._w, self._tables = w, known[1]
        self._rows = rows if w.scheme.bits == 8 else rows.view(torch.uint8)

    def __call__(self, x: Tensor, expert: int | None) -> Tensor:
        w, x, rows = self._w, _padded(x), self._rows if expert is None else self._rows[expert]
        if (table := self._tables.get(expert)) is None:
            table = self._tables[expert] = _kernel_table(w if expert is None else w.expert(expert))
        if w.scheme.bits == 8:
            y = compat.int8_matmul(x, rows, table)
        else:
            y = compat.int4_matmul_on_cpu(x, rows, x.shape[1] // table.shape[0], table)
        return y if y.shape[1] == w.shape[-2] else y[:, : w.shape[-2]].contiguous()


def _kernel_table(w: QuantizedWeight) -> Tensor:
    """int8: [N] scales. int4: [groups, N, 2], for weights of (code - 8) * scale + offset."""
    scales = _by_even_groups(w.scales.detach().float(), w)
    if w.scheme.bits == 8:
        return scales[0].to(torch.bfloat16)
    offsets = 0 * scales if w.zeros is None else (8 - _by_even_groups(w.zeros.float(), w)) * scales
    return torch.stack([scales, offsets], -1).bfloat16()


def _by_even_groups(values: Tensor, w: QuantizedWeight) -> Tensor:
    """From [N, groups] to [groups, padded N], in groups of one width that the kernel takes."""
    n, k = w.shape
    padded = k + -k % layout_cpu.K_MULTIPLE
    width = math.gcd(padded, max(w.scheme.group_size, 0), 256) if w.scheme.bits == 4 else padded
    starts = torch.arange(0, padded, width, device="cpu").clamp(max=k - 1)
    groups = starts // w.scheme.group_width(k)
    return F.pad(values.t()[groups], (0, -n % layout_cpu.ROW_MULTIPLE))


def _tiled_product(x: Tensor, w: QuantizedWeight, data: Tensor, bias: Tensor | None) -> Tensor:
    """Where torch only imitates 16-bit arithmetic, float32 is several times faster."""
    is_native = x.dtype == torch.bfloat16 and _multiplies_bfloat16()
    gains = x.itemsize == 2 and not is_native and len(x) > _KERNEL_ROWS
    if not gains and w.shape.numel() >= _LARGE:
        warn_once(
            "on a CPU, this product dequantizes its weight, which is slower than dense; "
            f"bfloat16 avoids that for up to {_KERNEL_ROWS} tokens, and a GPU for any number"
        )
    result, (blocks, block, *_) = x.dtype, data.shape
    x, step = x if is_native else x.float(), max(1, _TILE // block // x.shape[1])
    scales = _by_even_groups(w.scales.detach(), w)
    zeros = None if w.zeros is None else _by_even_groups(w.zeros, w)
    y = x.new_empty(len(x), blocks * block)
    for start in range(0, blocks, step):
        tile, columns = data[start : start + step], slice(start * block, (start + step) * block)
        if w.scheme.bits == 8:
            dense = layout_cpu.as_rows(tile).float().mul_(scales[0, columns, None])
            torch.mm(x, dense.to(x.dtype).t(), out=y[:, columns])
        else:
            dense = _int4_tile(
                tile, scales[:, columns], None if zeros is None else zeros[:, columns]
            )
            halves = (x @ dense.to(x.dtype)).view(len(x), 2, -1, block // 2)
            y[:, columns].view(len(x), -1, 2, block // 2).copy_(halves.transpose(1, 2))
    y = y[:, : w.shape[0]]
    return (y if bias is None else y.add_(bias)).to(result).contiguous()


def _int4_tile(tile: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
    """[K, channels], with the channels of all low nibbles before those of all high ones.

    In that order, every pass runs over long rows.
    """
    (blocks, block, *_), groups = tile.shape, len(scales)

    def in_that_order(values: Tensor) -> Tensor:
        return values.reshape(groups, blocks, 2, -1).transpose(1, 2).reshape(groups, 1, -1)

    # Sixteen bytes move as one element, which is far quicker than bytes.
    runs = tile.view(blocks, -1, block // 2).view(torch.complex128)
    pairs = runs.transpose(0, 1).contiguous().view(torch.uint8).flatten(1)
    codes = pairs.new_empty(len(pairs), 2, pairs.shape[1])
    torch.bitwise_and(pairs, 15, out=codes[:, 0])
    torch.bitwise_right_shift(pairs, 4, out=codes[:, 1])
    codes = codes.view(groups, -1, blocks * block).sub_(
        8 if zeros is None else in_that_order(zeros)
    )
    return codes.view(torch.int8).float().mul_(in_that_order(scales).float()).flatten(0, 1)
