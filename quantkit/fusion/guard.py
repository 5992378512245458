"""Notice edits to a model in the middle of a reply, when a dry run would take too long."""

import sys
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from quantkit import compat
from quantkit.weak import WeakMethod

_LIBRARIES = "torch", "transformers", "peft", "quantkit", "kernels", "transformers_modules"
_IDLE = compat.IDLE_REGISTRIES | {"_quantkit", "generation_config"}


def foreign_code(functions: Iterable[Any]) -> str | None:
    """The first that is a user's. It may count or show anything, so it must run every time."""
    for function in functions:
        home = getattr(function, "__globals__", {}).get("__name__") or type(function).__module__
        if home.partition(".")[0] not in _LIBRARIES:
            return f"{home}.{getattr(function, '__qualname__', type(function).__name__)}"
    return None


class Guard:
    """A copy of the attributes of a module's parts, of their classes, and of those files' globals.

    It holds no reference to the module itself, so that it can be kept there.
    """

    def __init__(self, module: nn.Module, tables: Iterable[Any] = ()) -> None:
        self._watched: list[Any] = [*compat.global_forward_hooks(), *tables]
        self._modules: list[nn.Module] = []
        self._tensors: list[Tensor] = []
        self._seen = {id(module)}
        self._collect(_attributes(module).values())
        classes = {type(module), *map(type, self._modules)}
        self._watched += map(vars, {base for cls in classes for base in cls.__mro__[:-1]})
        homes = {cls.__module__ for cls in classes} & sys.modules.keys()
        self._watched += (vars(sys.modules[home]) for home in homes)
        self._copies, self._rest = [part.copy() for part in self._watched], self._read(module)

    def _collect(self, values: Iterable[Any]) -> None:
        for value in values:
            if isinstance(value, int | float | str | None) or id(value) in self._seen:
                continue
            self._seen.add(id(value))
            if type(value) in (Tensor, nn.Parameter):
                self._tensors.append(value)
            elif isinstance(value, dict | list | set):
                self._watched.append(value)
                self._collect(dict.values(value) if isinstance(value, dict) else value)
            elif isinstance(value, nn.Module):
                self._modules.append(value)
                self._watched.append(vars(value))
                self._collect(_attributes(value).values())
            elif hasattr(value, "to_dict") and hasattr(value, "__dict__"):  # a config
                self._collect([vars(value)])

    def _read(self, module: nn.Module) -> tuple[Any, ...]:
        classes = type(module), *map(type, self._modules)
        return _attributes(module), classes, [*map(Tensor.data_ptr, self._tensors)]

    def holds(self, module: nn.Module) -> bool:
        try:
            return self._watched == self._copies and self._read(module) == self._rest
        except (RuntimeError, ValueError):  # a tensor or an array was replaced, and has no truth
            return False


def _attributes(module: nn.Module) -> dict[str, Any]:
    """Less those that we added, which may refer to this guard."""
    own = vars(module).items()
    return {k: v for k, v in own if k not in _IDLE and not isinstance(v, WeakMethod)}
