"""Give one module a method of its own, without the reference cycle that would outlive `del`."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import nn


class WeakMethod:
    """`function`, bound to `module`, to be kept among that module's attributes.

    In `load(...).save_pretrained(...)` the module is gone before the call starts. A shallow copy,
    which shares its children and parameters, then stands in for it.
    """

    def __init__(self, function: Callable[..., Any], module: nn.Module) -> None:
        self._function, self._module = function, weakref.ref(module)
        self._class, self._state = type(module), _state_of(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(self._module_or_copy(), *args, **kwargs)

    def _module_or_copy(self) -> nn.Module:
        if (module := self._module()) is None:
            module = object.__new__(self._class)
            vars(module).update(self._state)
        return module

    def __reduce__(self) -> tuple[Any, ...]:
        module = self._module_or_copy()  # its copy is still empty when the method is rebuilt
        return WeakMethod, (self._function, module), {"_state": _state_of(module)}


def _state_of(module: nn.Module) -> dict[str, Any]:
    state = module.__getstate__()  # type: ignore[no-untyped-call]
    return {name: value for name, value in state.items() if not isinstance(value, WeakMethod)}
