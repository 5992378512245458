"""Decide which nodes share a kernel.

A node that lowering.py understands waits until something that it does not understand needs its
result. Then it becomes one row kernel, with all the waiting nodes before it. Every other node runs
as it was recorded.
"""

import math
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence

import torch

from quantkit.fusion.inlining import Inliner, Operands, RunFirst
from quantkit.fusion.kernels import AttentionKernel, RowKernel, TopKKernel
from quantkit.fusion.lowering import is_understood, named_arguments, reduced_axis
from quantkit.fusion.row_program import Extent, RowProgram, Store, vector_count
from quantkit.fusion.small_ops import Products
from quantkit.fusion.tape import Buffer, Node, View, aten, leaves
from quantkit.ops import decode_attention as attention
from quantkit.weight import FLOAT_DTYPES

ATTEND = torch.ops.quantkit.decode_attention.default
COPIES = aten.clone.default, aten._to_copy.default
_MOST_EXTRA_STORES = 3


def schedule(nodes: list[Node], wanted: list[Buffer], device: torch.device) -> list[Node]:
    scheduler = _Scheduler(nodes, wanted, device)
    for node in nodes:
        scheduler.take(node)
    for buffer in reversed(wanted):  # a later result's kernel often makes the earlier ones too
        scheduler.require(buffer)
    return scheduler.steps


