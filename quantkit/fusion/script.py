"""Whether some code would still do what it did when it was traced, found by running it.

A script lists the calls of torch that the code made, with their arguments and answers. A dry run
executes the Python again, compares each call exactly, and hands it the recorded answer. Tensors
that the code computes are empty placeholders there, so no kernel runs and no memory changes.
"""

import gc
import sys
import weakref
from collections.abc import Callable, Iterator
from numbers import Number
from operator import is_
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function_unary

from quantkit import compat
from quantkit.fusion.tape import NotReplayable, leaves
from quantkit.nn.views import DenseView
from quantkit.ops import packed

_VALUES = Number, str, range, torch.dtype, torch.device, torch.layout, torch.memory_format
# These read a tensor's memory with no op that a tape would see.
_HOST_READS = Tensor.tolist, Tensor.numpy, Tensor.data_ptr, Tensor.__array__, Tensor.__repr__
Run = Callable[[Any, Any, dict[str, Any]], Any]


def as_one_call(function: Callable[..., Any], *args: Any) -> Any:
    """A script takes `function` for one of torch's: a dry run compares `args`, and skips it."""
    is_watched = has_torch_function_unary(None)  # so by a mode
    return handle_torch_function(function, (), *args) if is_watched else function(*args)


class _Differs(BaseException):
    """It ends a dry run, also of code that catches every Exception."""


class Script:
    """`record`, then `settle`, then any number of `repeats`."""

    def __init__(self, device: torch.device) -> None:
        self.calls: list[tuple[Any, Any, Any, Any]] = []
        self._device, self._given = device, dict[int, Tensor]()
        # The tensors that the code returned without a look at them, by their place in its output.
        self.handed_on: dict[int, Tensor] = {}
        self._made: dict[int, tuple[weakref.ref[Tensor], Tensor]] = {}
        self._placeholders: list[Tensor] = []
        self._blanks = _blanks()

    def record(self, code: Callable[[], Any], run: Run | None = None) -> Any:
        """Runs the code. `run` makes each call in its place."""
        with _Recorder(self, run or (lambda func, args, kwargs: func(*args, **kwargs))):
            output = code()
        parts, structure = compat.tree_flatten(output)
        for number, part in enumerate(parts):
            if isinstance(part, Tensor) and not (self._is_made(part) or self.uses(part)):
                self.handed_on[number], parts[number] = part, None
        self._output = [self.frozen(p) if isinstance(p, Tensor) else p for p in parts], structure
        return output

    def frozen(self, value: Any, is_answer: bool = False) -> Any:
        """A copy that later edits do not reach, with placeholders for the computed tensors."""
        if isinstance(value, Tensor):
            if self._is_made(value):
                return self._made[id(value)][1]
            if id(value) in self._given or not is_answer:
                return self._given.setdefault(id(value), value)
            self._placeholders.append(placeholder := next(self._blanks))
            self._made[id(value)] = weakref.ref(value), placeholder
            return placeholder
        if isinstance(value, tuple | list):
            return type(value)([self.frozen(item, is_answer) for item in value])
        if isinstance(value, dict):
            return {name: self.frozen(item) for name, item in value.items()}
        if isinstance(value, slice):
            return slice(*self.frozen((value.start, value.stop, value.step)))
        if value is None or value is ... or value is NotImplemented:
            return value
        if isinstance(value, _VALUES) or callable(value):
            return value
        raise NotReplayable(f"it computes with a {type(value).__name__}")

    def _is_made(self, tensor: Tensor) -> bool:
        return id(tensor) in self._made and self._made[id(tensor)][0]() is tensor

    def answers(self) -> list[Any]:
        """All that the code has learned from torch, such as sizes."""
        return [call[3] for call in self.calls if not [*leaves(Tensor, call[3])]]

    def uses(self, tensor: Tensor) -> bool:
        """Whether a tensor from outside went to torch."""
        return id(tensor) in self._given

    def settle(self) -> None:
        """Call it once the weights lie where they will stay, and the recorded output is gone."""
        if _even_after_collection(lambda: any(t() is not None for t, _ in self._made.values())):
            raise NotReplayable("its code keeps tensors that it computes, so it must run each time")
        self._made.clear()
        self._places = [*map(_place, self._given.values())]
        # A tape has the values of tensors on the host built in.
        self._on_host = [(t, t.clone()) for t in self._given.values() if t.device != self._device]

    def repeats(self, code: Callable[[], Any]) -> bool:
        if [*map(_place, self._given.values())] != self._places:
            return False
        if not all(torch.equal(*pair) for pair in self._on_host):
            return False
        held = self._references()
        is_same = self._dry_run(code)
        return is_same and not _even_after_collection(lambda: self._references() > held)

    def _references(self) -> int:
        return sum(map(sys.getrefcount, self._placeholders))

    def _dry_run(self, code: Callable[[], Any]) -> bool:
        calls = iter(self.calls)
        try:
            with _NoOps(), _Prompter(calls):  # type: ignore[no-untyped-call]
                output = code()
        except (_Differs, Exception):  # the code itself runs next, and raises any real error
            return False
        parts, structure = compat.tree_flatten(output)
        if structure != self._output[1] or next(calls, None):
            return False
        # A placeholder among these would be held from now on, which `repeats` notices.
        self.handed_on = {number: parts[number] for number in self.handed_on}
        rest = [None if number in self.handed_on else part for number, part in enumerate(parts)]
        return _is_same(rest, self._output[0])


