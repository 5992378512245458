"""Which kernel and tile serve a product: a pure function of its shape and the GPU."""

import itertools
import math
from collections.abc import Iterator

from quantkit.ops.linear.kernels import BatchTile, DecodeTile, HopperTile, Layer, Tile
from quantkit.runtime.gpu import Gpu
from quantkit.sizes import ceil_div

# The widths that csrc/wgmma.cuh has. Each costs a compile, and more would gain next to nothing.
TOKEN_WIDTHS = (16, 32, 48, 64, 80, 96, 112, 128, 144, 176, 256)
# Tokens and channels of each fp8 tile, and its relative time for one product on an H100.
FP8_COSTS = {(256, 128): 1.0, (128, 128): 1.15, (128, 192): 1.15}
BATCH_TILES = [
    *(BatchTile(16, 32, split, 2) for split in (4, 8)),
    *(BatchTile(32, channels, 4, 1) for channels in (32, 48)),
    *(BatchTile(32, channels, 4, 2) for channels in (64, 96, 128)),
    *(BatchTile(64, 128, split, 2) for split in (1, 2)),
    BatchTile(64, 192, 2, 3),
]


def choose_tile(m: int, layer: Layer, gpu: Gpu) -> Tile | None:
    """None means that dequantizing for cuBLAS is faster."""
    if layer.fp8:
        return min(fp8_tiles(layer, gpu), key=lambda tile: _fp8_cost(tile, m, layer, gpu))
    if m <= 8:
        return decode_tile(m, layer, gpu)
    if gpu.capability == 90:
        tile = min(_hopper_tiles(m, layer, gpu), key=lambda t: _nanoseconds(t, m, layer, gpu))
        roomy = tile._replace(own_inbox=tile.tokens == 16 and tile.split > 1)
        return roomy if roomy.shared_bytes(layer) <= shared_limit(tile, gpu) else tile
    if m > 256:
        return None
    batch = min(BATCH_TILES, key=lambda each: _batch_nanoseconds(each, m, layer, gpu))
    return with_stages(batch, layer)


def telling_counts(most: int) -> list[int]:
    """Counts of tokens that between them get every tile that any count up to `most` gets."""
    return [*range(1, 9), *range(TOKEN_WIDTHS[0], most + TOKEN_WIDTHS[0], TOKEN_WIDTHS[0])]


def decode_tile(m: int, layer: Layer, gpu: Gpu) -> DecodeTile:
    """Keep as many loads in flight as registers hold, and all blocks in one wave if possible."""
    narrow = layer.scheme.channels_per_line == 4
    tokens = 4 if m <= 4 else 8
    crowding = ceil_div(ceil_div(layer.n, 16), gpu.multiprocessors)
    long_rows = layer.k >= 8192
    if not narrow:
        tiles, warps, blocks = (1, 16, 2) if crowding <= 4 or long_rows else (1, 8, 4)
    elif crowding == 3 and tokens < 8:
        tiles, warps, blocks = 1, 8, 3
    elif m <= 2:
        tiles, warps, blocks = (1, 16, 2) if crowding <= 4 or long_rows else (1, 4, 7)
    elif crowding <= 2:  # from here on, two tiles share each load of x, which outweighs the codes
        tiles, warps, blocks = crowding, 16, 1
    else:
        tiles, warps, blocks = (2, 8, 2) if crowding <= 4 or long_rows else (2, 4, 4)
    rounds = ceil_div(layer.k, 32 * layer.scheme.channels_per_line)
    warps = min(warps, 1 << (rounds - 1).bit_length())
    in_one_wave, in_several = (24, 4) if narrow and m <= 2 else (16, 8)  # lines to prefetch
    lines = in_one_wave if blocks < 4 else in_several
    return DecodeTile(tokens, tiles, warps, depth=2, prefetch_lines=lines, blocks=blocks)


def with_stages(tile: BatchTile, layer: Layer) -> BatchTile:
    """As many as fit in the 99 KiB of shared memory that the smallest of these GPUs have."""
    room = (99 << 10) // (tile.split * layer.line_bytes(tile.tokens, tile.channels))
    return tile._replace(stages=min(room, tile.stages))


def _batch_nanoseconds(tile: BatchTile, m: int, layer: Layer, gpu: Gpu) -> float:
    """The time of the busiest multiprocessor. The constants are a fit to timings on Hopper."""
    blocks = ceil_div(math.prod(tile.grid(m, layer, gpu)), gpu.multiprocessors)
    lines = 2 * tile.split * ceil_div(layer.k, 128 * tile.split)
    line = tile.channels * (0.4 + 0.027 * tile.tokens) + 0.8 * tile.tokens
    # A scheduler needs two warps to stay busy, and three tiles strain a warp's registers.
    stalls = 1.45 if blocks * tile.warps < 8 else 1.1 if tile.tiles > 2 else 1
    return blocks * (lines * line * stalls + tile.split * tile.tokens * tile.channels / 20)


