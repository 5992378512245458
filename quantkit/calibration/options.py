"""What a calibration is given beside its model. This is quick to import."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """The processes that calibrate together. Every one makes the same calls, in the same order."""

    rank: int = 0
    size: int = 1

    def mine(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.rank :: self.size]

    def add_up(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            with _lost_rank_named():
                dist.all_reduce(tensor)
        return tensor

    def gather(self, value: T) -> list[T]:
        """Every rank's value. Tensors in it must be on the CPU."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            with _lost_rank_named():
                dist.all_gather_object(values, value)
        return values

    def merge(self, mine: Sequence[T]) -> list[T]:
        """The inverse of `mine`."""
        shares = self.gather(mine)
        return [shares[n % self.size][n // self.size] for n in range(sum(map(len, shares)))]


@contextmanager
def _lost_rank_named() -> Iterator[None]:
    try:
        yield
    except RuntimeError:  # like a full disk, this leaves the work fit to resume
        raise ConnectionError("another rank stopped, and its own message says why") from None


@dataclass(frozen=True)
class Calibration:
    """`data` is a text file, or a folder of text, images or sound. `tokens` is how much to use."""

    device: torch.device
    data: Path | None = None
    tokens: int | None = None
    trust_remote_code: bool = False
    progress: bool = False
    ranks: Ranks = Ranks()
