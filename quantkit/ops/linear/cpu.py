"""The matmul where our kernels do not run: torch's packed CPU kernels, or plain torch."""

import functools
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from quantkit import compat
from quantkit.errors import warn_once
from quantkit.schemes import layout_cpu
from quantkit.weight import FLOAT_DTYPES, QuantizedWeight

Product = Callable[[Tensor, int | None, Tensor | None], Tensor]  # of x [M, K], an expert and a bias

MOST_ROWS = 32  # with more, it is quicker to dequantize
_TABLES: Any = WeakIdKeyDictionary()  # by the scales: their state, and each expert's table
_LARGE = 1 << 18  # weights in a matrix whose product outlasts the Python around it
_TILE = 1 << 22  # weights dequantized at a time: smaller tiles cost BLAS more than the cache saves
_multiplies_bfloat16 = functools.cache(compat.cpu_multiplies_bfloat16)


def linear(x: Tensor, w: QuantizedWeight, bias: Tensor | None) -> Tensor:
    return product_with(w, x)(x.reshape(-1, w.shape[1]), None, bias).view(*x.shape[:-1], w.shape[0])


def product_with(w: QuantizedWeight, like: Tensor) -> Product:
    """For rows of the dtype and device of `like`, through `w` or through one expert of it."""
    data = w.for_cpu_kernels() if like.is_cpu and like.numel() else None
    if data is None and like.is_cpu and (reason := w.scheme.why_no_cpu_kernel()):
        warn_once(
            "dequantizing for each product, which is slower than dense: of torch's CPU kernels "
            f"{reason}; they take int4, and int8 with one scale per channel"
        )

    def product(x: Tensor, expert: int | None, bias: Tensor | None) -> Tensor:
        if data is not None and x.dtype == torch.bfloat16 and x.shape[0] <= MOST_ROWS:
            y = CpuMatmul(w, data, expert)(padded(x))
            return y if bias is None else y.add_(bias)
        matrix = w if expert is None else w.expert(expert)
        if data is None:
            return _plain_product(x, matrix, bias)
        own = data if expert is None else torch.unflatten(data, 0, (w.shape[0], -1))[expert]
        return _tiled_product(padded(x), matrix, own, bias)

    return product


def is_large(w: QuantizedWeight) -> bool:
    return w.shape[-2:].numel() >= _LARGE


def takes_decode_step(x: Tensor, w: QuantizedWeight) -> bool:
    """Whether x is one new token in each of a few sequences, which `decode_step` can multiply."""
    shape, dtype = x.shape, x.dtype
    if shape[1:] != (1, w.shape[1]) or not 0 < shape[0] <= MOST_ROWS or w.order is not None:
        return False
    suits = dtype == torch.bfloat16 or (is_large(w) and dtype in FLOAT_DTYPES)
    return suits and w.for_cpu_kernels() is not None


def decode_step(x: Tensor, w: QuantizedWeight, bias: Tensor | None) -> Tensor:
    """In bfloat16, whatever x's dtype."""
    y = CpuMatmul(w, w.storage)(padded(_in_bfloat16(x[:, 0]))).to(x.dtype)
    return (y if bias is None else y.add_(bias))[:, None]


def bind_decode_step(
    x: Tensor, w: QuantizedWeight, bias: Tensor | None, y: Tensor
) -> Callable[[], object]:
    """A function that leaves `decode_step` of what x then holds in y, with the least Python."""
    kernel, x, y = CpuMatmul(w, w.storage), x[:, 0], y[:, 0]
    staged = padded(_in_bfloat16(x))
    columns = None if staged is x else staged[:, : x.shape[1]]

    def step() -> None:
        if columns is not None:
            columns.copy_(x)
        y.copy_(kernel(staged))
        if bias is not None:
            y.add_(bias)

    return step


def _in_bfloat16(x: Tensor) -> Tensor:
    if x.dtype == torch.bfloat16:
        return x
    warn_once("on a CPU, decode steps multiply in bfloat16, for speed; fuse=False avoids that")
    return x.bfloat16()


