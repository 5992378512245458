"""Hook, replace and cut short the forward passes of a model's modules."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

Form = int | None  # of a module's output: how many values follow its tensor, if it is a tuple


class StopForward(Exception):
    """Ends a forward pass that has given what was wanted."""


@contextmanager
def entered(contexts: Iterable[AbstractContextManager[object]]) -> Iterator[ExitStack]:
    with ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        yield stack


@contextmanager
def replaced(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]


def first_tensor(output: Any) -> Tensor:
    tensor: Tensor = output if isinstance(output, Tensor) or not output else output[0]
    return tensor


def form_of(output: Any) -> Form:
    return None if isinstance(output, Tensor) else len(output) - 1


def in_form_of(form: Form, tensor: Tensor) -> Any:
    return tensor if form is None else (tensor, *[None] * form)
