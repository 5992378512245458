"""Overlap the reading and the arithmetic of consecutive blocks."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import torch

Result = TypeVar("Result")

MAX_WORKERS = 4  # each holds a block, and more would mostly wait for the interpreter
_LARGEST_LEARNT_BYTES = 31 << 20


@contextmanager
def in_order(
    jobs: Iterable[Callable[[], Result]], device: torch.device
) -> Iterator[Iterator[Result]]:
    """The jobs' results, worked out by threads that run only a few jobs ahead of the caller.

    A block to each core beats all cores on one block, whose many short operations each end in a
    wait. So the threads divide torch's own thread count among them.
    """
    threads = torch.get_num_threads()
    workers = MAX_WORKERS if device.type == "cuda" else min(threads, MAX_WORKERS)

    def take_share_of_threads() -> None:
        torch.get_num_threads()  # a thread's first call would reset the count
        torch.set_num_threads(max(threads // workers, 1))

    def results() -> Iterator[Result]:
        ahead: deque[Future[Result]] = deque()
        for job in jobs:
            ahead.append(pool.submit(job))
            if len(ahead) > 2 * workers:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()

    # glibc hands freed memory back past twice the largest block it has seen freed. Show it a large
    # one, or every job's temporaries are faulted in afresh, which takes longer than the work.
    torch.empty(_LARGEST_LEARNT_BYTES, dtype=torch.uint8, device="cpu")
    pool = ThreadPoolExecutor(workers, initializer=take_share_of_threads)
    try:
        yield results()
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)
