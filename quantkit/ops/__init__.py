"""The public ops. Each runs our kernel on a CUDA tensor, and plain torch elsewhere."""

from quantkit.ops.dequantization import dequantize
from quantkit.ops.elementwise import bias_gelu, gated
from quantkit.ops.embedding import ragged_embed
from quantkit.ops.matmul import linear
from quantkit.ops.norm import dropout_add_layer_norm, layer_norm, rms_norm
from quantkit.ops.rotation import rotary

__all__ = [
    "bias_gelu",
    "dequantize",
    "dropout_add_layer_norm",
    "gated",
    "layer_norm",
    "linear",
    "ragged_embed",
    "rms_norm",
    "rotary",
]
