"""Record the ATen ops that a model's own code runs.

A tensor is recorded as a strided view of a buffer. So ops that only make views leave no trace, and
two ways to spell one reshape give the same tape.
"""

import math
import weakref
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from quantkit import compat

aten: Any = torch.ops.aten
SCALARS = bool, int, float, str, type(None)


class NotReplayable(Exception):
    """The code does something that a tape cannot repeat. The message completes "since ..."."""


@dataclass(eq=False)
class Buffer:
    """Memory that a node makes, or that was there before: a weight, a cache or an input."""

    storage: "weakref.ref[UntypedStorage] | None" = None  # weak, so that a tape owns no weight

    @property
    def is_external(self) -> bool:
        return self.storage is not None


@dataclass(frozen=True)
class View:
    buffer: Buffer
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def fresh(cls, dtype: torch.dtype, shape: tuple[int, ...]) -> "View":
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(Buffer(), dtype, shape, strides)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def extent(self) -> int:
        """How many elements its buffer must have."""
        steps = zip(self.shape, self.strides, strict=True)
        return self.offset + 1 + sum((n - 1) * stride for n, stride in steps) if self.numel else 0

    @property
    def axes_in_memory(self) -> list[int]:
        """The axes longer than 1, outermost first."""
        axes = (axis for axis, size in enumerate(self.shape) if size > 1)
        return sorted(axes, key=lambda axis: -self.strides[axis])

    @property
    def is_dense(self) -> bool:
        """Whether it covers its buffer's first `numel` elements, each once."""
        step = 1
        for axis in reversed(self.axes_in_memory):
            if self.strides[axis] != step:
                return False
            step *= self.shape[axis]
        return self.offset == 0

    @property
    def is_contiguous(self) -> bool:
        return self.is_dense and self.axes_in_memory == sorted(self.axes_in_memory)

    def on(self, storage: UntypedStorage) -> Tensor:
        blank = torch.empty(0, dtype=self.dtype, device=storage.device)
        return blank.set_(storage, self.offset, self.shape, self.strides)


@dataclass(eq=False)
class Node:
    """`outputs` has a view for each tensor that `op` returns, or None where that is no new one."""

    op: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    outputs: list[View | None] = field(default_factory=list)
    mutates: list[Buffer] = field(default_factory=list)

    @property
    def output(self) -> View:
        assert self.outputs[0]
        return self.outputs[0]

    @cached_property
    def reads(self) -> list[Buffer]:
        operands = leaves(View | Buffer, (self.args, tuple(self.kwargs.values())))
        return [getattr(operand, "buffer", operand) for operand in operands]

    @property
    def makes(self) -> list[Buffer]:
        return [view.buffer for view in self.outputs if view]


def leaves(kind: Any, tree: Any) -> Iterator[Any]:
    for branch in tree if isinstance(tree, tuple | list) else (tree,):
        if isinstance(branch, kind):
            yield branch
        elif isinstance(branch, tuple | list):
            yield from leaves(kind, branch)


def replace_leaves(kind: Any, function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, kind):
        return function(tree)
    if isinstance(tree, tuple | list):
        branches = [replace_leaves(kind, function, branch) for branch in tree]
        return branches if isinstance(tree, list) else tuple(branches)
    if isinstance(tree, dict):
        return {key: replace_leaves(kind, function, value) for key, value in tree.items()}
    return tree


def live_nodes(nodes: list[Node], wanted: list[Buffer]) -> list[Node]:
    """Those that the wanted buffers, or a change to an external one, depend on."""
    needed, live = set(wanted), []
    for node in reversed(nodes):
        if any(b in needed or b.is_external for b in (*node.makes, *node.mutates)):
            needed.update(node.reads)
            live.append(node)
    return live[::-1]


