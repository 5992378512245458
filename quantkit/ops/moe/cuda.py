"""Launch the kernels of a mixture. No shape and no choice here depends on a value on the device."""

import functools
import math
from ctypes import Structure, c_int, c_int64, c_void_p

import torch
from torch import Tensor

from quantkit.ops import packed
from quantkit.ops.linear.cuda import aligned_rows
from quantkit.ops.linear.kernels import (
    DecodeTile,
    HopperArgs,
    HopperTile,
    Layer,
    LinearArgs,
    Routes,
    Tile,
)
from quantkit.ops.moe.gate import Gate
from quantkit.ops.moe.tiles import choose_tiles, most_token_tiles
from quantkit.ops.operands import address
from quantkit.runtime.gpu import describe, has_kernels
from quantkit.runtime.launch import (
    CudaKernel,
    KernelSpec,
    fields,
    instantiate,
    launch_over,
    load_kernel,
    tensor_map,
)
from quantkit.sizes import ceil_div
from quantkit.weight import QuantizedWeight

MOST_EXPERTS = 1024  # one for each thread of the sort
_FEW_ROWS = 16  # whose sums go faster in more threads, with fewer channels each


class _SortArguments(Structure):
    _fields_ = fields(c_void_p, "ids places tiles tile_count") + fields(c_int, "pairs tile_tokens")


class _ScatterArguments(Structure):
    _fields_ = fields(c_void_p, "x places sorted") + fields(c_int64, "x_stride rows")


class _CombineArguments(Structure):
    _fields_ = fields(c_void_p, "results ids places shares y") + fields(c_int64, "tokens experts")


_HELPERS = {
    "sort_by_expert": (_SortArguments, 1024),
    "scatter_rows": (_ScatterArguments, 256),
    "combine_experts": (_CombineArguments, 128),
}


@functools.cache
def kernel_spec(name: str, *arguments: object) -> KernelSpec:
    return KernelSpec("moe.cuh", instantiate(name, *arguments), *_HELPERS[name])


def moe(
    x: Tensor,
    gate_up: QuantizedWeight,
    down: QuantizedWeight,
    ids: Tensor,
    shares: Tensor | None,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    gate: Gate,
) -> Tensor:
    """Without shares, the result of each pair. That of an id out of range is then undefined."""
    # The tiles fetch each half of a gate by whole lines.
    in_epilogue = gate.interleaved or down.shape[2] % gate_up.scheme.channels_per_line == 0
    first, second = _layer(x, gate_up), _layer(x, down)
    if in_epilogue:
        form = "interleaved" if gate.interleaved else "halves"
        first = first._replace(activation=gate.activation, gate=form)
    routing = _Routing(ids, gate_up.shape[0], (first, second))
    h = routing.matmul(0, routing.arrange(x), gate_up, gate_up_bias, gate)
    h = h if in_epilogue else aligned_rows(gate(h))
    results = routing.matmul(1, h, down, down_bias, gate)
    if shares is None:
        return routing.by_pair(results) if routing.places else results.view(*ids.shape, -1)
    return combine(results, routing.ids, routing.experts, routing.places, shares.contiguous())


def expert_linear(x: Tensor, w: QuantizedWeight, ids: Tensor, bias: Tensor | None) -> Tensor:
    routing = _Routing(ids, w.shape[0], (_layer(x, w),))
    y = routing.matmul(0, routing.arrange(x.flatten(0, -2)), w, bias, Gate("silu"))
    return routing.by_pair(y)


def telling_counts(x: Tensor, weights: tuple[QuantizedWeight, ...], top_k: int) -> set[int]:
    """Counts of x's rows that between them launch every kernel that any count would."""
    if not has_kernels(x) or x.itemsize != 2:
        return {1}
    layers, gpu = tuple(_layer(x, w) for w in weights), describe(x.get_device())
    experts = weights[0].shape[0]
    counts = {
        (*choose_tiles(m * top_k, experts, layers, gpu), m > _FEW_ROWS, m * top_k > _FEW_ROWS): m
        for m in range(len(x), 0, -1)
    }
    return set(counts.values())


def _layer(x: Tensor, w: QuantizedWeight) -> Layer:
    return Layer(w.shape[1], w.shape[2], w.scheme, x.dtype, w.dtype, routed=True)


@functools.cache
def _matmul_kernel(tile: Tile, layer: Layer, device: int) -> CudaKernel:
    return load_kernel(tile.spec(layer), device)


