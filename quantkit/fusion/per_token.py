"""Code that treats each token alike, such as a norm, an MLP or rotary, fused for any count of them.

Code qualifies by behaviour: it works without knowing the count, and gives the same kernels for two.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from numbers import Number
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from quantkit import compat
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
from quantkit.fusion.tape import Buffer, Node, NotReplayable, Tape, View, leaves, replace_leaves

_PRIMES = 3, 5, 7, 11, 13, 17, 19, 23, 29, 31
_GROWTH = 1 << 16  # how many times a probe's count the real one may be


class Layout(NamedTuple):
    """A dense tensor whose outermost axes in memory count tokens."""

    dtype: torch.dtype
    order: tuple[int, ...]  # its axes, outermost first
    sizes: tuple[int, ...]  # of the other axes, in that order

    def view(self, flat: Tensor, counts: Sequence[int]) -> Tensor:
        inverse = [self.order.index(axis) for axis in range(len(self.order))]
        return flat.view(*counts, *self.sizes).permute(inverse)


def layouts_of(args: Sequence[Any]) -> tuple[tuple[Layout, ...], tuple[int, ...]] | None:
    """With the sizes that count tokens. All must have those of the one with the fewest axes."""
    if not all(type(x) is Tensor and x.is_floating_point() and 2 <= x.ndim <= 4 for x in args):
        return None
    layouts, counts, outer = [], set(), min(x.ndim for x in args) - 1
    for x in args:
        shape, strides, last = x.shape, x.stride(), x.ndim - 1
        order = *sorted(range(last), key=lambda axis: (-strides[axis], -shape[axis])), last
        sizes = tuple(shape[axis] for axis in order)
        counts.add(sizes[:outer])
        layouts.append(Layout(x.dtype, order, sizes[outer:]))
    return (tuple(layouts), counts.pop()) if len(counts) == 1 else None


def probe_counts(layouts: Sequence[Layout]) -> list[list[int]]:
    """Two sets of small ones, which divide no other axis."""
    free = [n for n in _PRIMES if all(size % n for layout in layouts for size in layout.sizes)]
    outer = len(layouts[0].order) - len(layouts[0].sizes)
    return [free[:outer], [free[outer], *free[: outer - 1]]]


class _Hidden(Number):
    """It stands for a count of tokens in a shape. Code that uses it fails."""

    def _fail(self, *_: object) -> Any:
        raise NotReplayable("it depends on the count of tokens")

    __eq__ = __hash__ = __bool__ = __repr__ = _fail


_HIDDEN = _Hidden()


def _blindly(counts: list[int], func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """One call of torch, by code that may not learn the counts, or cut the tokens short."""
    answer = func(*args, **kwargs)
    if isinstance(answer, torch.Size) and not {*answer}.isdisjoint(counts):
        return tuple(_HIDDEN if size in counts else size for size in answer)
    x, parts = args[0] if args else None, [*leaves(Tensor, answer)]
    if type(x) is Tensor and parts and [*leaves(int | slice, (args, [*kwargs.values()]))]:
        # A slice that is longer than the probe would look like none.
        is_view = parts[0].untyped_storage() is x.untyped_storage()
        for axis in range(x.ndim - 1 if is_view else 0):
            if all(x.shape[axis] % count for count in counts):
                continue
            with compat.without_dispatch_modes():
                shape = [size * _GROWTH if a == axis else size for a, size in enumerate(x.shape)]
                long = torch.empty(shape, device="meta")
                found = [y.numel() for y in leaves(Tensor, func(long, *args[1:], **kwargs))]
            if found != [y.numel() * _GROWTH for y in parts]:
                raise NotReplayable("it depends on the count of tokens")
    return answer


class PerToken:
    """A program that was traced for a few tokens, and runs for any other count."""

    def __init__(
        self,
        code: Callable[..., Any],
        parameters: Iterable[nn.Parameter],
        layouts: Sequence[Layout],
        counts: list[int],
        device: torch.device,
    ) -> None:
        self._layouts, self._tokens = layouts, math.prod(counts)
        self._probes = [
            x.view(torch.zeros(*counts, *x.sizes, dtype=x.dtype, device=device), counts)
            for x in layouts
        ]
        self._script = Script(device)
        with (tape := Tape(device, skipped={*LINEARS})):
            output = self._script.record(lambda: code(*self._probes), partial(_blindly, counts))
            ops, self._is_tuple = len(tape.nodes), type(output) is tuple
            results = [_as_rows(y, counts) for y in (output if self._is_tuple else [output])]
        put_weights_side_by_side(tape, parameters)
        if tape.conditions or any(node.mutates for node in tape.nodes):
            raise NotReplayable("it branches on values, or changes its inputs")
        views = [tape.view(y) for y, *_ in results]
        self._results = [result[1:] for result in results]
        del output, results
        self._script.settle()
        self._inputs, self._constants = [tape.view(x).buffer for x in self._probes], tape.constants
        for buffer in self._inputs:
            buffer.storage = None  # each call brings its own
        self.program = Program(tape.nodes, views, device, will_grow=True)
        made = {v.buffer: v.numel for s in self.program.steps for v in s.outputs if v}
        if len({view.buffer for view in views if made.get(view.buffer) == view.numel}) < len(views):
            raise NotReplayable("its results share memory")
        self._whole = made | {b: x.numel() for b, x in zip(self._inputs, self._probes, strict=True)}
        work = [*map(self._describe, self.program.steps)]
        self.behaviour = work, replace_leaves(_Hidden, id, self._script.answers()), self._results
        self.saves = len(work) + sum(is_moved for _, is_moved in self._results) < ops
        self._widest = max(self._whole.values()) // self._tokens

    def repeats(self, code: Callable[..., Any]) -> bool:
        return self._script.repeats(lambda: code(*self._probes))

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

    def fits(self, counts: Sequence[int]) -> bool:
        """The kernels index with 32 bits."""
        return 0 < (tokens := math.prod(counts)) <= _GROWTH and tokens * self._widest < 2**31

    def __call__(self, args: Sequence[Tensor], counts: Sequence[int]) -> Any:
        made, tokens = dict[Buffer, Tensor](), math.prod(counts)
        for buffer, x, layout in zip(self._inputs, args, self._layouts, strict=True):
            x = x.permute(layout.order).contiguous()
            made[buffer] = x.clone() if x.storage_offset() else x

        def storage(buffer: Buffer) -> Any:
            return buffer.storage() if buffer.storage else made[buffer].untyped_storage()

        def fetch(view: View) -> Tensor:
            if view.buffer.is_external:
                return view.on(storage(view.buffer))
            return made[view.buffer].view(-1, view.shape[-1])

        for step in self.program.steps:
            op: Any = step.op
            if isinstance(op, RowKernel):
                rows = op.program.rows * tokens // self._tokens
                results = op([*map(storage, step.args[0])], rows)
            elif op in LINEARS:
                results = [run_linear(op, *replace_leaves(View, fetch, step.args))]
            else:
                results = [op(*replace_leaves(View, fetch, step.args))]
            made.update(zip(step.makes, results, strict=True))
        outputs = []
        for view, (layout, is_moved) in zip(self.program.outputs, self._results, strict=True):
            y = layout.view(made[view.buffer], counts)
            outputs.append(y.contiguous() if is_moved else y)
        return tuple(outputs) if self._is_tuple else outputs[0]


def _as_rows(y: Any, counts: list[int]) -> tuple[Tensor, Layout, bool]:
    """A result with its tokens outermost, and whether that took a copy of a contiguous one."""
    if type(y) is not Tensor:
        raise NotReplayable("it returns something else than tensors")
    outer = [y.shape.index(count) for count in counts]
    order = *outer, *(axis for axis in range(y.ndim) if axis not in outer)
    rows = y.permute(order)
    if (is_moved := not rows.is_contiguous()) and not y.is_contiguous():
        raise NotReplayable("it returns something else than a row for each token")
    return rows.contiguous(), Layout(y.dtype, order, rows.shape[len(outer) :]), is_moved
