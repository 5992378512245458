"""The one error that bad input raises, and the one kind of warning."""

import functools
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from quantkit.display import printable


class QuantkitError(ValueError):
    """Input that quantkit cannot use. The message names the cause and, if there is one, the fix."""


def warn(message: str) -> None:
    warnings.warn(f"quantkit: {printable(message)}", stacklevel=2)


@functools.cache
def warn_once(message: str) -> None:
    """Say why a slower path runs, the first time it does."""
    warn(message)


@contextmanager
def repeated_warnings() -> Iterator[list[str]]:
    """Afterwards the list holds the block's warnings, even those that were given before."""
    warn_once.cache_clear()
    texts: list[str] = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield texts
    for each in caught:
        texts.append(str(each.message))
        warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)
