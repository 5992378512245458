"""The public ops. Each runs our kernel on a CUDA tensor, and plain torch elsewhere."""

from quantkit.ops.dequantize import dequantize
from quantkit.ops.elementwise import bias_gelu, gated
from quantkit.ops.linear.op import linear
from quantkit.ops.moe.op import moe
from quantkit.ops.norm import dropout_add_layer_norm, layer_norm, rms_norm
from quantkit.ops.ragged_embed import ragged_embed
from quantkit.ops.rotary import rotary

__all__ = [
    "bias_gelu",
    "dequantize",
    "dropout_add_layer_norm",
    "gated",
    "layer_norm",
    "linear",
    "moe",
    "ragged_embed",
    "rms_norm",
    "rotary",
]
