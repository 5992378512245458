"""Which kernel and tile serve a product: a pure function of its shape and the card."""

from quantkit.ops.matmul_kernels import BatchTile, DecodeTile, HopperTile, Layer, Tile
from quantkit.runtime.card import Card


def choose_tile(m: int, layer: Layer, card: Card) -> Tile | None:
    """None means that dequantizing for cuBLAS is faster."""
    if m <= 8:
        return DecodeTile(2 if m <= 2 else 8, 1, 16, 2 if m <= 2 else 1, 16, 2)
    if card.capability != 90:
        return BatchTile(32, 32, 4, 4) if m <= 256 else None
    if m <= 64:
        return HopperTile(16 if m <= 16 else 64, 1, 1, 2, 4, 2, 1, 0, 2)
    return HopperTile(256, 2, 1, 1, 5, 1, 1, 0, 1)
