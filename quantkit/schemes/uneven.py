"""Sixteen unevenly spaced levels, with no zero points."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from quantkit.schemes.scheme import Scheme


class Uneven(Scheme):
    bits = 4

    @abstractmethod
    def round(self, x: Tensor) -> Tensor:
        """The nearest levels. It may overwrite x."""

    def levels(self, codes: Tensor, zeros: Tensor | int) -> Tensor:
        return look_up(self.table, codes)

    def lowest_level(self, zeros: Tensor) -> Tensor:
        return torch.full_like(zeros, min(self.table))

    def nearest(self, x: Tensor, lowest: Any, highest: Any, out: Tensor | None = None) -> Tensor:
        shift = lowest - min(self.table)
        return torch.add(self.round(x - shift), shift, out=out)

    def encode(self, ratios: Tensor, low: Tensor, absmax: bool) -> tuple[Tensor, Tensor | None]:
        return self.codes(self.round(ratios), low), None


def look_up(table: Sequence[float], places: Tensor) -> Tensor:
    """float32 entries of a tuple."""
    on_device = _as_tensor.__wrapped__ if torch.compiler.is_compiling() else _as_tensor
    return (
        on_device(table, places.device).index_select(0, places.int().flatten()).view(places.shape)
    )


@cache
def _as_tensor(table: Sequence[float], device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(table, dtype=torch.float32, device=device)
