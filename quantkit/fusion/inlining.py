"""Build the row program for one value, from all the nodes before it that have not run yet."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from quantkit.fusion.index import Index
from quantkit.fusion.lowering import FORMULAS, PRIMITIVES, Place
from quantkit.fusion.row_program import COLUMN_VARIABLES, RowProgram, Statement, widened
from quantkit.fusion.tape import Buffer, Node, View
from quantkit.ops.decode_attention import MOST_OPERANDS

_MOST_STATEMENTS = 200  # which bounds registers, compile time and the depth of recursion
Operands = dict[tuple[Buffer, torch.dtype], int]


class RunFirst(Exception):
    """This node cannot be part of the program, so it needs a kernel of its own before it."""

    def __init__(self, node: Node) -> None:
        self.node = node


class Value(int):
    """A statement's number, as opposed to a plain number in a formula."""


class Inliner:
    """The `Builder` of lowering.py. `pending` maps buffers to the nodes that would make them."""

    def __init__(self, program: RowProgram, pending: Mapping[Buffer, Node], operands: Operands):
        self.program, self.pending, self.operands = program, pending, operands
        count, vectors = program.count, program.width // program.count
        self.row = Index.variable("r", program.rows)
        self.column = Index.variable("u", vectors) * count + Index.variable("v", count)
        self.inlined: dict[Node, dict[Index, Value]] = {}
        self._known: dict[Statement, Value] = {}
        self._path: list[Node] = []

    def operand(self, buffer: Buffer, dtype: torch.dtype) -> int:
        return self.operands.setdefault((buffer, dtype), len(self.operands))

    def element(self, node: Node, index: Index) -> Value:
        """The node's result at an index of its buffer."""
        known = self.inlined.setdefault(node, {})
        if index not in known:
            view, place = node.output, [Index()] * len(node.output.shape)
            for depth, axis in enumerate(view.axes_in_memory):
                steps = index // view.strides[axis]
                place[axis] = steps % view.shape[axis] if depth else steps
            self._path.append(node)
            if len(self._path) > _MOST_STATEMENTS // 4:
                raise RunFirst(node)
            known[index] = self._rounded(FORMULAS[node.op](self, node, place), view.dtype)
            self._path.pop()
            is_full = len(self._known) > _MOST_STATEMENTS or len(self.operands) > MOST_OPERANDS - 6
            if is_full and self._path:
                raise RunFirst(node)
        return known[index]

    def read(self, operand: Any, place: Place, dtype: torch.dtype) -> Value:
        if not isinstance(operand, View):
            return self._number(operand.item() if isinstance(operand, Tensor) else operand, dtype)
        index = Index(constant=operand.offset)
        for coordinate, size, stride in zip(place, operand.shape, operand.strides, strict=True):
            index += coordinate * (stride if size > 1 else 0)
        if node := self.pending.get(operand.buffer):
            if (node.output.buffer, node.output.dtype) != (operand.buffer, operand.dtype):
                raise RunFirst(node)
            value = self.element(node, index)
        else:
            detail = self.operand(operand.buffer, operand.dtype), index
            value = self._add(Statement("load", operand.dtype, (), detail), index)
        return value if self._type(value) == widened(dtype) else self._rounded(value, dtype)

    def apply(self, primitive: str, *values: Any) -> Value:
        dtype = self._type(next(value for value in values if isinstance(value, Value)))
        inputs = tuple(v if isinstance(v, Value) else self._number(v, dtype) for v in values)
        gives = torch.bool if PRIMITIVES[primitive].gives_bool else dtype
        return self._add(Statement(primitive, gives, inputs))

    def position(self, index: Index, dtype: torch.dtype) -> Value:
        return self._add(Statement("position", widened(dtype), (), index), index)

    def reduce(self, kind: str, place: Place, size: int, term: Callable[[Index], Any]) -> Value:
        if size != self.program.width or any(i.variables & COLUMN_VARIABLES for i in place):
            raise RunFirst(self._path[-1])
        return self._add(Statement(kind, torch.float32, (term(self.column),)))

    def _type(self, value: Value) -> torch.dtype:
        return widened(self.program.statements[value].dtype)

    def _number(self, number: float, dtype: torch.dtype) -> Value:
        plain = {torch.float32: float, torch.int64: int, torch.bool: lambda x: int(bool(x))}
        text = repr(plain[widened(dtype)](number))  # type: ignore[operator]
        return self._add(Statement("number", widened(dtype), (), text))

    def _rounded(self, value: Value, dtype: torch.dtype) -> Value:
        if dtype in (self.program.statements[value].dtype, self._type(value)):
            return value
        return self._add(Statement("cast", dtype, (value,)))

    def _add(self, statement: Statement, index: Index | None = None) -> Value:
        if statement not in self._known:
            varies = self.program.per_column
            self._known[statement] = Value(len(varies))
            if index is not None:
                varies.append(bool(index.variables & COLUMN_VARIABLES))
            else:
                is_reduction = statement.kind in ("Sum", "Max")
                varies.append(not is_reduction and any(varies[i] for i in statement.inputs))
            self.program.statements.append(statement)
        return self._known[statement]
