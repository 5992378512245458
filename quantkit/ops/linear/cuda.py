"""Launch the fused matmul kernels."""

import functools
import itertools
from collections.abc import Iterable
from ctypes import Structure
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from quantkit.errors import warn_once
from quantkit.ops import packed
from quantkit.ops.activation import ACTIVATIONS
from quantkit.ops.linear import fp8
from quantkit.ops.linear.kernels import DecodeTile, HopperArgs, HopperTile, Layer, LinearArgs
from quantkit.ops.linear.tiles import choose_tile
from quantkit.runtime.gpu import describe, why_no_kernels
from quantkit.runtime.launch import CudaKernel, load_kernel, load_kernels, tensor_map
from quantkit.schemes import FORMATS
from quantkit.weight import FLOAT_DTYPES, QuantizedWeight


class Plan(NamedTuple):
    """All that follows from shapes and dtypes, worked out once to keep eager calls cheap."""

    kernel: CudaKernel
    grid: tuple[int, int]
    m: int
    k: int
    y_shape: tuple[int, ...]
    box_tokens: int  # this and the next are for TMA, and empty for kernels without it
    weight_matrix: tuple[int, ...]
    is_fp8: bool


def launch(plan: Plan, x: Tensor, w: QuantizedWeight, bias: Tensor | None) -> Tensor:
    kernel, grid, m, k, y_shape, box_tokens, weight_matrix, is_fp8 = plan
    y, address, stride = x.new_empty(y_shape), x.data_ptr(), k
    if k % 8 or address % 16 or not x.is_contiguous():
        x = aligned_rows(x.reshape(m, k))
        address, stride = x.data_ptr(), x.stride(0)
    bias = None if bias is None else bias.contiguous()
    _owner, pointers = packed.addressable(w)
    arguments: Structure = LinearArgs(
        *pointers, address, 0 if bias is None else bias.data_ptr(), y.data_ptr(), stride, m
    )
    if is_fp8:
        x, scales = fp8.launch(x, address, stride, m, k)
        address, arguments.x_scales = x.data_ptr(), scales.data_ptr()
        k = stride = x.shape[1]
    if box_tokens:
        x_map = tensor_map(kernel.device, address, x.itemsize, m, k, stride, box_tokens)
        arguments = HopperArgs(
            x_map, tensor_map(kernel.device, pointers[0], 1, *weight_matrix), arguments
        )
    kernel.launch(grid, arguments)
    return y


def aligned_rows(x: Tensor) -> Tensor:
    """x as kernels read it: rows that start on 16 bytes and fill whole 16-byte units."""
    k = x.shape[1]
    if k % 8:
        return F.pad(x.contiguous(), (0, -k % 8))
    if x.stride(1) == 1 and x.stride(0) >= k and x.stride(0) % 8 == 0 and x.data_ptr() % 16 == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def compile_for(
    weights: Iterable[tuple[QuantizedWeight, torch.dtype]], counts: Iterable[int], device: int
) -> None:
    """Load the kernels that these weights need for x of their dtype and these counts of tokens."""
    layers = (
        Layer(w.shape[0], w.shape[1], w.scheme, dtype, w.dtype)
        for w, dtype in weights
        if dtype.itemsize == 2
    )
    tiles = [
        (choose_tile(m, layer, describe(device)), layer)
        for layer, m in itertools.product(layers, counts)
        if m
    ]
    load_kernels((tile.spec(layer) for tile, layer in tiles if tile), device)


def find_plan(
    x: Tensor, w: QuantizedWeight, activation: str | None, gated: bool, is_fp8: bool
) -> Plan | None:
    """None where no fused kernel applies, or where dequantizing for cuBLAS serves better."""
    scheme, scales = w.scheme, w.scales
    # Plain values hash several times faster than a Scheme.
    return _plan(
        (x.shape, x.dtype, x.get_device()),
        (w.shape, scales.dtype, scales.get_device()),
        (scheme.format, scheme.group_size, scheme.zero_point),
        activation,
        gated,
        is_fp8,
    )


@functools.lru_cache(8192)
def _plan(
    x: tuple[torch.Size, torch.dtype, int],
    w: tuple[torch.Size, torch.dtype, int],
    scheme: tuple[str, int, bool],
    activation: str | None,
    gated: bool,
    is_fp8: bool,
) -> Plan | None:
    (x_shape, dtype, device), (w_shape, scale_dtype, w_device) = x, w
    if x_shape[-1:] != w_shape[1:] or device != w_device or activation not in ACTIVATIONS:
        return None  # the caller's checks name the fault
    (n, k), m = w_shape, x_shape[:-1].numel()
    if not m or dtype not in FLOAT_DTYPES or why_no_kernels(device):
        return None
    if dtype == torch.float32:
        warn_once(
            "float32 activations dequantize each weight for cuBLAS; "
            "use float16 or bfloat16 for the fused kernels"
        )
        return None
    layer = Layer(n, k, FORMATS[scheme[0]](*scheme[1:]), dtype, scale_dtype, activation, fp8=is_fp8)
    tile = choose_tile(m, layer, gpu := describe(device))
    in_halves = isinstance(tile, HopperTile) and n % 8 == 0  # of whole lines
    if tile is None or (gated and not (isinstance(tile, DecodeTile) or in_halves)):
        return None
    layer = layer._replace(gate="halves" if gated else None)
    return Plan(
        load_kernel(tile.spec(layer), device),
        tile.grid(m, layer, gpu),
        m,
        k,
        (*x_shape[:-1], n // 2 if gated else n),
        tile.box_tokens(m) if isinstance(tile, HopperTile) else 0,
        tile.weight_matrix(layer) if isinstance(tile, HopperTile) else (),
        is_fp8,
    )
