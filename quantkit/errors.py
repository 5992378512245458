"""The one error that bad input raises, and the one kind of warning."""

import functools
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from quantkit.display import printable

_RECORD: ContextVar[list[str] | None] = ContextVar("record", default=None)


class QuantkitError(ValueError):
    """Input that quantkit cannot use. The message names the cause and, if there is one, the fix."""


def warn(message: str) -> None:
    if (record := _RECORD.get()) is not None:
        record.append(message)
    warnings.warn(f"quantkit: {printable(message)}", stacklevel=2)


@functools.cache
def warn_once(message: str) -> None:
    """Say why a slower path runs, the first time it does."""
    warn(message)


@contextmanager
def repeated_warnings() -> Iterator[list[str]]:
    """The list collects the block's warnings of ours, even those that were given before."""
    warn_once.cache_clear()
    token = _RECORD.set(texts := list[str]())
    try:
        yield texts
    finally:
        _RECORD.reset(token)
