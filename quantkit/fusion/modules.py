"""Fuse the modules that treat each token alike, such as norms and MLPs, for a prompt of any length.

A module qualifies by behaviour: on two small shapes, it learns the same from torch and gives the
same kernels. Those then serve any number of tokens, after a dry run in each call.
"""

import inspect
import math
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from quantkit import compat
from quantkit.fusion.guard import Guard, foreign_code
from quantkit.fusion.kernels import RowKernel
from quantkit.fusion.matmuls import (
    LINEARS,
    MATMULS,
    put_weights_side_by_side,
    run_gated,
    run_linear,
)
from quantkit.fusion.program import Program
from quantkit.fusion.script import Script
from quantkit.fusion.tape import (
    Buffer,
    Node,
    NotReplayable,
    Tape,
    View,
    replace_leaves,
)
from quantkit.nn.layers import PackedLayer
from quantkit.ops.dispatch import is_plain_inference

_PROBES = (2, 3, 5), (7, 2, 3)  # sizes of the axes that count tokens


class RowModules:
    """The fused forms of one model's modules."""

    def __init__(self) -> None:
        self._paths: weakref.WeakKeyDictionary[nn.Module, _RowPath] = weakref.WeakKeyDictionary()
        self._confirmed: list[object] = []  # behaviour that a second shape has shown too

    @contextmanager
    def fusing(self, modules: Iterable[nn.Module]) -> Iterator[None]:
        candidates = (m for m in modules if _takes_only_tensors(cast(Any, type(m))))
        routed = [module for module in candidates if not compat.is_routed(module)]
        for module in routed:
            if (path := self._paths.get(module)) is None:
                path = self._paths[module] = _RowPath(module, self._confirmed)
            compat.set_route(module, path)
        try:
            yield
        finally:
            for module in routed:
                compat.set_route(module, None)


@cache
def _takes_only_tensors(cls: Any) -> bool:
    """It spares a trace of attention, of blocks, and of layers that are one kernel already."""
    if issubclass(cls, PackedLayer) or cls.__module__.startswith("torch."):
        return False
    parameters = list(inspect.signature(cls.forward).parameters.values())[1:]
    return 0 < len(parameters) <= 2 and all(p.kind == p.POSITIONAL_OR_KEYWORD for p in parameters)


class _RowPath:
    def __init__(self, module: nn.Module, confirmed: list[object]) -> None:
        self._module, self._confirmed = weakref.ref(module), confirmed
        self.known: dict[object, _Rows | None] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module: Any = self._module()
        is_plain = args and not kwargs and is_plain_inference(args[0])
        if not (is_plain and _are_rows(args)) or _is_hooked(module):
            return compat.MODULE_CALL(module, *args, **kwargs)
        key = tuple((x.ndim, x.shape[-1], x.dtype, x.device) for x in args)
        rows = self.known.get(key)
        if key not in self.known or (rows and not rows.repeats(module)):
            if len(self.known) > 4:  # its last axis counts tokens, so each call would add one
                self.known.clear()
            unchanged, own = Guard(module), compat.MODULE_CALL(module, *args)
            is_pure = isinstance(own, Tensor) and unchanged.holds(module)
            rows = self.known[key] = self._trace(module, args) if is_pure else None
            if not rows:
                return own
        return rows(args) if rows and rows.fits(args[0]) else compat.MODULE_CALL(module, *args)

    def _trace(self, module: nn.Module, args: tuple[Tensor, ...]) -> "_Rows | None":
        try:
            with torch.inference_mode(False), torch.no_grad():
                rows = _Rows(module, args, _PROBES[0])
                if rows.behaviour not in self._confirmed:
                    if _Rows(module, args, _PROBES[1]).behaviour != rows.behaviour:
                        return None
                    self._confirmed.append(rows.behaviour)
        except (NotReplayable, RuntimeError, ValueError, IndexError):  # it may need its real sizes
            return None
        return rows if rows.saves and rows.repeats(module) else None


def _is_hooked(module: nn.Module) -> bool:
    return bool(compat.forward_hooks(module) or foreign_code(m.forward for m in module.modules()))


def _are_rows(args: tuple[Any, ...]) -> bool:
    is_plain = all(type(x) is Tensor and x.is_floating_point() for x in args)
    return (
        is_plain
        and 2 <= args[0].ndim <= 4
        and all(x.shape[:-1] == args[0].shape[:-1] for x in args)
    )


