"""Who is asking for a packed layer's weight: code that computes with it, or code that keeps it.

A model's code was written for the dense weight, and may reach it by any path: a loop, an index, a
helper, a hook. Loaders, optimizers and savers need the stored tensors. Only the call stack tells
the two apart.
"""

import functools
import inspect
import re

from torch import nn

from quantkit.compat import MODULE_CALL

_KEEPERS = re.compile(r"quantkit\.(?!nn\.)|accelerate|torch\.(_|fx|export|optim|distributed)")
_FRAMEWORKS = re.compile(r"quantkit|peft|torch|transformers\.(?!models\.)")
_ACCESSORS = re.compile(r"(named_|get_)?parameters?|_named_members|weight|dtype|__getattr__")
_SETUP = re.compile(r"(^|_)(init|tie|resize|reset|prune)(_|$)")


def is_setup(method_name: str) -> bool:
    """Whether a method, by the convention of torch and transformers, builds or ties weights."""
    return bool(_SETUP.search(method_name))


def wants_dense(default: bool) -> bool:
    """The innermost method of a module decides. With none on the stack, `default` does."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        code, home = frame.f_code, frame.f_globals.get("__name__", "")
        if code is MODULE_CALL.__code__ or code.co_name == "forward":
            return True
        if _KEEPERS.match(home):
            return False
        is_method = _is_module_class(home, code.co_qualname.rpartition(".")[0])
        if is_method and not _ACCESSORS.fullmatch(code.co_name):
            return not (_FRAMEWORKS.match(home) or is_setup(code.co_name))
    return default


@functools.cache
def _is_module_class(home: str, name: str) -> bool:
    """Asking a frame for its `self` instead would keep all its locals alive, even after `del`."""
    classes: list[type] = [nn.Module]
    while classes and name:
        cls = classes.pop()
        if any((base.__module__, base.__qualname__) == (home, name) for base in cls.__mro__):
            return True
        classes += cls.__subclasses__()
    return False
