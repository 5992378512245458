"""Stand in for the functions that a module's `forward` finds in its file, which stays as it is.

For the length of one call, the module gets a copy of its `forward` with other globals.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn

from quantkit.fusion.guard import foreign_code
from quantkit.models import compat

_WRAP = ContextVar[Callable[[Any], Any]]("wrap", default=lambda function: function)
_COPIES = weakref.WeakKeyDictionary[Any, Any]()


@contextmanager
def functions_through(modules: Iterable[nn.Module], wrap: Callable[[Any], Any]) -> Iterator[None]:
    """In this thread, the modules call `wrap(function)` in place of each function."""
    rebound, token = [], _WRAP.set(wrap)
    try:
        for module in modules:
            is_own = "forward" not in vars(module) and not compat.is_kernelized(module)
            if is_own and (forward := copy_of(type(module).forward)):
                vars(module)["forward"] = MethodType(forward, module)
                rebound.append(module)
        yield
    finally:
        for module in rebound:
            del vars(module)["forward"]
        _WRAP.reset(token)


def copy_of(code: Any) -> Any:
    """A function of transformers' models, inside copies of its decorators, with a `_Scope`."""
    if isinstance(code, nn.Module):  # as the package `kernels` wraps a function
        return next(filter(None, _copies_in_closure(type(code).forward)), None)
    if not isinstance(code, FunctionType):
        return None
    if code not in _COPIES:
        _COPIES[code] = None  # a closure may hold its own function
        _COPIES[code] = None if foreign_code([code]) else _in_scope(code)
    return _COPIES[code]


def _in_scope(function: FunctionType) -> Any:
    names, cells = function.__globals__, function.__closure__ or ()
    if names.get("__name__", "").startswith("transformers.models."):
        names = _Scope(names)
    else:
        if not any(inner := _copies_in_closure(function)):
            return None
        cells = tuple(CellType(new) if new else old for new, old in zip(inner, cells, strict=True))
    twin = FunctionType(function.__code__, names, None, function.__defaults__, cells)
    twin.__kwdefaults__ = function.__kwdefaults__
    vars(twin).update(vars(function))
    return twin


def _copies_in_closure(function: Any) -> list[Any]:
    held = (cell != CellType() and cell.cell_contents for cell in function.__closure__ or ())
    return [isinstance(value, FunctionType) and copy_of(value) for value in held]


class _Scope(dict[str, Any]):
    """Globals that look each name up in a file's own at the time of its use."""

    def __init__(self, names: dict[str, Any]) -> None:
        super().__init__(__name__=names["__name__"])
        self._names = names

    def __missing__(self, name: str) -> Any:
        value = self._names[name]
        # With the package `kernels` installed, transformers wraps some functions in modules.
        if isinstance(value, FunctionType | nn.Module) and value.__module__ == self["__name__"]:
            return _WRAP.get()(value)
        return value