class _Rows:
    """A program that was traced for some number of tokens, and runs for any other."""

    def __init__(self, module: nn.Module, args: tuple[Tensor, ...], sizes: tuple[int, ...]) -> None:
        leading, device = sizes[: args[0].ndim - 1], args[0].device
        inputs = self._probes = [x.new_zeros(*leading, x.shape[-1]) for x in args]
        self._script = Script(device)
        with (tape := Tape(device, skipped={*LINEARS})):
            y = self._script.record(partial(compat.MODULE_CALL, module, *inputs))
        put_weights_side_by_side(tape, module.parameters())
        if tape.conditions or any(node.mutates for node in tape.nodes):
            raise NotReplayable("it branches on values, or changes its inputs")
        self._output, self._tokens = tape.view(y), math.prod(leading)
        del y
        self._script.settle()
        self._inputs, self._constants = [tape.view(x).buffer for x in inputs], tape.constants
        for buffer in self._inputs:
            buffer.storage = None  # each call brings its own
        self.program = Program(tape.nodes, [self._output], device)
        made = {v.buffer: v.numel for s in self.program.steps for v in s.outputs if v}
        self._whole = made | {b: x.numel() for b, x in zip(self._inputs, inputs, strict=True)}
        is_rows = self._output.shape[:-1] == leading and self._output.is_contiguous
        if not is_rows or made.get(self._output.buffer) != self._output.numel:
            raise NotReplayable("it returns something else than a new row for each token")
        self.behaviour = [*map(self._describe, self.program.steps)], self._script.answers()
        self.saves = len(self.program.steps) < len(tape.nodes)
        self._widest = max(self._whole.values()) // self._tokens

    def repeats(self, module: nn.Module) -> bool:
        return self._script.repeats(partial(compat.MODULE_CALL, module, *self._probes))

    def _describe(self, step: Node) -> object:
        """What the step does for each token."""
        op: object = step.op
        if isinstance(op, RowKernel):
            return op.specs, op.program.rows / self._tokens
        x = step.args[MATMULS[op][0] if op in MATMULS else 0]
        if (
            (op not in MATMULS and op is not run_gated)
            or not x.is_contiguous
            or x.numel % (self._tokens * x.shape[-1])
            or x.numel != self._whole.get(x.buffer)
        ):
            raise NotReplayable("it runs an op that fusion does not understand")
        views = (view for view in step.args if isinstance(view, View) and view is not x)
        if any(not view.buffer.is_external for view in views):
            raise NotReplayable("it multiplies tokens with each other")
        return op, x.shape[-1], x.numel // self._tokens, step.output.shape[-1]

    def fits(self, x: Tensor) -> bool:
        """The kernels index with 32 bits."""
        return 0 < x.shape[:-1].numel() * self._widest < 2**32

    def __call__(self, args: tuple[Tensor, ...]) -> Tensor:
        if all(x.is_contiguous() and not x.storage_offset() for x in args):
            return self._run(args)
        # Tokens are taken in the order in which they lie, which the result keeps, as torch's would.
        strides = args[0].stride()
        order = [
            *sorted(range(len(strides) - 1), key=lambda axis: -strides[axis]),
            len(strides) - 1,
        ]
        inputs = (x.permute(order).contiguous() for x in args)
        y = self._run([x.clone() if x.storage_offset() else x for x in inputs])
        return y.permute([order.index(axis) for axis in range(y.ndim)])

    def _run(self, inputs: Sequence[Tensor]) -> Tensor:
        made: dict[Buffer, Tensor] = dict(zip(self._inputs, inputs, strict=True))
        leading = inputs[0].shape[:-1]
        tokens = leading.numel()

        def storage(buffer: Buffer) -> Any:
            return buffer.storage() if buffer.storage else made[buffer].untyped_storage()

        def fetch(view: View) -> Tensor:
            if view.buffer.is_external:
                return view.on(storage(view.buffer))
            return made[view.buffer].view(-1, view.shape[-1])

        for step in self.program.steps:
            op: Any = step.op
            if isinstance(op, RowKernel):
                results = op(
                    [*map(storage, step.args[0])], op.program.rows * tokens // self._tokens
                )
            elif op in LINEARS:
                results = [run_linear(op, *replace_leaves(View, fetch, step.args))]
            else:
                results = [op(*replace_leaves(View, fetch, step.args))]
            made.update(zip(step.makes, results, strict=True))
        return made[self._output.buffer].view(*leading, self._output.shape[-1])