def _hopper_tiles(m: int, layer: Layer, gpu: Gpu) -> Iterator[HopperTile]:
    # Of the widths that cut x into as many tiles, only the narrowest is of use.
    narrowest = {ceil_div(m, tokens): tokens for tokens in reversed(TOKEN_WIDTHS)}
    widths = narrowest.values(), (64, 128, 192, 256)
    for tokens, channels, slices, split in itertools.product(*widths, (1, 2), (1, 2, 4)):
        consumers = slices * channels // 64
        if consumers > (4 if tokens <= 64 else 3 if tokens <= 176 else 2):
            continue  # too many for the registers
        lines = 2 if tokens <= (128 if consumers == 1 else 64) else 1  # in a stage
        # Where two blocks fit, the next kernel's can also get ready while this one's runs.
        for blocks in (2, 1) if tokens <= 64 and consumers <= 2 else (1,):
            tile = HopperTile(tokens, channels, slices, split, lines, 1, blocks)
            room = shared_limit(tile, gpu) // tile.stage_bytes(layer)
            if room >= 3:
                yield tile._replace(stages=min(room, _useful_stages(tile, m, layer, gpu)))
                break


def fp8_tiles(layer: Layer, gpu: Gpu) -> Iterator[HopperTile]:
    for (tokens, channels), split in itertools.product(FP8_COSTS, (1, 2)):
        tile = HopperTile(tokens, channels, 1, split, 2, 1, 1)
        yield tile._replace(stages=min(shared_limit(tile, gpu) // tile.stage_bytes(layer), 8))


def _fp8_cost(tile: HopperTile, m: int, layer: Layer, gpu: Gpu) -> float:
    blocks = ceil_div(m, tile.tokens) * ceil_div(layer.n, tile.channels) * tile.split
    inputs = layer.k / tile.split + (1024 if tile.split > 1 else 256)  # with the epilogue's worth
    each = tile.tokens * tile.channels * inputs * FP8_COSTS[tile.tokens, tile.channels]
    return ceil_div(blocks, gpu.multiprocessors) * each


def shared_limit(tile: HopperTile, gpu: Gpu) -> int:
    return gpu.shared_bytes // tile.blocks - 1024  # the driver keeps that much for each block


def _useful_stages(tile: HopperTile, m: int, layer: Layer, gpu: Gpu) -> int:
    """48 KiB of weights in flight on each multiprocessor cover the latency. More only queue."""
    resident = ceil_div(tile.grid(m, layer, gpu)[0], gpu.multiprocessors)
    weights = min(resident, tile.blocks) * tile._replace(tokens=0).stage_bytes(layer)
    return min(max(49152 // weights, 8 // tile.stage_lines), 8)


def _nanoseconds(tile: HopperTile, m: int, layer: Layer, gpu: Gpu) -> float:
    """The time of the busiest multiprocessor. The constants are a fit to timings on an H100."""
    blocks = ceil_div(m, tile.tokens) * ceil_div(layer.n, tile.channels) * tile.split
    # Clusters of four leave some multiprocessors over.
    waves = ceil_div(blocks, gpu.multiprocessors * 10 // (11 if tile.split > 2 else 10))
    parts = tile.slices * tile.split
    lines, warpgroups = 2 * ceil_div(layer.k, 128 * parts), waves * tile.consumers
    limits = (
        # Dequantizing and multiplying, which the power limit slows on wide tiles.
        warpgroups * lines * max(37 + 1.11 * tile.tokens, 1.4 * tile.tokens),
        ceil_div(waves, tile.blocks) * lines * 132,  # the latency of one line after another
        waves * tile.slices * lines * layer.line_bytes(tile.tokens, tile.channels) / 128,  # L2
        layer.n * layer.k * layer.scheme.bits / 8 / 2540,  # device memory
    )
    epilogue = warpgroups * tile.tokens * (11.9 if parts > 1 else 0.6)
    start = 187 * waves * (tile.split > 1) + 150 * (tile.split > 2) + 423 * (tile.blocks == 1)
    stalls = 1.1 if tile.stages == 3 else 1  # so short a ring runs dry
    return float(sum(limit**3 for limit in limits) ** (1 / 3) + epilogue + start) * stalls
