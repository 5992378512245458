"""The matmul where our kernels do not run: torch's packed CPU kernels, or plain torch."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from quantkit import compat, layout_cpu
from quantkit.errors import warn_once
from quantkit.scheme import PER_CHANNEL
from quantkit.weight import QuantizedWeight, decode

# Above these M it is quicker to dequantize. torch's kernels are vectorized for bfloat16 alone.
_PACKED_KERNEL_ROWS = {torch.bfloat16: 32, torch.float16: 1, torch.float32: 1}
_TABLES: Any = WeakTensorKeyDictionary()  # scales -> their state, and a table for each expert


def linear(x: Tensor, w: QuantizedWeight, bias: Tensor | None, expert: int | None = None) -> Tensor:
    """With an `expert`, `w` is the whole stack."""
    n, k = w.shape[-2:]
    few_rows = x.is_cpu and 0 < x.numel() // k <= _PACKED_KERNEL_ROWS[x.dtype]
    if few_rows and _has_kernel(w, x.dtype) and (data := w.for_cpu_kernels()) is not None:
        y = _packed_product(x.reshape(-1, k), w, layout_cpu.as_rows(data), expert)
        y = y[:, :n].contiguous().view(*x.shape[:-1], n)
        return y if bias is None else y.add_(bias)
    w = w if expert is None else w.expert(expert)
    pieces = []
    for rows, codes in w.code_pieces():  # so that the dense weight never exists
        zeros = None if w.zeros is None else w.zeros[rows]
        dense = decode(codes, w.scales[rows], zeros, w.scheme, x.dtype)
        pieces.append(F.linear(x, dense, None if bias is None else bias[rows]))
    return torch.cat(pieces, -1)


def _has_kernel(w: QuantizedWeight, dtype: torch.dtype) -> bool:
    reason = layout_cpu.why_no_kernel(w.scheme)
    if dtype == torch.float16 != w.dtype:
        reason = f"they would round {w.dtype} scales to float16"
    if reason:
        warn_once(f"dequantizing for each product, without torch's faster CPU kernels: {reason}")
    return not reason


def _packed_product(x: Tensor, w: QuantizedWeight, data: Tensor, expert: int | None) -> Tensor:
    k = layout_cpu.padded_k(w.shape[-1], w.scheme)
    if k > x.shape[1] or not x.is_contiguous() or x.data_ptr() % 64:  # they use aligned loads
        x = F.pad(x.contiguous(), (0, k - x.shape[1]))
    if expert is not None:
        data = torch.unflatten(data, 0, (w.shape[0], -1))[expert]
    # Scales that were replaced or edited in place need new tables.
    parts = [part for part in (w.scales, w.zeros) if part is not None]
    state = (x.dtype, [(t.data_ptr(), compat.version_of(t)) for t in parts])
    known = _TABLES.get(w.scales)
    if known is None or known[0] != state:
        known = _TABLES[w.scales] = state, {}
    if (table := known[1].get(expert)) is None:
        matrix = w if expert is None else w.expert(expert)
        table = known[1][expert] = _scale_table(matrix, len(data), k).to(x.dtype).contiguous()
    if w.scheme.bits == 8:
        return compat.int8_matmul(x, data, table)
    return compat.int4_matmul_on_cpu(x, data.view(torch.uint8), k // len(table), table)


def _scale_table(w: QuantizedWeight, n: int, k: int) -> Tensor:
    """int8: [N] scales. int4: [groups, N, 2], for weights of (code - 8) * scale + offset."""
    scales = w.scales.detach().to(torch.float32, copy=True)  # a view would keep the key alive
    if w.scheme.bits == 8:
        return F.pad(scales[:, 0], (0, n - len(scales)))
    offsets = torch.zeros_like(scales) if w.zeros is None else (8 - w.zeros.float()) * scales
    table = torch.stack([scales.t(), offsets.t()], -1)
    if w.scheme.group_size == PER_CHANNEL:  # the kernel's groups end at 256
        table = table.expand(k // math.gcd(k, 256), -1, -1)
    else:  # padding K may have added a group
        table = F.pad(table, (0, 0, 0, 0, 0, k // w.scheme.group_size - len(table)))
    return F.pad(table, (0, 0, 0, n - len(scales)))
