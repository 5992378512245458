"""A source's tensors as an adapter changes them, worked out a window at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from quantkit.checkpoint.tensor_file import DerivedTensor, StoredTensor

Factors = Callable[
    [], tuple[Tensor, Tensor]
]  # [matrices, rows, rank] and [matrices, rank, columns]
_ELEMENTS_AT_ONCE = 1 << 20


def _window(tensor: StoredTensor, rows: range, columns: range) -> Tensor:
    width = tensor.spec.shape[-1]
    return tensor.read(rows.start * width + columns.start, len(columns), len(rows), width)


@dataclass(frozen=True)
class MergedTensor(DerivedTensor):
    """`base + scale * left @ right`. DoRA's `magnitudes` give each channel its norm."""

    base: StoredTensor
    factors: Factors
    scale: float
    magnitudes: StoredTensor | None
    is_transposed: bool  # the channels are the columns

    def window(self, rows: range, columns: range) -> Tensor:
        pieces = []
        for some in self._split(rows, len(columns)):
            merged = self._sum(some, columns)
            if self.magnitudes and self.is_transposed:
                merged *= self._gains[columns.start : columns.stop]
            elif self.magnitudes:
                merged *= self._gains[some.start : some.stop, None]
            pieces.append(merged.to(self.spec.dtype))
        return torch.cat(pieces)

    def _split(self, rows: range, width: int) -> list[range]:
        """Into runs that are small, and that each lie within one matrix."""
        step, height, runs = max(1, _ELEMENTS_AT_ONCE // width), self.spec.shape[-2], []
        while rows:
            runs.append(rows[: min(step, height - rows.start % height)])
            rows = rows[len(runs[-1]) :]
        return runs

    def _sum(self, rows: range, columns: range) -> Tensor:
        """In float64, so that the rounded result does not depend on the window."""
        (left, right), (matrix, row) = self.factors(), divmod(rows.start, self.spec.shape[-2])
        left = left[matrix, row : row + len(rows)].double()
        right = right[matrix, :, columns.start : columns.stop].double()
        return _window(self.base, rows, columns).double().addmm_(left, right, alpha=self.scale)

    @cached_property
    def _gains(self) -> Tensor:
        assert self.magnitudes
        rows, columns = map(range, self.spec.shape)
        squares = (self._sum(some, columns).square() for some in self._split(rows, len(columns)))
        sums = [square.sum(0 if self.is_transposed else 1) for square in squares]
        norms = (torch.stack(sums).sum(0) if self.is_transposed else torch.cat(sums)).sqrt()
        return self.magnitudes.whole().flatten().double() / norms


@dataclass(frozen=True)
class RetrainedRows(DerivedTensor):
    """A table in which the tokens `ids` have new `rows`."""

    base: StoredTensor
    ids: tuple[int, ...]
    rows: StoredTensor

    def window(self, rows: range, columns: range) -> Tensor:
        values = _window(self.base, rows, columns)
        for place, token in enumerate(self.ids):
            if token in rows:
                values[token - rows.start] = _window(self.rows, range(place, place + 1), columns)
        return values
