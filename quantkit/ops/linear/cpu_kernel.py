"""torch's packed int4 and int8 kernels for CPUs, on the layouts of `layout_cpu`."""

import math
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from quantkit import compat, layout_cpu
from quantkit.weight import QuantizedWeight

MOST_ROWS = 32  # with more, it is quicker to dequantize
_TABLES: Any = WeakIdKeyDictionary()  # by the scales: their state, and each expert's table


class Kernel:
    """For one matrix. It takes bfloat16, since torch's kernels are 40 times slower in any other."""

    def __init__(self, w: QuantizedWeight, data: Tensor, expert: int | None = None) -> None:
        rows = data.view(*w.shape[:-2], -1, data.shape[2])
        rows = rows if expert is None else rows[expert]
        self._w, self._expert, self._is_int8 = w, expert, w.scheme.bits == 8
        self._rows = rows if self._is_int8 else rows.view(torch.uint8)
        self._state: object = None

    def __call__(self, x: Tensor) -> Tensor:
        """[M, N], for x [M, K] as `padded` gives it."""
        scales, zeros = self._w.scales, self._w.zeros
        state = compat.version_of(scales), zeros is None or compat.version_of(zeros)
        if state != self._state:  # they may be edited in place
            self._state, self._table = state, _shared_table(self._w, self._expert, state)
            self._group = x.shape[1] // self._table.shape[0]
        if self._is_int8:
            y = compat.int8_matmul(x, self._rows, self._table)
        else:
            y = compat.int4_matmul_on_cpu(x, self._rows, self._group, self._table)
        return y if y.shape[1] == (n := self._w.shape[-2]) else y[:, :n].contiguous()


def padded(x: Tensor) -> Tensor:
    padding = -x.shape[1] % layout_cpu.K_MULTIPLE
    if padding or not x.is_contiguous() or x.data_ptr() % 64:  # the kernels use aligned loads
        return F.pad(x.contiguous(), (0, padding))
    return x


def _shared_table(w: QuantizedWeight, expert: int | None, versions: object) -> Tensor:
    state = versions, [t.data_ptr() for t in (w.scales, w.zeros) if t is not None]
    known_state, tables = _TABLES.get(w.scales, (None, {}))
    if known_state != state:
        _TABLES[w.scales] = state, (tables := {})
    if expert not in tables:
        tables[expert] = _kernel_table(w if expert is None else w.expert(expert))
    return cast(Tensor, tables[expert])


def _kernel_table(w: QuantizedWeight) -> Tensor:
    """int8: [N] scales. int4: [groups, N, 2], for weights of (code - 8) * scale + offset."""
    scales = by_even_groups(w.scales.detach().float(), w)
    if w.scheme.bits == 8:
        return scales[0].to(torch.bfloat16)
    offsets = 0 * scales if w.zeros is None else (8 - by_even_groups(w.zeros.float(), w)) * scales
    return torch.stack([scales, offsets], -1).bfloat16()


def by_even_groups(values: Tensor, w: QuantizedWeight) -> Tensor:
    """From [N, groups] to [groups, padded N], in groups of one width that the kernel takes."""
    n, k = w.shape
    padded_k = k + -k % layout_cpu.K_MULTIPLE
    width = math.gcd(padded_k, max(w.scheme.group_size, 0), 256) if w.scheme.bits == 4 else padded_k
    starts = torch.arange(0, padded_k, width, device="cpu").clamp(max=k - 1)
    groups = starts // w.scheme.group_width(k)
    return F.pad(values.t()[groups], (0, -n % layout_cpu.ROW_MULTIPLE))
