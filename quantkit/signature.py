"""Give a public function the arguments of a dataclass, so that each option is declared once."""

from collections.abc import Callable
from functools import update_wrapper
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Options = TypeVar("Options")
Result = TypeVar("Result")


def takes(
    make: Callable[Arguments, Options],
) -> Callable[[Callable[[Options], Result]], Callable[Arguments, Result]]:
    def decorate(run: Callable[[Options], Result]) -> Callable[Arguments, Result]:
        def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            return run(make(*args, **kwargs))

        vars(update_wrapper(call, run))["__wrapped__"] = make  # `inspect.signature` follows it
        return call

    return decorate
