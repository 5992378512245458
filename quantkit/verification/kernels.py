"""Check our kernels on a checkpoint's real weights, against plain torch."""

from collections.abc import Iterator

import torch
from torch import Tensor

from quantkit import ops
from quantkit.checkpoint.blocks import blocks
from quantkit.devices import dtype_name
from quantkit.ops.linear import fp8
from quantkit.weight import FLOAT_DTYPES, QuantizedWeight

_BATCHES = (1, 16, 64)  # one token, a decode batch, a prompt: each may take another kernel


def kernel_faults(name: str, weight: QuantizedWeight, compute: str | None = None) -> list[str]:
    """The kernels run on the whole weight, as a model runs them; the references go by blocks."""
    if len(weight.shape) == 3:
        experts = range(weight.shape[0])
        return [f for e in experts for f in kernel_faults(f"{name}[{e}]", weight.expert(e))]
    faults = [
        f"{name}: the dequantization kernel differs from the reference in {dtype_name(dtype)}"
        for dtype in FLOAT_DTYPES
        if not _dequantizes_exactly(weight, dtype)
    ]
    if compute and fp8.takes(weight.scheme) and not _multiplies_closely_in_fp8(weight):
        faults.append(f"{name}: the fp8 matmul kernel disagrees with the reference")
    return faults + [
        f"{name}: the matmul kernel disagrees with the reference for {rows} input rows"
        for rows in _BATCHES
        if not _multiplies_closely(weight, rows)
    ]


def _references(weight: QuantizedWeight, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    for _, start, stop in blocks(weight.shape, False, weight.device):
        yield slice(start, stop), weight.rows(start, stop).dequantize(dtype)


def _dequantizes_exactly(weight: QuantizedWeight, dtype: torch.dtype) -> bool:
    found, expected = ops.dequantize(weight, dtype).view(torch.uint8), _references(weight, dtype)
    return all(torch.equal(found[rows], dense.view(torch.uint8)) for rows, dense in expected)


def _multiplies_closely(weight: QuantizedWeight, rows: int) -> bool:
    dtype = torch.float16 if weight.dtype == torch.float16 else torch.bfloat16
    generator = torch.Generator().manual_seed(rows)
    x = torch.randn(rows, weight.shape[1], generator=generator).to(weight.device, dtype)
    y, limits = ops.linear(x, weight), torch.finfo(dtype)
    for channels, dense in _references(weight, torch.float32):
        expected = x.double() @ (dense := dense.double()).t()
        # Rounding the weights to 16 bits adds noise of deviation under eps / 3 times a channel's
        # norm, as x has unit variance. Rounding the output adds at most eps / 2 of its value.
        allowed = limits.eps * (3 * dense.norm(dim=1) + expected.abs()) + limits.smallest_normal
        if not ((y[:, channels] - expected).abs() <= allowed).all():
            return False
    return True


def _multiplies_closely_in_fp8(weight: QuantizedWeight) -> bool:
    """Integers up to 7 scale to e4m3 exactly, so the plain product is the reference."""
    shape = fp8.fewest_tokens(weight.scheme), weight.shape[1]
    x = torch.randint(-7, 8, shape, generator=torch.Generator().manual_seed(0))
    x[:, 0] = 7
    x = x.to(weight.device, torch.bfloat16)
    y = ops.linear(x, weight, compute=fp8.FP8)
    for channels, dense in _references(weight, torch.float32):
        expected = x.double() @ dense.double().t()
        if not ((y[:, channels] - expected).norm(dim=0) <= 0.01 * expected.norm(dim=0)).all():
            return False
    return True