def _plain_product(x: Tensor, w: QuantizedWeight, bias: Tensor | None) -> Tensor:
    pieces = []
    for rows, codes in w.code_pieces():  # so that the dense weight never exists
        zeros = None if w.zeros is None else w.zeros[rows]
        dense = w.scheme.decode(codes, w.scales[rows], zeros, x.dtype)
        pieces.append(F.linear(x, dense, None if bias is None else bias[rows]))
    return torch.cat(pieces, -1)


def _tiled_product(x: Tensor, w: QuantizedWeight, data: Tensor, bias: Tensor | None) -> Tensor:
    """Where torch only imitates 16-bit arithmetic, float32 is several times faster."""
    is_native = x.dtype == torch.bfloat16 and _multiplies_bfloat16()
    gains = x.itemsize == 2 and not is_native and len(x) > MOST_ROWS
    if not gains and is_large(w):
        warn_once(
            "on a CPU, this product dequantizes its weight, which is slower than dense; "
            f"bfloat16 avoids that for up to {MOST_ROWS} tokens, and a GPU for any number"
        )
    result, (blocks, block, *_) = x.dtype, data.shape
    x, step = x if is_native else x.float(), max(1, _TILE // block // x.shape[1])
    scales, zeros = by_even_groups(w)
    y = x.new_empty(len(x), n := w.shape[0])
    for start in range(0, blocks, step):
        tile, columns = data[start : start + step], slice(start * block, (start + step) * block)
        own_zeros = None if zeros is None else zeros[:, columns]
        dense = w.scheme.cpu.dequantize(tile, scales[:, columns], own_zeros)
        dense = dense[:, : max(n - columns.start, 0)].to(x.dtype)
        if bias is None:
            torch.mm(x, dense, out=y[:, columns])
        else:
            torch.addmm(bias[columns].to(x.dtype), x, dense, out=y[:, columns])
    return y.to(result)


class CpuMatmul:
    """For one matrix. It takes bfloat16, since torch's kernels are 40 times slower in any other."""

    def __init__(self, w: QuantizedWeight, data: Tensor, expert: int | None = None) -> None:
        rows = data.view(*w.shape[:-2], -1, data.shape[2]).view(torch.uint8)
        self._w, self._expert, self._rows = w, expert, rows if expert is None else rows[expert]
        self._state: object = None

    def __call__(self, x: Tensor) -> Tensor:
        """[M, N], for x [M, K] as `padded` gives it."""
        scales, zeros = self._w.scales, self._w.zeros
        state = compat.version_of(scales), zeros is None or compat.version_of(zeros)
        if state != self._state:  # they may be edited in place
            self._state, self._table = state, _shared_table(self._w, self._expert, state)
        y = self._w.scheme.cpu.matmul(x, self._rows, self._table)
        return y if y.shape[1] == (n := self._w.shape[-2]) else y[:, :n].contiguous()


def padded(x: Tensor) -> Tensor:
    padding = -x.shape[1] % layout_cpu.K_MULTIPLE
    if padding or not x.is_contiguous() or x.data_ptr() % 64:  # the kernels use aligned loads
        return F.pad(x.contiguous(), (0, padding))
    return x


def _shared_table(w: QuantizedWeight, expert: int | None, versions: object) -> Tensor:
    state = versions, [t.data_ptr() for t in (w.scales, w.zeros) if t is not None]
    known_state, tables = _TABLES.get(w.scales, (None, {}))
    if known_state != state:
        _TABLES[w.scales] = state, (tables := {})
    if expert not in tables:
        scales, zeros = by_even_groups(w if expert is None else w.expert(expert))
        tables[expert] = w.scheme.cpu.table(scales.float(), zeros)
    return cast(Tensor, tables[expert])


def by_even_groups(w: QuantizedWeight) -> tuple[Tensor, Tensor | None]:
    """Scales and zero points as [groups, padded N], in groups of a width that the kernel takes."""
    n, k = w.shape
    padded_k, padding = k + -k % layout_cpu.K_MULTIPLE, (0, -n % layout_cpu.ROW_MULTIPLE)
    width = w.scheme.cpu.group_width(padded_k, w.scheme.group_size)
    starts = torch.arange(0, padded_k, width, device="cpu").clamp(max=k - 1)
    groups = starts // w.scheme.group_width(k)
    zeros = None if w.zeros is None else F.pad(w.zeros.t()[groups], padding)
    return F.pad(w.scales.detach().t()[groups], padding), zeros
