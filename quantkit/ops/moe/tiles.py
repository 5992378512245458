"""Which path and tiles serve a mixture: a pure function of its shapes and the GPU."""

import math
import statistics
from functools import lru_cache

from quantkit.ops.linear.kernels import BatchTile, DecodeTile, HopperTile, Layer, Tile
from quantkit.ops.linear.tiles import TOKEN_WIDTHS, decode_tile, shared_limit, with_stages
from quantkit.runtime.gpu import Gpu
from quantkit.sizes import ceil_div

_SORTING_BYTES = 24e6  # of weights, which the GPU reads in the time that sorting's kernels take


@lru_cache(4096)
def choose_tiles(pairs: int, experts: int, layers: tuple[Layer, ...], gpu: Gpu) -> list[Tile]:
    """A DecodeTile reads an expert once for each of its tokens. The others need them sorted."""
    expert_bytes = sum(layer.n * layer.k * layer.scheme.bits // 8 for layer in layers)
    chosen = experts * (1 - (1 - 1 / experts) ** pairs)
    if pairs <= 2 or ((pairs - chosen) * expert_bytes < _SORTING_BYTES and pairs < 1024):
        return [_decode_tile(layer._replace(n=layer.n * pairs), gpu) for layer in layers]
    if gpu.capability != 90:
        tile = BatchTile(64, 128, 2, 2) if pairs > 24 * experts else BatchTile(16, 32, 4, 2)
        return [with_stages(tile, layer) for layer in layers]
    tokens = _tile_tokens(pairs / experts, experts)
    return [_hopper_tile(tokens, layer, gpu) for layer in layers]


def _decode_tile(layer: Layer, gpu: Gpu) -> DecodeTile:
    """One wave of small experts waits for latency, so it keeps all their loads in flight."""
    tile = decode_tile(1, layer, gpu)
    crowding = ceil_div(layer.n, 16 * gpu.multiprocessors)
    if layer.scheme.channels_per_line == 4 and crowding > 4:
        if layer.k <= 768 and crowding <= 10:
            return tile._replace(warps=2, depth=3, prefetch_lines=12, blocks=10)
        if 1024 < layer.k <= 2048 and crowding <= 6:
            return tile._replace(tiles=2, warps=8, blocks=3)
    return tile


def _tile_tokens(mean: float, experts: int) -> int:
    """The cheapest width for counts that scatter as even draws do, but for one popular expert."""

    def nanoseconds(tokens: int) -> float:
        counts = [mean + deviations * math.sqrt(mean) for deviations in (-1, 0, 0, 1, 1, 2)]
        tiles = statistics.mean(max(math.ceil(count / tokens), 1) for count in counts)
        # A line of a tile takes as long as its tensor-core work, or as reading its weights.
        line = max(37 + 1.11 * tokens, 1.4 * tokens, 100)
        return ((experts - 1) * tiles + math.ceil(3 * mean / tokens)) * line

    return min(TOKEN_WIDTHS, key=nanoseconds)


def _hopper_tile(tokens: int, layer: Layer, gpu: Gpu) -> HopperTile:
    if tokens <= 64:  # bound by memory: small blocks share the last wave most evenly
        channels, blocks = (64, 4) if tokens == 16 else (128, 2)
        tile = HopperTile(tokens, channels, 1, 1, 2, 1, blocks)
    else:
        tile = HopperTile(
            tokens, 192 if tokens <= 176 and layer.n % 192 == 0 else 128, 1, 1, 1, 1, 1
        )
    room = shared_limit(tile, gpu) // tile.stage_bytes(layer)
    return tile._replace(stages=min(room, 8 // tile.stage_lines))


def most_token_tiles(pairs: int, experts: int, tokens: int) -> int:
    return min(pairs, ceil_div(pairs, tokens) + experts)
