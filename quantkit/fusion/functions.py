"""Fuse the plain functions of a model's code, such as rotary, for a prompt of any length.

A function qualifies by behaviour: on two numbers of tokens it reads the same sizes and gives the
same kernels. Model code finds its functions among its globals, so a stand-in goes there for the
length of a call. Other threads pass straight through it.
"""

import itertools
import sys
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from quantkit.fusion.guard import (
    Calls,
    Guard,
    StandIn,
    foreign_code,
    is_library,
    is_observed,
    watching_calls,
)
from quantkit.fusion.kernels import RowKernel
from quantkit.fusion.lowering import is_understood
from quantkit.fusion.program import Program
from quantkit.fusion.tape import SCALARS, NoHostReads, NotReplayable, Tape, model_reads_a_size

# Marks for the axes that count a call's sequences and their tokens. They index a `Counts`.
_BATCH, _LENGTH = -2, -1
Counts = tuple[int, int]
_MOST_PLANS = 16  # for one function


class _Thread(threading.local):
    counts: Counts | None = None
    checked: set[Guard]  # in this call


_thread, _lock = _Thread(), threading.Lock()
_users = Counter[str]()


@contextmanager
def fusing_functions(classes: Iterable[type], counts: Counts) -> Iterator[None]:
    """For the functions that are defined beside these classes. A user's own are left alone."""
    homes = set(filter(is_library, {cls.__module__ for cls in classes} & sys.modules.keys()))
    homes = {home for home in homes if not home.startswith(("torch.", "quantkit."))}
    with _lock:
        for home in homes:
            _users[home] += 1
            scope = vars(sys.modules[home])
            for name, value in list(scope.items()):
                if isinstance(value, FunctionType | nn.Module) and value.__module__ == home:
                    scope[name] = _stand_in_for(value)
    outer, _thread.counts, _thread.checked = _thread.counts, counts, set()
    try:
        yield
    finally:
        _thread.counts = outer
        with _lock:
            _users.subtract(homes)
            for scope in (vars(sys.modules[home]) for home in homes if not _users[home]):
                scope |= {k: v.function for k, v in list(scope.items()) if type(v) is _Fusing}


class _Layout(NamedTuple):
    """A dense tensor for any `Counts`. `order` has its axes as they lie, outermost first."""

    dtype: torch.dtype
    sizes: tuple[int, ...]
    order: tuple[int, ...]

    @classmethod
    def of(cls, x: Tensor, counts: Counts) -> "_Layout":
        sizes = [_LENGTH if size == counts[1] > 1 else size for size in x.shape]
        if x.ndim and len(x) == counts[0] > 1:
            sizes[0] = _BATCH
        strides = [
            stride if n != 1 else 1 << 62 for n, stride in zip(sizes, x.stride(), strict=True)
        ]
        order = sorted(range(x.ndim), key=strides.__getitem__, reverse=True)
        return cls(x.dtype, tuple(sizes), tuple(order))

    def with_tokens_outermost(self) -> "_Layout":
        """Then no index depends on how many there are."""
        order = sorted(
            self.order, key=lambda axis: (self.sizes[axis] != 1, min(self.sizes[axis], 0))
        )
        return self._replace(order=tuple(order))

    def shape(self, counts: Counts) -> list[int]:
        return [counts[size] if size < 0 else size for size in self.sizes]

    def view(self, flat: Tensor, counts: Counts) -> Tensor:
        shape, strides, step = self.shape(counts), [0] * len(self.sizes), 1
        for axis in reversed(self.order):
            strides[axis], step = step, step * shape[axis]
        return flat.as_strided(shape, strides)

    def empty(self, counts: Counts, device: torch.device) -> Tensor:
        return torch.empty_permuted(self.shape(counts), self.order, dtype=self.dtype, device=device)


