"""Run torch's packed kernels for CPUs, through a scheme's `cpu` layout."""

from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from quantkit import compat
from quantkit.schemes import layout_cpu
from quantkit.weight import QuantizedWeight

MOST_ROWS = 32  # with more, it is quicker to dequantize
_TABLES: Any = WeakIdKeyDictionary()  # by the scales: their state, and each expert's table


class CpuMatmul:
    """For one matrix. It takes bfloat16, since torch's kernels are 40 times slower in any other."""

    def __init__(self, w: QuantizedWeight, data: Tensor, expert: int | None = None) -> None:
        rows = data.view(*w.shape[:-2], -1, data.shape[2]).view(torch.uint8)
        self._w, self._expert, self._rows = w, expert, rows if expert is None else rows[expert]
        self._state: object = None

    def __call__(self, x: Tensor) -> Tensor:
        """[M, N], for x [M, K] as `padded` gives it."""
        scales, zeros = self._w.scales, self._w.zeros
        state = compat.version_of(scales), zeros is None or compat.version_of(zeros)
        if state != self._state:  # they may be edited in place
            self._state, self._table = state, _shared_table(self._w, self._expert, state)
        y = self._w.scheme.cpu.matmul(x, self._rows, self._table)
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
        scales, zeros = by_even_groups(w if expert is None else w.expert(expert))
        tables[expert] = w.scheme.cpu.table(
            scales.float(), None if zeros is None else zeros.float()
        )
    return cast(Tensor, tables[expert])


def by_even_groups(w: QuantizedWeight) -> tuple[Tensor, Tensor | None]:
    """Scales and zero points as [groups, padded N], in groups of a width that the kernel takes."""
    n, k = w.shape
    padded_k, padding = k + -k % layout_cpu.K_MULTIPLE, (0, -n % layout_cpu.ROW_MULTIPLE)
    width = w.scheme.cpu.group_width(padded_k, w.scheme.group_size)
    starts = torch.arange(0, padded_k, width, device="cpu").clamp(max=k - 1)
    groups = starts // w.scheme.group_width(k)
    zeros = None if w.zeros is None else F.pad(w.zeros.t()[groups], padding)
    return F.pad(w.scales.detach().t()[groups], padding), zeros