class _Scheduler:
    def __init__(self, nodes: list[Node], wanted: list[Buffer], device: torch.device) -> None:
        self.steps: list[Node] = []
        self._wanted, self._device = set(wanted), device
        self._order = {node: number for number, node in enumerate(nodes)}
        self._pending: dict[Buffer, Node] = {}
        self._done: set[Node] = set()
        self._readers: defaultdict[Buffer, list[Node]] = defaultdict(list)
        for node in nodes:
            for buffer in node.reads:
                self._readers[buffer].append(node)
        self._unsettled: set[Buffer] = set()  # written since the last attention kernel
        self._attended = False
        self._arrivals: dict[int, torch.Tensor] = {}

    def take(self, node: Node) -> None:
        if node.op is ATTEND:
            self._attend(node)
        elif _is_top_k_of_short_rows(node):
            (rows,), operands = self._warp_rows(node, node.args[:1])
            kernel = TopKKernel(rows, operands, node.output, self._device)
            self._emit(Node(kernel, ([b for b, _ in operands],), {}, node.outputs), node)
        elif is_understood(node) and not any(map(self._is_used, node.makes[1:])):
            if isinstance(node, Products) and node.is_large:
                self.require(node.args[0].buffer)  # or each channel would compute the input anew
            self._pending[node.output.buffer] = node
            if self._sums_many_products(node):
                self.require(node.output.buffer)  # inlined, it might be computed several times
        else:
            self._run_as_recorded(node)

    def require(self, buffer: Buffer) -> None:
        while node := self._pending.get(buffer):
            try:
                self._run_fused(node)
            except RunFirst as first:
                if first.node is node:
                    self._run_as_recorded(node)
                else:
                    self.require(first.node.output.buffer)

    def _sums_many_products(self, node: Node) -> bool:
        sources = map(self._pending.get, node.reads)
        return any(isinstance(source, Products) and source.is_large for source in sources)

    def _is_used(self, buffer: Buffer) -> bool:
        return buffer in self._wanted or bool(self._readers[buffer])

    def _is_waiting(self, node: Node) -> bool:
        return any(buffer in self._pending for buffer in node.makes)

    def _is_needed(self, node: Node, besides: Container[Node] = ()) -> bool:
        """Whether a node that has yet to run, other than `besides`, reads this waiting one."""
        return node.output.buffer in self._wanted or any(
            reader not in self._done
            and reader not in besides
            and (not self._is_waiting(reader) or self._is_needed(reader, besides))
            for reader in self._readers[node.output.buffer]
        )

    def _is_cheap(self, node: Node) -> bool:
        """Whether working it out again costs no more than loading it."""
        sources = (self._pending.get(buffer) for buffer in node.reads)
        is_simple = node.op in COPIES or not node.reads
        return is_simple and all(source is None or self._is_cheap(source) for source in sources)

    def _emit(self, step: Node, *replaced: Node) -> None:
        self.steps.append(step)
        self._done.update(replaced)
        self._unsettled.update(step.makes, step.mutates)
        for buffer in step.makes:
            self._pending.pop(buffer, None)

    def _run_as_recorded(self, node: Node) -> None:
        for buffer in node.reads:
            self.require(buffer)
        for buffer in node.mutates:  # whatever waits to read the old values must do so now
            for reader in sorted(set(self._waiting_on(buffer)), key=self._order.__getitem__)[::-1]:
                if self._is_waiting(reader) and self._is_needed(reader):
                    self.require(reader.output.buffer)
        self._emit(node, node)

    def _waiting_on(self, buffer: Buffer) -> set[Node]:
        found, buffers = set(), [buffer]
        while buffers:
            for reader in self._readers[buffers.pop()]:
                if reader not in found and self._is_waiting(reader):
                    found.add(reader)
                    buffers.append(reader.output.buffer)
        return found

    def _ancestors(self, node: Node) -> Iterator[Node]:
        """The node, and the waiting ones that it depends on."""
        found, nodes = {node}, [node]
        while nodes:
            yield (node := nodes.pop())
            sources = {self._pending[b] for b in node.reads if b in self._pending} - found
            found |= sources
            nodes += sources

    def _run_fused(self, node: Node) -> None:
        operands: Operands = {}
        program, per_column = self._blank_program(node)
        inliner = Inliner(program, self._pending, operands)
        places = {
            Extent(True, True): inliner.row * program.width + inliner.column,
            Extent(True, False): inliner.row,
            Extent(False, True): inliner.column,  # as the norm that each row of a router repeats
        }
        inliner.element(node, places[own := Extent(True, per_column)])
        stored = [(node, own)]
        for shared in self._shared(inliner, node):
            extents = [
                extent
                for extent, place in places.items()
                if place in inliner.inlined[shared]
                and shared.output.numel == math.prod(extent.shape(program.rows, program.width))
            ]
            if not extents or len(stored) > _MOST_EXTRA_STORES:
                raise RunFirst(shared)
            stored.append((shared, extents[0]))
        for number, (made, extent) in enumerate(stored, len(operands)):
            value = inliner.inlined[made][places[extent]]
            program.stores.append(Store(number, value, made.output.dtype, extent))
        flat = [View(n.output.buffer, n.output.dtype, (n.output.numel,), (1,)) for n, _ in stored]
        kernel = RowKernel(program, operands, self._device)
        kernel.has_matmul = any(isinstance(n, Products) for n in inliner.inlined)
        step = Node(kernel, ([buffer for buffer, _ in operands],), outputs=[*flat])
        self._emit(step, *(made for made, _ in stored))

    def _shared(self, inliner: Inliner, *users: Node) -> list[Node]:
        """The inlined nodes, latest first, whose results something else needs too."""
        inside = {*inliner.inlined, *users}
        shared = (
            n for n in inside - {*users} if self._is_needed(n, inside) and not self._is_cheap(n)
        )
        return sorted(shared, key=self._order.__getitem__, reverse=True)

    def _blank_program(self, node: Node) -> tuple[RowProgram, bool]:
        """Rows as wide as the last reduction, and whether the node fills them or has one value."""
        size, view = node.output.numel, node.output
        reductions = [n for n in self._ancestors(node) if reduced_axis(n) is not None]
        if not reductions:  # each thread has a row of its own
            width = math.gcd(view.shape[view.axes_in_memory[-1]] if size > 1 else 1, 8)
            return RowProgram(size // width, width, width), True
        last = max(reductions, key=self._order.__getitem__)
        width = last.args[0].shape[reduced_axis(last)]
        count = vector_count(width, 32 if width <= 256 else None)
        if size * width == last.args[0].numel:
            depth = 4 if self._sums_many_products(last) else 1
            return RowProgram(size, width, count, depth), False
        if size % width:
            raise RunFirst(last)
        return RowProgram(size // width, width, count), True

    def _attend(self, node: Node) -> None:
        new, rest = node.args[:3], node.args[3:]
        context, fixed = attention.Context(*rest), [view.buffer for view in leaves(View, rest)]
        for buffer in reversed(fixed):  # so that the kernel for `first` also makes the mask
            self.require(buffer)
        rows, operands = self._warp_rows(node, new)
        shape = attention.Shape.of(new[0], new[1], new[2], context)
        if shape.counters not in self._arrivals:
            self._arrivals[shape.counters] = torch.zeros(
                shape.counters, dtype=torch.int32, device=self._device
            )
        # An attention kernel lets the next one start only once all before it have finished.
        early = bool(self._attended) and self._unsettled.isdisjoint(fixed)
        kernel = AttentionKernel(rows, operands, shape, early, self._arrivals[shape.counters])
        self._unsettled.clear()
        self._attended = True
        self._emit(Node(kernel, ([b for b, _ in operands], *rest), {}, node.outputs), node)

    def _warp_rows(
        self, user: Node, views: Sequence[View]
    ) -> tuple[list[tuple[RowProgram, int]], Operands]:
        """For each view, a program with which a warp of the user's kernel computes a row of it."""
        while True:
            try:
                operands: Operands = {}
                return [self._rows_of(user, x, operands) for x in views], operands
            except RunFirst as first:
                self.require(first.node.output.buffer)

    def _rows_of(self, user: Node, x: View, operands: Operands) -> tuple[RowProgram, int]:
        *outer, width = x.shape
        program = RowProgram(math.prod(outer), width, vector_count(width, 32))
        inliner = Inliner(program, self._pending, operands)
        place = [inliner.row // math.prod(outer[i + 1 :]) % size for i, size in enumerate(outer)]
        value = inliner.read(x, [*place, inliner.column], x.dtype)
        if shared := self._shared(inliner, user):
            raise RunFirst(shared[0])
        return program, value


def _is_top_k_of_short_rows(node: Node) -> bool:
    if node.op is not aten.topk.default:
        return False
    x, named = node.args[0], named_arguments(node)
    is_last_axis = bool(x.shape) and named["dim"] in (-1, len(x.shape) - 1)
    fits = is_last_axis and x.dtype in FLOAT_DTYPES and x.shape[-1] <= TopKKernel.WIDEST_ROW
    return bool(fits and node.output.numel and named["largest"])
