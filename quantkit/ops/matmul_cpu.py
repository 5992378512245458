"""The matmul where our kernels do not run, in plain torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from quantkit.quantization import rows_per_piece
from quantkit.weight import QuantizedWeight


def linear(x: Tensor, w: QuantizedWeight, bias: Tensor | None) -> Tensor:
    """Dequantize a few rows at a time, so that the dense weight never exists."""
    n, k = w.shape
    step = rows_per_piece(k, x.device)
    pieces = [
        F.linear(
            x,
            w.rows(start, start + step).dequantize(x.dtype),
            None if bias is None else bias[start : start + step],
        )
        for start in range(0, n, step)
    ]
    return torch.cat(pieces, -1)