class _Recorder(TorchFunctionMode):
    def __init__(self, script: Script, run: Run) -> None:
        super().__init__()
        self._script, self._run = script, run

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _HOST_READS:
            raise NotReplayable("it reads numbers on the host during a step")
        script, kwargs = self._script, kwargs or {}
        call = func, script.frozen(args), script.frozen(kwargs)
        answer = self._run(func, args, kwargs)
        script.calls.append((*call, script.frozen(answer, is_answer=True)))
        return answer


class _Prompter(TorchFunctionMode):
    def __init__(self, calls: Iterator[tuple[Any, Any, Any, Any]]) -> None:
        super().__init__()
        self._calls = calls

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        own_func, own_args, own_kwargs, answer = next(self._calls, (None, (), None, None))
        if (
            func != own_func
            or len(args) != len(own_args)
            or not (all(map(is_, args, own_args)) or all(map(_is_same, args, own_args)))
            or ((kwargs or own_kwargs) and not _is_same(kwargs, own_kwargs))
        ):
            raise _Differs
        return answer.copy() if type(answer) is list else answer


class _NoOps(compat.TorchDispatchMode):  # type: ignore[no-untyped-call]
    """An op arrives here only from compiled code, whose arguments no script has seen."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise _Differs


def _blanks() -> Iterator[Tensor]:
    while True:
        with compat.without_dispatch_modes():
            some = torch.empty(64, 0, device="cpu").unbind()
        yield from some


def _is_same(new: Any, old: Any) -> bool:
    if new is old or type(new) is not type(old):
        return new is old
    if isinstance(old, tuple | list):
        return len(new) == len(old) and all(map(_is_same, new, old))
    if isinstance(old, slice):
        return _is_same((new.start, new.stop, new.step), (old.start, old.stop, old.step))
    if isinstance(old, dict):
        return new.keys() == old.keys() and all(_is_same(new[name], old[name]) for name in old)
    return isinstance(old, _VALUES) and bool(new == old or (new != new and old != old))


def _place(tensor: Any) -> object:
    if isinstance(tensor, DenseView):
        parts = packed.operands(tensor.layer.packed())
        return [_place(part) if isinstance(part, Tensor) else part for part in parts]
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _even_after_collection(is_held: Callable[[], bool]) -> bool:
    if is_held():
        gc.collect()
        return is_held()
    return False
