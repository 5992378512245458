"""Share one quantization among the processes that torchrun started."""

import heapq
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from quantkit.checkpoint.manifest import Entry
from quantkit.errors import QuantkitError

T = TypeVar("T")
_PATIENCE = timedelta(days=7)  # ranks may meet only at the ends, and a dead one is noticed at once


@dataclass(frozen=True)
class Ranks:
    """Every rank makes the same calls, in the same order. Rank 0 holds the lock, and publishes."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0

    def place(self, device: torch.device) -> torch.device:
        """The ranks of a machine take its GPUs in turn, unless one was named."""
        if device.type != "cuda" or device.index is not None:
            return device
        if self.size == 1:
            return torch.device("cuda", torch.cuda.current_device())
        return torch.device("cuda", self.local_rank % torch.cuda.device_count())

    def share(self, entries: Sequence[Entry]) -> list[Entry]:
        """This rank's entries. The largest go first, each to whoever has the fewest bytes."""
        loads, mine = [(0, rank) for rank in range(self.size)], set()
        for entry in sorted(entries, key=lambda entry: -entry.source.nbytes):
            load, rank = loads[0]
            heapq.heapreplace(loads, (load + entry.source.nbytes, rank))
            if rank == self.rank:
                mine.add(entry.name)
        return [entry for entry in entries if entry.name in mine]

    def mine(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.rank :: self.size]

    def add_up(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            with _lost_rank_named():
                dist.all_reduce(tensor)
        return tensor

    def gather(self, value: T) -> list[T]:
        """Wait for every rank, and return each one's value. Tensors in it must be on the CPU."""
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


RANKS = ContextVar("ranks", default=Ranks())  # noqa: B039 - it is frozen


@contextmanager
def joined() -> Iterator[None]:
    """Within this, `quantize_checkpoint` is a collective call.

    Only the command joins: a training script under torchrun may well quantize on one rank alone.
    """
    try:
        dist.init_process_group("gloo", timeout=_PATIENCE)  # only a few strings are ever sent
    except (RuntimeError, ValueError) as error:
        raise QuantkitError(
            f"the ranks could not meet ({error}); start them with torchrun"
        ) from None
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    token = RANKS.set(Ranks(dist.get_rank(), dist.get_world_size(), local_rank))
    try:
        yield
    finally:
        RANKS.reset(token)
        dist.destroy_process_group()