def lifetimes(
    steps: list[Node], wanted: list[Buffer]
) -> tuple[list[Buffer], dict[Node, list[Buffer]]]:
    """The external buffers in use, and for each step, those that are not needed after it."""
    last_use = {buffer: step for step in steps for buffer in (*step.makes, *step.reads)}
    freed_after: dict[Node, list[Buffer]] = {step: [] for step in steps}
    for buffer in last_use.keys() - {*wanted}:
        freed_after[last_use[buffer]].append(buffer)
    return [b for b in {*last_use, *wanted} if b.is_external], freed_after


class Tape(compat.TorchDispatchMode):  # type: ignore[no-untyped-call]
    """While it is entered, ops run as ever and are appended to `nodes`.

    `conditions` are the truth values that the code read, and so perhaps branched on. Of the
    tensors that were there before, it may change only the `writable` ones.
    """

    def __init__(
        self,
        device: torch.device,
        writable: Iterable[Tensor] = (),
        unreadable: Iterable[Tensor] = (),
        skipped: Container[Any] = (),
    ) -> None:
        """The `skipped` matmuls give zeros, which saves compiling them for a probe's sizes."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.device, self._skipped = device, skipped
        self.nodes: list[Node] = []
        self.conditions: list[tuple[View, bool]] = []
        self.constants: list[Tensor] = []
        self._buffers: weakref.WeakKeyDictionary[UntypedStorage, Buffer] = (
            weakref.WeakKeyDictionary()
        )
        self._writable = {self.view(tensor).buffer for tensor in writable}
        self._unreadable = {self.view(tensor).buffer for tensor in unreadable}

    def view(self, tensor: Tensor) -> View:
        if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
            raise NotReplayable(f"it computes with a {type(tensor).__name__}")
        storage = tensor.untyped_storage()
        if (buffer := self._buffers.get(storage)) is None:
            buffer = self._buffers[storage] = Buffer(weakref.ref(storage))
        offset = int(tensor.storage_offset())
        return View(buffer, tensor.dtype, tuple(tensor.shape), tensor.stride(), offset)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if types and any(kind not in (Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented  # a subclass, such as a dense view, first turns into plain ops
        is_composite, is_view, written = _traits(op)
        if is_composite:  # it arrives whole if all its tensors were made in inference mode
            with self:
                return op.decompose(*args, **kwargs)
        if is_view:
            return op(*args, **kwargs)
        given = list(leaves(Tensor, (args, tuple(kwargs.values()))))
        if any(self._buffers.get(t.untyped_storage()) in self._unreadable for t in given):
            raise NotReplayable("its attention would read the unused part of a cache too")
        if _is_random(op, args, kwargs):  # a trace must not move the generator
            raise NotReplayable("it draws random numbers, as dropout does")
        targets = _targets(written, args, kwargs)
        if op in self._skipped:
            result = given[0].new_zeros(*given[0].shape[:-1], len(given[2]))
        else:
            result = self._run(op, args, kwargs, targets) if targets else op(*args, **kwargs)
        self._record(op, args, kwargs, given, targets, result)
        return result

    def _run(self, op: Any, args: Any, kwargs: Any, targets: list[Any]) -> Any:
        """Tracing is an extra run of the code, so it must leave the code's own state as it was."""
        buffers = ((t, self._buffers.get(t.untyped_storage())) for t in leaves(Tensor, targets))
        own = [
            t
            for t, b in buffers
            if t.device == self.device and (not b or b.is_external) and b not in self._writable
        ]
        saved = [tensor.clone() for tensor in own]
        result = op(*args, **kwargs)
        if not all(map(torch.equal, own, saved)):
            for tensor, before in zip(own, saved, strict=True):
                tensor.copy_(before)
            raise NotReplayable("it keeps state of its own, outside its cache")
        return result

    def _record(
        self, op: Any, args: Any, kwargs: Any, given: list[Tensor], targets: list[Any], result: Any
    ) -> None:
        made = list(leaves(Tensor, result))
        is_on_host = all(tensor.device != self.device for tensor in given or made)
        if is_on_host or op is aten.lift_fresh.default:
            return self._record_constants(made)
        if made and made[0].device != self.device:  # later ones may be an op's own notes
            raise NotReplayable("it moves values to another device during a step")
        if not made:
            return self._record_condition(op, args, result)
        if torch.Tag.dynamic_output_shape in op.tags and not _has_fixed_shape(op, args, kwargs):
            raise NotReplayable(f"the shape of its {op} depends on values")
        node = Node(op, *replace_leaves(Tensor, self._view_on_device, (args, kwargs)))
        if functional := self._without_mutation(node, targets):
            del self._buffers[args[0].untyped_storage()]
            node.op, targets = functional, []
        node.mutates = [self.view(target).buffer for target in leaves(Tensor, targets)]
        for tensor in made:
            storage = tensor.untyped_storage()
            is_new = tensor.device == self.device and storage not in self._buffers
            if is_new:
                self._buffers[storage] = Buffer()
            node.outputs.append(self.view(tensor) if is_new else None)
        if node.mutates or node.makes:
            self.nodes.append(node)

    def _view_on_device(self, tensor: Tensor) -> View | Tensor:
        if tensor.device == self.device:
            return self.view(tensor)
        if tensor.numel() > 1:
            raise NotReplayable("it computes with tensors on several devices")
        return tensor.clone()

    def _record_constants(self, made: list[Tensor]) -> None:
        """Values from the host. Each replay gets a copy, which the code is free to change."""
        for tensor in made:
            if tensor.device == self.device and tensor.untyped_storage() not in self._buffers:
                self.constants.append(constant := tensor.clone())
                self._buffers[tensor.untyped_storage()] = Buffer()
                source, target = self.view(constant), self.view(tensor)
                self.nodes.append(Node(aten.clone.default, (source,), outputs=[target]))

    def _record_condition(self, op: Any, args: Any, result: Any) -> None:
        if op is compat.READ_SCALAR and isinstance(result, bool):
            self.conditions.append((self.view(args[0]), result))
        elif result is not None:
            raise NotReplayable("it reads numbers on the host during a step")

    def _without_mutation(self, node: Node, targets: list[Any]) -> Any:
        """An op that overwrites a whole temporary may as well make a new one."""
        if len(targets) != 1 or not node.args or not isinstance(view := node.args[0], View):
            return None
        tensor = targets[0]
        is_whole = isinstance(tensor, Tensor) and tensor.nbytes == tensor.untyped_storage().nbytes()
        if not is_whole or view != self.view(tensor) or view.buffer.is_external:
            return None
        return _out_of_place(node.op) if view.is_dense else None


