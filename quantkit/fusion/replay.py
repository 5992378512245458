"""What a CUDA graph is to a GPU, for a CPU: a tape's ops, each bound to its memory once.

Nothing is fused, as there is no compiler. What goes is the time of the model's Python, of its views
and of most allocations.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from quantkit.fusion.matmuls import LINEARS
from quantkit.fusion.program import Program
from quantkit.fusion.schedule import ATTEND, COPIES
from quantkit.fusion.tape import (
    Buffer,
    Node,
    NotReplayable,
    View,
    aten,
    leaves,
    replace_leaves,
)
from quantkit.ops import packed
from quantkit.ops.decode_attention import reference
from quantkit.ops.linear import cpu

# Ops whose function in `torch` takes the same arguments, and `out`. It is the quickest to call.
_FUNCTIONS = {
    getattr(getattr(aten, name), overload): getattr(torch, name)
    for overload, names in {
        "Tensor": "add sub mul div",
        "default": "neg rsqrt tanh sigmoid cat",
        "Tensor_Scalar": "pow",
        "dim": "mean",
    }.items()
    for name in names.split()
}


class Replay(Program):
    """It holds on to some of the memory that it reads, so drop it once any parameter has moved."""

    def __init__(
        self,
        nodes: list[Node],
        outputs: list[View],
        device: torch.device,
        parameters: Iterable[Tensor],
    ) -> None:
        super().__init__(nodes, outputs, device, fuses=False)
        binder = _Binder(parameters)
        self._calls = []
        for node in self.steps:
            self._calls.append(binder.bind(node))
            for buffer in self._freed_after[node]:
                binder.free(buffer)
        self._outputs = [binder.tensor(view) for view in outputs]

    def run(self) -> list[Tensor]:
        """The next run overwrites the results."""
        for call in self._calls:
            call()
        return self._outputs


class _Binder:
    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._memory: dict[Buffer, UntypedStorage] = {}
        self._spare = defaultdict[int, list[UntypedStorage]](list)  # reused, to stay in the cache
        self._parameters = {parameter.data_ptr(): parameter for parameter in parameters}

    def free(self, buffer: Buffer) -> None:
        if (storage := self._memory.pop(buffer, None)) is not None:
            self._spare[storage.nbytes()].append(storage)

    def tensor(self, view: View) -> Tensor:
        storage: Any = view.buffer.storage() if view.buffer.storage else self._memory[view.buffer]
        if storage is None:
            raise NotReplayable("it replaces its own tensors during a step")
        return view.on(storage)

    def _operand(self, view: View) -> Tensor:
        """A parameter stays itself, so that its memory goes when it moves and edits are seen."""
        tensor = self.tensor(view)
        parameter = self._parameters.get(tensor.data_ptr(), tensor)
        return (
            parameter if parameter.dtype == view.dtype and parameter.is_set_to(tensor) else tensor
        )

    def bind(self, node: Node) -> Callable[[], object]:
        for view in filter(None, node.outputs):
            spare = self._spare[size := view.extent * view.dtype.itemsize]
            self._memory[view.buffer] = (
                spare.pop()
                if spare
                else torch.empty(size, dtype=torch.uint8, device="cpu").untyped_storage()
            )
        op, outputs = node.op, [self.tensor(view) if view else None for view in node.outputs]
        args, kwargs = replace_leaves(View, self._operand, (node.args, node.kwargs))
        y: Any = outputs[0]
        if op in COPIES:
            return partial(y.copy_, args[0])
        if op in _FUNCTIONS and isinstance(args[0], Tensor | list):
            return partial(_FUNCTIONS[op], *args, **kwargs, out=y)
        if op is ATTEND:
            return lambda: y.copy_(reference(*args))
        if op in LINEARS:
            x, *weight, bias, activation = args
            if cpu.can_bind(x, w := packed.from_operands(*weight), bias, y) and not activation:
                return cpu.bind(x, w, bias, y)
        return partial(_as_recorded, op, args, kwargs, outputs)


def _as_recorded(op: Any, args: Any, kwargs: Any, outputs: list[Tensor | None]) -> None:
    for output, result in zip(outputs, leaves(Tensor, op(*args, **kwargs)), strict=True):
        if output is not None:
            output.copy_(result)
