"""Straight-line code for one row, as CUDA (csrc/rows.cuh) and as its torch reference."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantkit.fusion.index import Index
from quantkit.fusion.lowering import PRIMITIVES
from quantkit.runtime.launch import C_TYPES, instantiate
from quantkit.sizes import ceil_div

COLUMN_VARIABLES = frozenset("uv")  # the row is r, and the column is count * u + v


class Statement(NamedTuple):
    """`kind` is a primitive, or load, number, position, cast, Sum or Max.

    `inputs` count through the statements before it. `dtype` is float32, int64 or bool, but for a
    load's or a cast's, which is then widened to one of those.
    """

    kind: str
    dtype: torch.dtype
    inputs: tuple[int, ...] = ()
    detail: Any = None  # a load's operand and Index, a position's Index, or a number's text


def widened(dtype: torch.dtype) -> torch.dtype:
    if dtype == torch.bool:
        return dtype
    return torch.float32 if dtype.is_floating_point else torch.int64


class Extent(NamedTuple):
    """The axes of a program along which a result varies."""

    per_row: bool
    per_column: bool

    def shape(self, rows: int, width: int) -> tuple[int, int]:
        return rows if self.per_row else 1, width if self.per_column else 1


class Store(NamedTuple):
    operand: int
    value: int
    dtype: torch.dtype
    extent: Extent


@dataclass
class RowProgram:
    rows: int
    width: int
    count: int  # of columns in a vector
    depth: int = 1  # vectors that a thread should have in flight
    statements: list[Statement] = field(default_factory=list)
    per_column: list[bool] = field(default_factory=list)
    stores: list[Store] = field(default_factory=list)

    @property
    def threads(self) -> int:
        """For each row."""
        return min(1 << ((self.width // self.count - 1) // self.depth).bit_length(), 1024)

    def kernel_code(self, constants: str) -> str:
        reductions = sum(s.kind in ("Sum", "Max") for s in self.statements)
        lines = [f"__shared__ float scratch[{reductions}][32];"] if reductions else []
        lines += [*self._lines("scratch[{}]"), "if (!writes) return;"]
        for operand, value, dtype, (per_row, per_column) in self.stores:
            target = f"static_cast<{C_TYPES[dtype]}*>(operands[{operand}])"
            if not per_row:
                lines.append(f"if (r == 0) {self._write(target, value)}")
            elif per_column:
                lines.append(self._write(f"{target} + r * {self.width}u", value))
            else:
                lines.append(f"if (threadIdx.x % {self.threads} == 0) {target}[r] = t{value};")
        run = _function("run(void* const* operands, u32 r, bool writes)", lines)
        return f"struct Program {{\n{self._shape(self.threads)}\n{run}{constants}}};"

    def warp_code(self, name: str, value: int, dtype: torch.dtype) -> str:
        """A function with which one warp puts the row of `value` into shared memory."""
        lines = [self._shape(32), *self._lines("nullptr"), self._write("target", value)]
        return _function(f"{name}(void* const* operands, u32 r, {C_TYPES[dtype]}* target)", lines)

    def _shape(self, threads: int) -> str:
        return f"using Shape = {instantiate('Row', threads, self.width // self.count, self.count)};"

    def _name(self, value: int) -> str:
        return f"t{value}[e]" if self.per_column[value] else f"t{value}"

    def _write(self, target: str, value: int) -> str:
        return f"Shape::write({target}, [&](int e) {{ return {self._name(value)}; }});"

    def _lines(self, scratch: str) -> list[str]:
        """Loads come first, so that all are in flight before a reduction waits."""
        lines, reductions = [], 0
        for number, s in sorted(enumerate(self.statements), key=lambda p: p[1].kind != "load"):
            if s.kind in ("Sum", "Max"):
                term = f"[&](int e) {{ return {self._name(s.inputs[0])}; }}"
                text = f"Shape::reduce<{s.kind}>({scratch.format(reductions)}, {term})"
                reductions += 1
            elif s.kind == "load" and (start := self._vector_start(s.detail[1])):
                text = f"Shape::read({_pointer(s)}, [&](u32 u) {{ return {start}; }})"
            else:
                text = f"{C_TYPES[widened(s.dtype)]}({self._expression(s)})"
                if self.per_column[number]:
                    text = f"Shape::each([&](int e, u32 u, u32 v) {{ return {text}; }})"
            lines.append(f"const auto t{number} = {text};")
        return lines

    def _vector_start(self, index: Index) -> Index | None:
        """Where the elements of a vector lie side by side and aligned, the first one's index."""
        coarse, fine = index.split(self.count)
        is_vector = fine == Index.variable("v", self.count) and "v" not in coarse.variables
        return coarse * self.count if is_vector and self.count > 1 else None

    def _expression(self, s: Statement) -> str:
        names = [self._name(value) for value in s.inputs]
        if s.kind == "load":
            return f"{_pointer(s)}[{s.detail[1]}]"
        if s.kind == "cast":
            return f"{C_TYPES[s.dtype]}({names[0]})"
        if s.kind == "number" and s.dtype == torch.float32:
            bits = int(torch.tensor(float(s.detail)).view(torch.int32))
            return f"__int_as_float({bits})"  # which can also spell infinity
        if s.kind == "number":
            return f"{int(s.detail)}ull" if int(s.detail) >= 0 else f"{s.detail}ll"
        return str(s.detail) if s.kind == "position" else PRIMITIVES[s.kind].cpp.format(*names)

    def reference(self, operands: Sequence[Tensor], rows: int) -> list[Tensor]:
        """Every statement's values, after doing the stores. The operands are flat."""
        device = operands[0].device if operands else None
        columns = torch.arange(self.width, device=device)[None]
        row = torch.arange(rows, device=device)[:, None]
        variables = {"r": row, "u": columns // self.count, "v": columns % self.count}
        values: list[Tensor] = []
        for s in self.statements:
            inputs = [values[number] for number in s.inputs]
            if s.kind == "load":
                value = operands[s.detail[0]][s.detail[1].evaluate(variables)]
            elif s.kind in ("number", "position"):
                found = s.detail.evaluate(variables) if s.kind == "position" else _parse(s)
                value = torch.as_tensor(found, device=device)
            elif s.kind in ("Sum", "Max"):
                terms = inputs[0].expand(rows, self.width)
                value = terms.sum(1, True) if s.kind == "Sum" else terms.amax(1, True)
            else:
                value = inputs[0] if s.kind == "cast" else PRIMITIVES[s.kind].reference(*inputs)
            values.append(value.to(s.dtype).to(widened(s.dtype)))
        for operand, number, _, extent in self.stores:
            shape = extent.shape(rows, self.width)
            value = values[number].expand(rows, self.width)[: shape[0], : shape[1]]
            operands[operand][: math.prod(shape)].view(shape).copy_(value)
        return values


def vector_count(width: int, threads: int | None = None) -> int:
    """Up to 8 columns that divide a row, and no more than it takes to occupy `threads`."""
    most = 8 if threads is None else 1 << (ceil_div(width, threads) - 1).bit_length()
    return math.gcd(width, most, 8)


def _parse(number: Statement) -> float:
    return float(number.detail) if number.dtype == torch.float32 else int(number.detail)


def _pointer(load: Statement) -> str:
    return f"static_cast<const {C_TYPES[load.dtype]}*>(operands[{load.detail[0]}])"


def _function(signature: str, lines: list[str]) -> str:
    return f"__device__ static void {signature} {{\n  " + "\n  ".join(lines) + "\n}\n"


def prefetch_code(sizes: dict[int, int]) -> str:
    """Asks L2 for these operands' first bytes, while the kernel before still runs."""
    lines = [f"prefetch(operands[{operand}], {size});" for operand, size in sizes.items()]
    return _function("prefetch_constants(void* const* operands)", lines)
