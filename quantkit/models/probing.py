"""Find what a module's forward does with the weights inside it, by running it on placeholders.

Nothing says what inputs a module takes, so each is a placeholder that allows any operation. So are
the code's globals, its settings and the results of its children. The run therefore computes, logs
and changes nothing. Its branches are taken at random, with a fixed seed.

A use that is missed gives no wrong result: a packed layer answers a read with its dense view, and
refuses a write.
"""

import builtins
import inspect
import random
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from types import CellType, FunctionType
from typing import Any

from torch import nn
from transformers import PreTrainedModel

_RUNS, _RETRIES = 64, 24  # paths through a forward, and corrections of each
_MOST_VALUES = 3000  # on one path, so that every loop ends
_LENGTHS = 2, 3, 4, 1, 5, 6  # that a placeholder may unpack to
_BUILTINS = vars(builtins) | dict.fromkeys(
    ("hasattr", "len", "next", "super", "print", "open", "input", "breakpoint")  # placeholders too
)
_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor"
_OTHER_METHODS = "setitem enter neg invert abs lt le gt ge eq ne"
_TRANSPOSING = "t", "T", "mT", "transpose", "linear"


def weight_uses(module: nn.Module) -> dict[str, set[str]]:
    """By a parameter's key: "read", if only for its dtype, "transposed" and "changed" in place."""
    run = _Run()
    for cls in filter(_is_model_code, type(module).__mro__):
        if isinstance(forward := vars(cls).get("forward"), FunctionType):
            for _ in range(_RUNS):
                run.take_a_path(forward, module)
    return {} if run.tests_for_int8 else run.uses  # as T5 does: it expects packed weights


def _is_model_code(cls: type) -> bool:
    return not (cls.__module__.startswith("torch.") or issubclass(PreTrainedModel, cls))


class _Endless(BaseException):
    """Not an Exception, which the looping code might catch."""


class _Run:
    def __init__(self) -> None:
        self.uses = defaultdict[str, set[str]](set)
        self.tests_for_int8 = False
        self._random = random.Random(0)
        self._choices: list[list[Any]] = []  # for each on this path, the options not yet ruled out
        self._made = self.values = 0

    def take_a_path(self, forward: FunctionType, module: nn.Module) -> None:
        """After an error, such as from a check of the inputs, the last choice is made anew."""
        parameters = list(inspect.signature(forward).parameters.values())[1:]
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        given = [p.name for p in named if p.default is p.empty or self._random.random() < 0.6]
        self._choices = []
        for _ in range(_RETRIES):
            self._made = self.values = 0
            try:
                self.isolated(forward)(_Module(self, module), **dict.fromkeys(given, _Value(self)))
                return
            except (Exception, _Endless):  # code may reject a placeholder in any way
                del self._choices[self._made :]
                while self._choices and len(self._choices[-1]) == 1:
                    self._choices.pop()
                if not self._choices:
                    return
                self._choices[-1].pop(0)

    def choose(self, options: tuple[Any, ...] = ()) -> Any:
        """One of `options`, tried in order, or else a truth value."""
        if self._made == len(self._choices):
            self._choices.append([*options] or self._random.sample((True, False), 2))
        self._made += 1
        return self._choices[self._made - 1][0]

    def isolated(self, function: Any) -> FunctionType:
        """The same code, with a placeholder for all that it could reach but harmless builtins."""
        function = inspect.unwrap(function)
        cells = tuple(CellType(_Value(self)) for _ in function.__closure__ or ())
        copy = FunctionType(function.__code__, _Globals(self), None, function.__defaults__, cells)
        copy.__kwdefaults__ = function.__kwdefaults__
        return copy


class _Globals(dict[str, Any]):
    def __init__(self, run: _Run) -> None:
        super().__init__(__builtins__={})
        self._run = run

    def __missing__(self, name: str) -> Any:
        return _BUILTINS.get(name) or _Value(self._run, name)


class _Value:
    """Stands for anything. It knows the name that it was fetched by, and a weight knows its key."""

    def __init__(self, run: _Run, name: str = "", key: str = "") -> None:
        self._run, self._fetched_as, self._key = run, name, key
        run.values += 1
        if run.values > _MOST_VALUES:
            raise _Endless

    def __call__(self, *args: Any, **kwargs: Any) -> "_Value":
        for value in (*args, *kwargs.values()):
            for part in value if type(value) in (list, tuple) else [value]:
                if type(part) is _Value:
                    part._note(self._fetched_as)
        return _Value(self._run)

    def _note(self, operation: str) -> None:
        if self._key and operation != "device":
            is_write = operation == "data" or operation.endswith("_")
            use = "changed" if is_write else "transposed" if operation in _TRANSPOSING else "read"
            self._run.uses[self._key].add(use)

    def _operate(self, *others: Any) -> "_Value":
        self._run.tests_for_int8 |= any(
            type(o) is _Value and o._fetched_as == "int8" for o in others
        )
        return _Value(self._run)(self, *others)

    def __getattr__(self, name: str) -> "_Value":
        self._note(name)
        return _Value(self._run, name)

    def __getitem__(self, index: object) -> "_Value":
        self._note("")
        return _Value(self._run, key=self._key)  # such as one expert's matrix

    def __bool__(self, *_: object) -> bool:
        return bool(self._run.choose())

    __contains__ = __instancecheck__ = __bool__

    def __index__(self) -> int:
        return 1

    def __iter__(self) -> Iterator["_Value"]:
        return iter([_Value(self._run)] * self._run.choose(_LENGTHS))

    def keys(self) -> tuple[()]:
        return ()

    def __exit__(self, *_: object) -> None:
        pass


for _name in f"{_OTHER_METHODS} {_OPERATORS} r{_OPERATORS.replace(' ', ' r')}".split():
    setattr(_Value, f"__{_name}__", _Value._operate)


class _Module(_Value):
    """Has a module's children, parameters and own methods. Calling it runs none of them."""

    def __init__(self, run: _Run, module: Any, path: str = "") -> None:
        super().__init__(run)
        self._module, self._path = module, path

    def __getattr__(self, name: str) -> Any:
        module, key = self._module, self._path + name
        if module._modules.get(name) is not None:
            return _Module(self._run, module._modules[name], f"{key}.")
        if module._parameters.get(name) is not None:
            return _Value(self._run, key=key)
        if name != "forward":  # some paths skip a method, to get past an error in it
            for cls in filter(_is_model_code, type(module).__mro__):
                if isinstance(method := vars(cls).get(name), FunctionType) and self._run.choose():
                    return partial(self._run.isolated(method), self)
        return _Value(self._run, name)

    def __iter__(self) -> Iterator[Any]:
        """One child of each class."""
        names = {type(child): name for name, child in self._module._modules.items()}
        return (getattr(self, name) for name in names.values())

    def __getitem__(self, index: object) -> Any:
        return self if isinstance(index, slice) else next(iter(self))