class _Fusing(StandIn):
    """Its plans hold no weights, so all models share them."""

    def __init__(self, function: FunctionType | nn.Module) -> None:
        self.function = function
        # With the package `kernels` installed, transformers wraps some functions in modules.
        self._state = function if isinstance(function, nn.Module) else nn.Module()
        self.plans: dict[object, tuple[Guard, _Plan | None]] = {}

    def __getattr__(self, name: str) -> Any:
        """Model code may bind a function as a method, or look at its name."""
        return getattr(self.function, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not (counts := _thread.counts) or is_observed():
            return self.function(*args, **kwargs)
        values = *args, *kwargs.values()
        tensors = [x for x in values if type(x) is Tensor and x.numel()]
        is_plain = len(tensors) + sum(isinstance(x, SCALARS) for x in values) == len(values)
        if not is_plain or len({x.device for x in tensors}) != 1:
            return self.function(*args, **kwargs)
        blanks = [_Layout.of(x, counts) if type(x) is Tensor else x for x in values]
        key = (*blanks, *map(type, values), *kwargs, tensors[0].device, counts[0] > 1)
        guard, plan = self.plans.get(key, (None, None))
        if not (guard and (guard in _thread.checked or guard.holds(self._state))):
            if len(self.plans) >= _MOST_PLANS and not guard:  # its arguments change with each call
                return self.function(*args, **kwargs)
            calls: Calls = {}
            with watching_calls(calls):
                own = self.function(*args, **kwargs)
            call = self.function, blanks, [*kwargs], tensors[0].device
            plan = None if foreign_code(self._state, calls) else _Plan.of(call, counts)
            guard, _ = self.plans[key] = Guard(self._state, calls), plan
            if not plan:
                return own
        _thread.checked.add(guard)
        if plan and plan.fits(counts):
            return plan(tensors, counts)
        return self.function(*args, **kwargs)


_stand_in_for = cache(_Fusing)


class _SizeReads(NoHostReads):
    """Notes each single size that the code reads. Any other use of a shape is a TypeError."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[object] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        if not model_reads_a_size(func):
            return result
        if isinstance(result, tuple):
            return _Shape(result, self.seen)
        self.seen.append(result)
        return result


class _Shape:
    def __init__(self, sizes: tuple[int, ...], seen: list[object]) -> None:
        self._sizes, self._seen = sizes, seen

    def __getitem__(self, axis: Any) -> Any:
        self._seen.append(self._sizes[axis])
        return self._sizes[axis]

    def __eq__(self, other: object) -> bool:
        raise TypeError("it compares shapes")


class _Plan:
    """A function's kernels, traced for some number of tokens. They run for any other."""

    def __init__(self, call: tuple[Any, ...], counts: Counts) -> None:
        function, blanks, names, self._device = call
        values = [
            x.empty(counts, self._device).zero_() if type(x) is _Layout else x for x in blanks
        ]
        split = len(values) - len(names)
        with (sizes := _SizeReads()), (tape := Tape(self._device)):
            result = function(*values[:split], **dict(zip(names, values[split:], strict=True)))
        self._is_tuple = type(result) is tuple
        results = result if self._is_tuple else (result,)
        if not all(type(y) is Tensor for y in results):
            raise NotReplayable("it returns something else than tensors")
        views = [tape.view(y) for y in results]
        if len({v.buffer for v in views if v.is_dense and not v.buffer.is_external}) < len(views):
            raise NotReplayable("its results share memory")
        if tape.conditions or not all(map(is_understood, tape.nodes)):
            raise NotReplayable("it runs an op that fusion does not understand")
        ops = len(tape.nodes)
        self._wanted = [_Layout.of(y, counts) for y in results]
        self._made = [layout.with_tokens_outermost() for layout in self._wanted]
        with tape:
            made = [
                y.permute(m.order).contiguous() for y, m in zip(results, self._made, strict=True)
            ]
        self._given = [
            (x, tape.view(v).buffer)
            for x, v in zip(blanks, values, strict=True)
            if type(x) is _Layout
        ]
        for _, buffer in self._given:
            buffer.storage = None  # each call brings its own
        self._program = Program(tape.nodes, [tape.view(y) for y in made], self._device)
        self._kernels: list[Any] = [step.op for step in self._program.steps]
        is_fused = all(isinstance(op, RowKernel) for op in self._kernels)
        if self._program.externals or not is_fused or len(self._kernels) >= ops:
            raise NotReplayable("fusing it saves nothing, or it reads a global tensor")
        self._tokens = counts[0] * counts[1]
        self._widest = max(v.numel for n in tape.nodes for v in n.outputs if v) / self._tokens
        work = [(op.spec, op.program.rows / self._tokens) for op in self._kernels]
        self._behaviour = sizes.seen, work, self._wanted

    @classmethod
    def of(cls, call: tuple[Any, ...], counts: Counts) -> "_Plan | None":
        taken = {*counts, *(size for x in call[1] if type(x) is _Layout for size in x.sizes)}
        free = (n for n in itertools.count(3, 2) if n not in taken)
        probe = next(free) if counts[0] > 1 else 1, next(free) if counts[1] > 1 else 1
        try:
            with torch.inference_mode(False), torch.no_grad():
                small, real = cls(call, probe), cls(call, counts)
        except (NotReplayable, RuntimeError, ValueError, IndexError, TypeError, AttributeError):
            return None  # it may need its real sizes
        return small if small._behaviour == real._behaviour else None

    def fits(self, counts: Counts) -> bool:
        """The kernels index with 32 bits."""
        return counts[0] * counts[1] * self._widest < 2**31

    def __call__(self, tensors: list[Tensor], counts: Counts) -> Any:
        made = {}
        for x, (layout, buffer) in zip(tensors, self._given, strict=True):
            x = x.permute(layout.order).contiguous()
            made[buffer] = x.clone() if x.storage_offset() else x
        for step, op in zip(self._program.steps, self._kernels, strict=True):
            storages = [made[buffer].untyped_storage() for buffer in step.args[0]]
            rows = op.program.rows * counts[0] * counts[1] // self._tokens
            made.update(zip(step.makes, op(storages, rows), strict=True))
        results = []
        for view, layout, wanted in zip(
            self._program.outputs, self._made, self._wanted, strict=True
        ):
            y = layout.view(made[view.buffer], counts)
            results.append(y if layout == wanted else wanted.empty(counts, y.device).copy_(y))
        return tuple(results) if self._is_tuple else results[0]
