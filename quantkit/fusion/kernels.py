"""The steps that fusion puts into a program. Each launches a kernel, or runs its reference."""

import math
from collections.abc import Sequence
from ctypes import Structure, c_uint32, c_void_p
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from quantkit.fusion.inlining import Operands
from quantkit.fusion.row_program import RowProgram, prefetch_code
from quantkit.fusion.tape import View
from quantkit.ops import decode_attention as attention
from quantkit.runtime.gpu import describe
from quantkit.runtime.launch import KernelSpec, fields, instantiate, load_kernel
from quantkit.sizes import ceil_div

_MOST_PREFETCH_BYTES = 1 << 20


class _RowsArguments(Structure):
    _fields_ = (("operands", c_void_p * attention.MOST_OPERANDS), ("rows", c_uint32))


class _TopKArguments(Structure):
    _fields_ = (_RowsArguments._fields_[0], *fields(c_void_p, "values indices"))


class FusedKernel:
    """Its first argument is the list of the storages that its operands lie in."""

    specs: list[KernelSpec]

    def __init__(self, operands: Operands, device: torch.device) -> None:
        self.device = device
        self._dtypes = [dtype for _, dtype in operands]
        storages = (buffer.storage() if buffer.storage else None for buffer, _ in operands)
        sizes = {n: storage.nbytes() for n, storage in enumerate(storages) if storage is not None}
        # Small operands, such as a norm's or a router's weight, are prefetched so that none waits.
        self._prefetch = prefetch_code(
            {n: size for n, size in sizes.items() if 256 <= size <= _MOST_PREFETCH_BYTES}
        )

    def _flat(self, storages: Sequence[UntypedStorage]) -> list[Tensor]:
        pairs = zip(storages, self._dtypes, strict=True)
        return [torch.empty(0, dtype=dtype, device=s.device).set_(s) for s, dtype in pairs]

    def _reference(
        self, storages: Sequence[UntypedStorage], rows: RowProgram, value: int
    ) -> Tensor:
        return rows.reference(self._flat(storages), rows.rows)[value].expand(rows.rows, rows.width)


class RowKernel(FusedKernel):
    has_matmul = False

    def __init__(self, program: RowProgram, operands: Operands, device: torch.device) -> None:
        super().__init__(operands, device)
        self.program = program

    @cached_property
    def specs(self) -> list[KernelSpec]:  # type: ignore[override]
        threads, code = max(self.program.threads, 128), self.program.kernel_code(self._prefetch)
        instance = instantiate("rows", "Program", threads)
        return [KernelSpec("rows.cuh", instance, _RowsArguments, threads, code=code)]

    @cached_property
    def _loaded(self) -> Any:
        return load_kernel(self.specs[0], self.device.index)

    def __call__(self, storages: Sequence[UntypedStorage], rows: int | None = None) -> list[Tensor]:
        program, rows = self.program, rows or self.program.rows
        outputs = [
            torch.empty(
                math.prod(s.extent.shape(rows, program.width)), dtype=s.dtype, device=self.device
            )
            for s in program.stores
        ]
        if self.device.type != "cuda":
            program.reference([*self._flat(storages), *outputs], rows)
            return outputs
        addresses = (*(s.data_ptr() for s in storages), *(t.data_ptr() for t in outputs))
        blocks = ceil_div(rows * program.threads, self.specs[0].threads)
        self._loaded.launch((blocks, 1), _RowsArguments(addresses, rows))
        return outputs


class TopKKernel(FusedKernel):
    """torch.topk of short rows, which it computes. Of equal values, the earlier comes first."""

    WIDEST_ROW = 1024

    def __init__(
        self, rows: tuple[RowProgram, int], operands: Operands, result: View, device: torch.device
    ) -> None:
        super().__init__(operands, device)
        (self._program, self._value), self._dtype, self._shape = rows, result.dtype, result.shape

    @cached_property
    def specs(self) -> list[KernelSpec]:  # type: ignore[override]
        row, width = self._program.warp_code("row", self._value, self._dtype), self._program.width
        instance = instantiate("top_k", "Scores", self._dtype, width, self._shape[-1])
        threads, code = 32 * ceil_div(width, 32), f"struct Scores {{\n{row}{self._prefetch}}};"
        return [KernelSpec("top_k.cuh", instance, _TopKArguments, threads, code=code)]

    def __call__(self, storages: Sequence[UntypedStorage]) -> list[Tensor]:
        if self.device.type != "cuda":
            scores = self._reference(storages, self._program, self._value).to(self._dtype)
            ranked = scores.sort(descending=True, stable=True)
            return [t[:, : self._shape[-1]].reshape(self._shape) for t in ranked]
        dtypes = self._dtype, torch.int64
        outputs = [torch.empty(self._shape, dtype=dtype, device=self.device) for dtype in dtypes]
        addresses = tuple(storage.data_ptr() for storage in storages)
        arguments = _TopKArguments(addresses, *(t.data_ptr() for t in outputs))
        load_kernel(self.specs[0], self.device.index).launch((self._program.rows, 1), arguments)
        return outputs


class AttentionKernel(FusedKernel):
    """Decode attention that computes its own query, key and value.

    Each of `rows` is a program and the number of the value that it is run for.
    """

    def __init__(
        self,
        rows: Sequence[tuple[RowProgram, int]],
        operands: Operands,
        shape: attention.Shape,
        early: bool,
        arrivals: Tensor,
    ) -> None:
        super().__init__(operands, arrivals.device)
        self._rows, self._shape, self._early, self._arrivals = rows, shape, early, arrivals

    @cached_property
    def specs(self) -> list[KernelSpec]:  # type: ignore[override]
        functions = (
            program.warp_code(name, value, self._shape.dtype)
            for name, (program, value) in zip(("query", "key", "value"), self._rows, strict=True)
        )
        code = f"struct NewRows {{\n{''.join(functions)}{self._prefetch}}};"
        multiprocessors = (
            describe(self.device.index).multiprocessors if self.device.type == "cuda" else 132
        )
        return attention.kernel_specs(self._shape, multiprocessors, self._early, code)

    def __call__(self, storages: Sequence[UntypedStorage], *arguments: Any) -> Tensor:
        context, shape = attention.Context(*arguments), self._shape
        if self.device.type == "cuda":
            addresses = [storage.data_ptr() for storage in storages]
            return attention.launch(self.specs, shape, addresses, context, self._arrivals)
        new = (
            self._reference(storages, p, value).to(shape.dtype).reshape(shape.queries, -1, p.width)
            for p, value in self._rows
        )
        return attention.reference(*new, *context)