class _Routing:
    """The pairs of a token and an expert, as they are given or sorted by expert."""

    def __init__(self, ids: Tensor, experts: int, layers: tuple[Layer, ...]) -> None:
        self.ids, self.pairs, self.experts = ids.long().contiguous(), ids.numel(), experts
        self.layers, self.device = layers, ids.get_device()
        self.tiles = choose_tiles(self.pairs, experts, layers, describe(self.device))
        self.rows, self.places, self.tables = self.pairs, 0, (0, 0)
        if not isinstance(self.tiles[0], DecodeTile):
            self._sort(self.tiles[0].tokens)

    def _sort(self, tokens: int) -> None:
        self.rows += tokens  # the last tile reads on, and TMA is slow past the end of a matrix
        self.token_tiles = most_token_tiles(self.pairs, self.experts, tokens)
        self._scratch = self.ids.new_empty(4 * self.token_tiles + 1 + self.pairs, dtype=torch.int32)
        count = self._scratch.data_ptr() + 16 * self.token_tiles
        self.tables, self.places = (self._scratch.data_ptr(), count), count + 4
        arguments = _SortArguments(
            self.ids.data_ptr(), self.places, *self.tables, self.pairs, tokens
        )
        spec = kernel_spec("sort_by_expert", torch.int64, self.experts)
        launch_over(spec.threads, spec, self.ids, arguments)

    def arrange(self, x: Tensor) -> Tensor:
        """Rows as the first matmul reads them."""
        vectors, x = ceil_div(x.shape[1], 8), aligned_rows(x)
        if not self.places:
            return x
        ordered = x.new_empty(self.rows, 8 * vectors)
        arguments = _ScatterArguments(
            x.data_ptr(), self.places, ordered.data_ptr(), x.stride(0) // 8, len(x)
        )
        spec = kernel_spec("scatter_rows", vectors, self.pairs // len(x))
        launch_over(len(x) * vectors, spec, x, arguments)
        return ordered

    def by_pair(self, results: Tensor) -> Tensor:
        y = combine(results, self.ids.view(-1, 1), self.experts, self.places, None)
        return y.view(*self.ids.shape, -1)

    def matmul(
        self, number: int, x: Tensor, w: QuantizedWeight, bias: Tensor | None, gate: Gate
    ) -> Tensor:
        layer, tile = self.layers[number], self.tiles[number]
        outputs = layer.n // 2 if layer.gate else layer.n
        width = 8 * ceil_div(outputs, 8) if layer.gate else outputs
        y = (x.new_empty if width == outputs else x.new_zeros)(self.rows, width)
        bias = None if bias is None else bias.contiguous()
        _owner, pointers = packed.addressable(w)
        copies = max(self.pairs // len(x), 1)
        routes = Routes(
            self.ids.data_ptr(), *self.tables, self.experts, copies, number > 0, *gate[2:]
        )
        arguments: Structure = LinearArgs(
            *pointers, x.data_ptr(), address(bias), y.data_ptr(), x.stride(0), self.rows, routes
        )
        columns = ceil_div(layer.n, tile.channels)
        grid = columns, self.token_tiles if self.places else self.pairs
        if isinstance(tile, HopperTile):
            x_map = tensor_map(
                self.device, x.data_ptr(), 2, self.rows, layer.k, x.stride(0), tile.tokens
            )
            w_map = tensor_map(
                self.device, pointers[0], 1, *tile.weight_matrix(layer, self.experts)
            )
            arguments = HopperArgs(x_map, w_map, arguments)
            grid = min(math.prod(grid), describe(self.device).multiprocessors * tile.blocks), 1
        _matmul_kernel(tile, layer, self.device).launch(grid, arguments)
        return y


def combine(
    results: Tensor, ids: Tensor, experts: int, places: int, shares: Tensor | None
) -> Tensor:
    """`places` is the address of each pair's row among the results, or 0 if they are in order."""
    (tokens, top_k), width = ids.shape, results.shape[1]
    y, count = results.new_empty(tokens, width), math.gcd(width, 8 if tokens > _FEW_ROWS else 2)
    share_dtype = torch.float32 if shares is None else shares.dtype
    spec = kernel_spec("combine_experts", y.dtype, ids.dtype, share_dtype, width, count, top_k)
    pointers = results.data_ptr(), ids.data_ptr(), places, address(shares), y.data_ptr()
    launch_over(y.numel() // count, spec, y, _CombineArguments(*pointers, tokens, experts))
    return y
