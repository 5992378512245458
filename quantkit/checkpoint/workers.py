"""Overlap the reading and the arithmetic of consecutive blocks."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import torch

from quantkit import compat

Result = TypeVar("Result")

MAX_WORKERS = 4  # each holds a block, and more would mostly wait for the interpreter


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

    def results() -> Iterator[Result]:
        ahead: deque[Future[Result]] = deque()
        for job in jobs:
            ahead.append(pool.submit(job))
            if len(ahead) > 2 * workers:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()

    share = max(threads // workers, 1)
    pool = ThreadPoolExecutor(workers, initializer=compat.set_own_thread_count, initargs=(share,))
    try:
        yield results()
    finally:
        pool.shutdown(cancel_futures=True)
