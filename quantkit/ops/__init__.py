"""The public ops. Each runs our kernel on a CUDA tensor, and plain torch elsewhere."""

from quantkit.ops.dequantization import dequantize
from quantkit.ops.matmul import linear

__all__ = ["dequantize", "linear"]
