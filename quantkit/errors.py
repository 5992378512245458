"""The one error that bad input raises, and the one kind of warning."""

import functools
import warnings


class QuantkitError(ValueError):
    """Input that quantkit cannot use. The message names the cause and, if there is one, the fix."""


@functools.cache
def warn_once(message: str) -> None:
    """Say why a slower path runs, the first time it does."""
    warnings.warn(f"quantkit: {message}", stacklevel=2)
