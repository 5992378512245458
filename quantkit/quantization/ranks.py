"""Share one quantization among the processes that torchrun started."""

import heapq
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from quantkit.checkpoint.manifest import Entry
from quantkit.errors import QuantkitError

_PATIENCE = timedelta(days=7)  # ranks meet only at the ends, and a dead one is noticed at once


class RankLostError(ConnectionError):
    """Another process stopped. Like a full disk, this leaves the work fit to resume."""


@dataclass(frozen=True)
class Team:
    """Rank 0 leads: it holds the lock, and finishes and publishes the checkpoint."""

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

    def meet(self, message: str = "") -> list[str]:
        """Wait for every rank, and return what each said."""
        messages = [message] * self.size
        if self.size > 1:
            try:
                dist.all_gather_object(messages, message)
            except RuntimeError:
                raise RankLostError("another rank stopped, and its own message says why") from None
        return messages


TEAM: ContextVar[Team | None] = ContextVar("team", default=None)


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
    token = TEAM.set(Team(dist.get_rank(), dist.get_world_size(), local_rank))
    try:
        yield
    finally:
        TEAM.reset(token)
        dist.destroy_process_group()
