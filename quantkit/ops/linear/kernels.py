"""The three fused matmul kernels as plain data: template arguments, shared memory and grid."""

from ctypes import Structure, c_float, c_int, c_int64, c_void_p
from typing import NamedTuple

import torch

from quantkit.ops.activation import activation_constant
from quantkit.ops.packed import WEIGHT_FIELDS, weight_type
from quantkit.runtime.gpu import Gpu
from quantkit.runtime.launch import KernelSpec, TensorMap, fields, instantiate
from quantkit.schemes import Scheme
from quantkit.sizes import ceil_div


class Routes(Structure):
    _fields_ = (
        *fields(c_void_p, "ids tiles tile_count"),
        *fields(c_int, "experts copies ids_are_old"),
        *fields(c_float, "limit alpha up_offset"),
        ("padding", c_int * 2),
    )


class LinearArgs(Structure):
    _fields_ = (
        *WEIGHT_FIELDS,
        *fields(c_void_p, "x bias y"),
        ("x_stride", c_int64),
        ("tokens", c_int),
        ("routes", Routes),
        ("x_scales", c_void_p),
    )


class HopperArgs(Structure):
    _fields_ = (*fields(TensorMap, "x_map weight_map"), ("linear", LinearArgs))


class Layer(NamedTuple):
    """Everything but M that a kernel is compiled for."""

    n: int
    k: int
    scheme: Scheme
    dtype: torch.dtype
    scale_dtype: torch.dtype
    activation: str | None = None
    gate: str | None = None  # "halves" or "interleaved"
    routed: bool = False  # the weight is a stack of experts
    fp8: bool = False  # the activations are rounded to e4m3

    def instantiate(self, template: str, *tile: int) -> str:
        weight = weight_type(self.scheme, self.scale_dtype, self.n, self.k)
        gate = f"Gate::{self.gate or 'none'}"
        form = activation_constant(self.activation), gate, self.routed, self.fp8
        return instantiate(template, instantiate("Product", self.dtype, weight, *form), *tile)

    def line_bytes(self, tokens: int, channels: int) -> int:
        """Shared memory for 64 inputs of both operands."""
        return (64 if self.fp8 else 128) * tokens + 8 * self.scheme.bits * channels


class DecodeTile(NamedTuple):
    """csrc/linear_decode.cuh"""

    tokens: int
    tiles: int
    warps: int
    depth: int
    prefetch_lines: int
    blocks: int

    @property
    def channels(self) -> int:
        return 16 * self.tiles

    def spec(self, layer: Layer) -> KernelSpec:
        instance = layer.instantiate("linear_decode", *self)
        return KernelSpec("linear_decode.cuh", instance, LinearArgs, 32 * self.warps)

    def grid(self, m: int, layer: Layer, gpu: Gpu) -> tuple[int, int]:
        return ceil_div(layer.n, self.channels), 1


class BatchTile(NamedTuple):
    """csrc/linear_batch.cuh"""

    tokens: int
    channels: int
    split: int
    tiles: int  # of 16 channels, in a warp
    stages: int = 4

    @property
    def warps(self) -> int:
        return self.split * self.channels // (16 * self.tiles)

    def shared_bytes(self, layer: Layer) -> int:
        stages = self.stages * layer.line_bytes(self.tokens, self.channels)
        return self.split * max(stages, 4 * self.tokens * self.channels * (self.split > 1))

    def spec(self, layer: Layer) -> KernelSpec:
        instance = layer.instantiate("linear_batch", *self)
        return KernelSpec(
            "linear_batch.cuh", instance, LinearArgs, 32 * self.warps, self.shared_bytes(layer)
        )

    def grid(self, m: int, layer: Layer, gpu: Gpu) -> tuple[int, int]:
        return ceil_div(layer.n, self.channels), ceil_div(m, self.tokens)


class HopperTile(NamedTuple):
    """csrc/linear_hopper.cuh"""

    tokens: int
    channels: int
    slices: int
    split: int
    stage_lines: int
    stages: int
    blocks: int  # on one multiprocessor
    own_inbox: bool = False

    @property
    def consumers(self) -> int:
        return self.slices * self.channels // 64

    def box_tokens(self, m: int) -> int:
        """How many tokens each tile really takes."""
        return ceil_div(m, ceil_div(m, self.tokens))

    def weight_matrix(self, layer: Layer, experts: int = 1) -> tuple[int, ...]:
        """The packed bytes as `tensor_map` takes them: rows, columns, stride and a box's size."""
        rows, lines, line_bytes = layer.scheme.packed_shape((layer.n, layer.k))
        box = self.channels // layer.scheme.channels_per_line // (1 + (layer.gate == "halves"))
        return experts * rows, lines * line_bytes, lines * line_bytes, box, line_bytes

    def stage_bytes(self, layer: Layer) -> int:
        line = 1024 * ceil_div(layer.line_bytes(self.tokens, self.channels), 1024)
        return self.slices * self.stage_lines * line

    def shared_bytes(self, layer: Layer) -> int:
        parts = self.split * self.slices
        inbox = 2048 * self.consumers * parts * ceil_div(self.tokens // 8, parts)
        sizes = self.stages * self.stage_bytes(layer), inbox if parts > 1 else 0
        barriers = 8 * (2 * self.stages + 4 * self.consumers)
        return (sum(sizes) if self.own_inbox else max(sizes)) + barriers

    def spec(self, layer: Layer) -> KernelSpec:
        moves_registers = self.consumers > 1 and self.tokens >= 128
        threads = 128 * self.consumers + (128 if moves_registers else 32)
        instance = instantiate("linear_hopper", layer.instantiate("HopperBlock", *self))
        return KernelSpec(
            "linear_hopper.cuh", instance, HopperArgs, threads, self.shared_bytes(layer), self.split
        )

    def grid(self, m: int, layer: Layer, gpu: Gpu) -> tuple[int, int]:
        tiles = ceil_div(m, self.tokens) * ceil_div(layer.n, self.channels)
        if self.split * self.slices > 1:
            return tiles * self.split, 1
        # Equal shares: the few blocks of a short last wave could not keep the memory busy.
        waves = ceil_div(tiles, gpu.multiprocessors * self.blocks)
        return ceil_div(tiles, waves), 1


Tile = DecodeTile | BatchTile | HopperTile
