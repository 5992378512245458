"""Whether a tape still says what a module's code would do.

A replay runs none of that code. That is sound only while the code is a library's, which keeps its
state in the modules, and while neither that state nor the code has changed.
"""

import gc
import operator
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, repeat
from types import CodeType, FrameType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from quantkit import compat
from quantkit.fusion.tape import SCALARS
from quantkit.weak import WeakMethod

_LIBRARIES = sys.stdlib_module_names | {
    *("torch", "transformers", "peft", "quantkit", "huggingface_hub", "kernels"),
    *("einops", "numpy", "packaging", "typing_extensions"),
    "transformers_modules",  # a repository's own model code
}
# Code that these modules call is not the model's, so it is not recorded.
_SEALED = "importlib", "warnings", "logging", "quantkit.ops"
Calls = dict[CodeType, dict[str, Any]]  # the functions that ran, and their globals
_thread = threading.local()


class StandIn:
    """It does what `function` does, so a guard takes either for the other."""

    function: Any


def is_observed() -> bool:
    """Whether code must run as it is written: for autograd, autocast, a tracer or a watcher."""
    is_special = torch.is_grad_enabled() or compat.is_any_autocast_enabled()
    return is_special or compat.is_tracer_active() or getattr(_thread, "is_watching", False)


@contextmanager
def watching_calls(calls: Calls) -> Iterator[None]:
    seen: set[CodeType] = set()
    outside = sys._getframe(2)

    def note(frame: FrameType, event: str, _: object) -> None:
        if event == "call" and frame.f_code not in seen:
            seen.add(frame.f_code)
            caller: FrameType | None = frame
            while caller and caller is not outside:
                if caller.f_globals.get("__name__", "").startswith(_SEALED):
                    return
                caller = caller.f_back
            calls[frame.f_code] = frame.f_globals

    profiler, collects = sys.getprofile(), gc.isenabled()
    gc.disable()  # or other objects' finalizers would seem to be the model's code
    was_watching, _thread.is_watching = getattr(_thread, "is_watching", False), True
    sys.setprofile(note)
    try:
        yield
    finally:
        sys.setprofile(profiler if callable(profiler) else None)
        _thread.is_watching = was_watching
        if collects:
            gc.enable()


def foreign_code(module: nn.Module, calls: Calls) -> str | None:
    """A user's hook, patch or layer. It may keep or show anything, so it must run every time."""
    names = [f"{scope.get('__name__')}.{code.co_qualname}" for code, scope in calls.items()]
    hooks = compat.forward_hooks(module)
    names += [f"{getattr(h, '__module__', None)}.{getattr(h, '__qualname__', h)}" for h in hooks]
    return next((name for name in names if not is_library(name)), None)


def is_library(dotted_name: str) -> bool:
    return dotted_name.partition(".")[0] in _LIBRARIES


def is_library_object(value: object) -> bool:
    """Whether using it runs no code of the user's: by its class, or through what it was given."""
    parts = getattr(value, "__dict__", {}).values()
    owners = type(value), *(part for part in parts if callable(part))
    return all(is_library(str(getattr(o, "__module__", ""))) for o in owners)


class Guard:
    """A snapshot of a module's attributes, children, settings and classes, and of some globals.

    It holds no reference to the module itself, so that it can be kept there.
    """

    def __init__(self, module: nn.Module, calls: Calls, registries: Iterable[dict[Any, Any]] = ()):
        self._dicts: list[Any] = [*compat.global_forward_hooks(), *registries]
        self._lists: list[Any] = []
        self._modules: list[nn.Module] = []
        self._seen = {id(module)}
        self._collect(_attributes(module))
        classes = dict.fromkeys(b for m in (module, *self._modules) for b in type(m).__mro__[:-1])
        self._classes = [vars(cls) for cls in classes]
        self._scopes, self._names = self._collect_globals(calls)
        self._values, self._code = self._read(module), self._read_code()
        self.code_key = hash(tuple(map(id, self._code)))  # the same for guards of the same code
        tensors = [value for value in self._values if isinstance(value, Tensor)]
        self._tensors = [t for t in tensors if type(t) in (Tensor, nn.Parameter)]
        self._addresses = list(map(Tensor.data_ptr, self._tensors))

    def _collect(self, values: Iterable[Any]) -> None:
        for value in values:
            if isinstance(value, SCALARS) or id(value) in self._seen:
                continue
            self._seen.add(id(value))
            if isinstance(value, dict):
                self._dicts.append(value)
                self._collect(dict.values(value))
            elif isinstance(value, list | set | tuple):
                self._lists.append(value)
                self._collect(value)
            elif isinstance(value, nn.Module):
                self._modules.append(value)
                self._dicts.append(vars(value))
                self._collect(v for k, v in vars(value).items() if k not in _IDLE)
            elif hasattr(value, "to_dict") and hasattr(value, "__dict__"):  # a config
                self._collect([vars(value)])

    def _collect_globals(self, calls: Calls) -> tuple[list[dict[str, Any]], list[str]]:
        found: dict[tuple[int, str], dict[str, Any]] = {}
        for code, scope in calls.items():
            used = [scope[name] for name in code.co_names if name in scope]
            scopes = [scope, *(vars(value) for value in used if isinstance(value, ModuleType))]
            found |= {(id(s), name): s for s in scopes for name in code.co_names if name in s}
        return list(found.values()), [name for _, name in found]

    def _read(self, module: nn.Module) -> list[Any]:
        values = [type(module), *_attributes(module), *map(type, self._modules)]
        values += chain.from_iterable(map(dict.values, self._dicts))
        values += chain.from_iterable(self._lists)
        return values

    def _read_code(self) -> list[Any]:
        methods = chain.from_iterable(cls.values() for cls in self._classes)
        return [*methods, *map(dict.get, self._scopes, self._names)]

    def holds(self, module: nn.Module, read: frozenset[int] | None = None) -> bool:
        return self.state_holds(module, read) and self.code_holds()

    def code_holds(self) -> bool:
        code = self._read_code()
        if len(code) != len(self._code):
            return False
        return all(map(operator.is_, code, self._code)) or all(
            map(_is_equivalent, self._code, code)
        )

    def state_holds(self, module: nn.Module, read: frozenset[int] | None = None) -> bool:
        """A tensor may be replaced by a like one, unless its address is among those `read`."""
        values = self._read(module)
        if len(values) != len(self._values):
            return False
        if not all(map(operator.is_, values, self._values)):
            if not all(map(_is_equivalent, self._values, values, repeat(read))):
                return False
            self._values = values
        return list(map(Tensor.data_ptr, self._tensors)) == self._addresses


_IDLE = compat.IDLE_REGISTRIES | {"_quantkit", "generation_config"}


def _attributes(module: nn.Module) -> list[Any]:
    """A module's attribute values, less those that we added: they may refer to this guard."""
    own = vars(module).items()
    return [v for k, v in own if k not in _IDLE and not isinstance(v, WeakMethod)]


def _is_equivalent(old: Any, new: Any, read: frozenset[int] | None = None) -> bool:
    old, new = (x.function if isinstance(x, StandIn) else x for x in (old, new))
    if old is new or type(old) is not type(new):
        return old is new
    if type(old) is Tensor and read is not None and old.untyped_storage().data_ptr() not in read:
        return (old.shape, old.dtype) == (new.shape, new.dtype)
    return isinstance(old, SCALARS) and bool(old == new)
