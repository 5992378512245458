"""For the length of one call, put fused forms in place of a model's modules and functions."""

import inspect
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from quantkit import compat
from quantkit.fusion.guard import Guard, foreign_code
from quantkit.fusion.per_token import Layout, PerToken, layouts_of, probe_counts
from quantkit.fusion.recurrences import Recurrences
from quantkit.fusion.scopes import functions_through
from quantkit.fusion.tape import SCALARS, NotReplayable
from quantkit.nn.layers import PackedLayer
from quantkit.ops.dispatch import is_plain_inference

_MOST_FORMS = 5  # of one module. If its last axis counts tokens, each call would add one.


class RowModules:
    """The fused forms of one model's code."""

    def __init__(self) -> None:
        self.fused: weakref.WeakKeyDictionary[Any, _Fused] = weakref.WeakKeyDictionary()
        self._confirmed: list[object] = []  # behaviour that a second count has shown too

    @contextmanager
    def fusing(self, modules: Iterable[nn.Module]) -> Iterator[None]:
        routed, others = [], []
        for module in modules:
            cls: Any = type(module)
            if _is_one_kernel(cls) or compat.is_routed(module):
                continue
            if _takes_only_tensors(cls):
                routed.append(module)
                compat.set_route(module, self._fused_form(module))
            else:
                others.append(module)
        try:
            with functions_through(others, Recurrences(self._fused_form)):
                yield
        finally:
            for module in routed:
                compat.set_route(module, None)

    def _fused_form(self, code: Any) -> "_Fused":
        if (fused := self.fused.get(code)) is None:
            fused = self.fused[code] = _Fused(code, self._confirmed)
        return fused


@cache
def _is_one_kernel(cls: Any) -> bool:
    return issubclass(cls, PackedLayer) or cls.__module__.startswith("torch.")


@cache
def _takes_only_tensors(cls: Any) -> bool:
    """It spares a trace of attention and of blocks."""
    parameters = list(inspect.signature(cls.forward).parameters.values())[1:]
    return 0 < len(parameters) <= 2 and all(p.kind == p.POSITIONAL_OR_KEYWORD for p in parameters)


class _Fused:
    """It is called as its module or function is. A dry run precedes each fused one."""

    def __init__(self, code: Any, confirmed: list[object]) -> None:
        self._code, self._confirmed = weakref.ref(code), confirmed
        self.forms: dict[object, PerToken | None] = {}

    def __call__(self, *args: Any, **options: Any) -> Any:
        owner: Any = self._code()
        is_module = isinstance(owner, nn.Module)
        code = partial(partial(compat.MODULE_CALL, owner) if is_module else owner, **options)
        is_plain = args and all(isinstance(value, SCALARS) for value in options.values())
        found = layouts_of(args) if is_plain and is_plain_inference(args[0]) else None
        if not found:
            return code(*args)
        layouts, counts = found
        key = layouts, *(x.device for x in args), *options.items()
        form = self.forms.get(key)
        if (key in self.forms and not form) or (is_module and _is_hooked(owner)):
            return code(*args)
        if not (form and form.repeats(code)):
            if len(self.forms) >= _MOST_FORMS:
                self.forms.clear()
            state = owner if is_module else nn.Module()
            unchanged, own = Guard(state), code(*args)
            is_pure = unchanged.holds(state)
            form = self.forms[key] = self._trace(code, state, layouts, args[0]) if is_pure else None
            if not form:
                return own
        return form(args, counts) if form.fits(counts) else code(*args)

    def _trace(
        self, code: Callable[..., Any], state: nn.Module, layouts: tuple[Layout, ...], like: Tensor
    ) -> PerToken | None:
        first, second = probe_counts(layouts)
        try:
            with torch.inference_mode(False), torch.no_grad():
                form = PerToken(code, state.parameters(), layouts, first, like.device)
                if form.behaviour not in self._confirmed:
                    other = PerToken(code, state.parameters(), layouts, second, like.device)
                    if other.behaviour != form.behaviour:
                        return None
                    self._confirmed.append(form.behaviour)
        except (NotReplayable, RuntimeError, ValueError, IndexError, TypeError):
            return None  # it needs its real sizes
        return form if form.saves and form.repeats(code) else None


def _is_hooked(module: nn.Module) -> bool:
    return bool(compat.forward_hooks(module) or foreign_code(m.forward for m in module.modules()))
