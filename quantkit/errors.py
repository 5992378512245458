"""The one error that bad input raises, and the one kind of warning."""

import functools
import warnings

from quantkit.display import printable


class QuantkitError(ValueError):
    """Input that quantkit cannot use. The message names the cause and, if there is one, the fix."""


def warn(message: str) -> None:
    warnings.warn(f"quantkit: {printable(message)}", stacklevel=2)


@functools.cache
def warn_once(message: str) -> None:
    """Say why a slower path runs, the first time it does."""
    warn(message)
