"""Launch the fused matmul kernels."""

import functools
import struct
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from quantkit import layout
from quantkit.errors import warn_once
from quantkit.ops import packed
from quantkit.ops.matmul_kernels import HopperTile, Layer
from quantkit.ops.matmul_tiles import choose_tile
from quantkit.runtime.card import describe
from quantkit.runtime.launch import Kernel, load_kernel, tensor_map
from quantkit.scheme import Scheme
from quantkit.weight import QuantizedWeight

_LINEAR_ARGS = struct.Struct("8Q")  # LinearArgs of csrc/linear.cuh


class _Launch(NamedTuple):
    kernel: Kernel
    grid: tuple[int, int]
    box_tokens: int  # the rest is for the copy engine, and this is 0 for kernels without it
    weight_matrix: tuple[int, int, int, int]


def linear(
    x: Tensor, w: QuantizedWeight, bias: Tensor | None, activation: str | None
) -> Tensor | None:
    """The product, or None where dequantizing for cuBLAS serves better."""
    n, k = w.shape
    m, device, scheme = x.numel() // k, x.get_device(), w.scheme
    if not m:
        return x.new_empty((*x.shape[:-1], n))
    launch = _prepare(
        m,
        n,
        k,
        x.dtype,
        w.dtype,
        scheme.bits,
        scheme.group_size,
        scheme.zero_point,
        activation,
        device,
    )
    if launch is None:
        return None
    y = x.new_empty((*x.shape[:-1], n))
    stride = k
    if k % 8 or not x.is_contiguous() or x.data_ptr() % 16:
        x = _aligned_rows(x.reshape(m, k))
        stride = x.stride(0)
    bias = None if bias is None else bias.contiguous()
    _owner, pointers = packed.addressable(w)
    address = x.data_ptr()
    arguments = _LINEAR_ARGS.pack(
        *pointers, address, 0 if bias is None else bias.data_ptr(), y.data_ptr(), stride, m
    )
    if launch.box_tokens:
        x_map = tensor_map(device, address, 2, m, k, stride, launch.box_tokens)
        arguments = x_map + tensor_map(device, pointers[0], 1, *launch.weight_matrix) + arguments
    launch.kernel.launch(launch.grid, arguments)
    return y


def _aligned_rows(x: Tensor) -> Tensor:
    """x as kernels read it: rows that start on 16 bytes and fill whole 16-byte units."""
    k = x.shape[1]
    if k % 8:
        return F.pad(x.contiguous(), (0, -k % 8))
    if x.stride(1) == 1 and x.stride(0) >= k and x.stride(0) % 8 == 0 and x.data_ptr() % 16 == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)


@functools.lru_cache(8192)
def _prepare(
    m: int,
    n: int,
    k: int,
    dtype: torch.dtype,
    scale_dtype: torch.dtype,
    bits: int,
    group_size: int,
    zero_point: bool,
    activation: str | None,
    device: int,
) -> _Launch | None:
    """Keyed by plain values, which hash several times faster than a Scheme."""
    if dtype == torch.float32:
        warn_once(
            "float32 activations dequantize each weight for cuBLAS; "
            "use float16 or bfloat16 for the fused kernels"
        )
        return None
    card = describe(device)
    layer = Layer(n, k, Scheme(bits, group_size, zero_point), dtype, scale_dtype, activation)
    tile = choose_tile(m, layer, card)
    if tile is None:
        return None
    rows, lines, line_bytes = layout.packed_shape((n, k), bits)
    box_rows = tile.channels // layout.channels_per_line(bits)
    return _Launch(
        load_kernel(tile.spec(layer), device),
        tile.grid(m, layer, card),
        tile.tokens if isinstance(tile, HopperTile) else 0,
        (rows, lines * line_bytes, lines * line_bytes, box_rows),
    )
