"""The matmul where our kernels do not run: torch's packed CPU kernels, or plain torch."""

import functools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from quantkit import compat
from quantkit.errors import warn_once
from quantkit.ops.linear.cpu_kernel import MOST_ROWS, CpuMatmul, by_even_groups, padded
from quantkit.weight import FLOAT_DTYPES, QuantizedWeight

Product = Callable[[Tensor, int | None, Tensor | None], Tensor]  # of x [M, K], an expert and a bias

_LARGE = 1 << 18  # weights in a matrix whose product outlasts the Python around it
_TILE = 1 << 22  # weights dequantized at a time: smaller tiles cost BLAS more than the cache saves
_multiplies_bfloat16 = functools.cache(compat.cpu_multiplies_bfloat16)


def linear(x: Tensor, w: QuantizedWeight, bias: Tensor | None) -> Tensor:
    *leading, k = x.shape
    rows = math.prod(leading)
    return product_with(w, x)(x.reshape(rows, k), None, bias).view(*leading, w.shape[0])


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
