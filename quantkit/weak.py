"""Give one module a method of its own, without the reference cycle that would outlive `del`."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn


class WeakMethod:
    """`function`, bound to `module`, to be kept among that module's attributes.

    In `load(...).save_pretrained(...)` the module is gone before the call starts. A new one with
    the same attributes then stands in for it.
    """

    def __init__(self, function: Callable[..., Any], module: nn.Module) -> None:
        self._function, self._class, self._state = function, type(module), vars(module)
        self._module = weakref.ref(module, partial(_break_cycle, self._state))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(self._module_or_copy(), *args, **kwargs)

    def _module_or_copy(self) -> nn.Module:
        if (module := self._module()) is None:
            module = object.__new__(self._class)
            vars(module).update(self._state)
            module.__dict__ = module.__getstate__()  # type: ignore[no-untyped-call]
        return module

    def __reduce__(self) -> tuple[Any, ...]:
        return WeakMethod, (self._function, self._module_or_copy())


def _break_cycle(state: dict[str, Any], _: object) -> None:
    for name in [name for name, value in state.items() if isinstance(value, WeakMethod)]:
        del state[name]