def _is_random(op: Any, args: Any, kwargs: Any) -> bool:
    """Attention is tagged so too, for its dropout."""
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    names = [argument.name for argument in compat.schema_of(op).arguments]
    named = dict(zip(names, args, strict=False)) | kwargs
    return "dropout_p" not in names or bool(named.get("dropout_p"))


def _targets(written: list[tuple[int, str]], args: Any, kwargs: Any) -> list[Any]:
    return [args[i] if i < len(args) else kwargs.get(name) for i, name in written]


@cache
def _traits(op: Any) -> tuple[bool, bool, list[tuple[int, str]]]:
    """Whether it is made of other ops, whether it only makes views, and what it writes to."""
    if op is aten.lift_fresh.default:
        return False, False, []
    arguments = enumerate(compat.schema_of(op).arguments)
    written = [(i, a.name) for i, a in arguments if a.alias_info and a.alias_info.is_write]
    return compat.is_composite(op), op.is_view or torch.Tag.inplace_view in op.tags, written


@cache
def _out_of_place(op: Any) -> Any:
    name, _, overload = op.__name__.partition(".")
    if name.endswith("_") and (torch.Tag.pointwise in op.tags or op is aten.copy_.default):
        return getattr(getattr(aten, name[:-1], None), overload, None)
    return None


def _has_fixed_shape(op: Any, args: Any, kwargs: Any) -> bool:
    if op is aten.index.Tensor:
        return all(
            index.dtype not in (torch.bool, torch.uint8) for index in leaves(Tensor, args[1])
        )
    return kwargs.get("output_size") is not None
