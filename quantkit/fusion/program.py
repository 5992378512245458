"""A tape, rewritten to use our kernels, that can run again without the code that made it."""

from typing import Any

import torch
from torch import Tensor, UntypedStorage

from quantkit.fusion.kernels import FusedKernel
from quantkit.fusion.matmuls import MATMULS, fold_gates, join_matmuls, matmul_specs, run_gated
from quantkit.fusion.schedule import schedule
from quantkit.fusion.small_ops import spelled_out
from quantkit.fusion.tape import (
    Buffer,
    Node,
    View,
    leaves,
    lifetimes,
    live_nodes,
    replace_leaves,
)
from quantkit.runtime.launch import load_kernels


class Program:
    """It reads and changes the external buffers where they lie, so they must outlive it."""

    def __init__(
        self,
        nodes: list[Node],
        outputs: list[View],
        device: torch.device,
        fuses: bool = True,
        will_grow: bool = False,
    ) -> None:
        """If it `will_grow` to more tokens, an op that is small here need not stay so."""
        self.outputs, self.device = outputs, device
        wanted = [view.buffer for view in outputs]
        self.steps = live_nodes(nodes, wanted)
        if fuses:
            nodes = fold_gates(join_matmuls(self.steps), wanted)
            self.steps = schedule(nodes if will_grow else spelled_out(nodes), wanted, device)
        self.externals, self._freed_after = lifetimes(self.steps, wanted)

    def compile(self) -> None:
        if self.device.type == "cuda":
            ops: list[object] = [step.op for step in self.steps]
            specs = [spec for op in ops if isinstance(op, FusedKernel) for spec in op.specs]
            load_kernels([*specs, *matmul_specs(self.steps, self.device.index)], self.device.index)

    def run(self) -> list[Tensor]:
        return self._run(None)

    def run_with_rounding_noise(self, seed: int) -> list[Tensor]:
        """Each matmul's result is off by a rounding error. That shows how much the model minds."""
        return self._run(torch.Generator(self.device).manual_seed(seed))

    def _run(self, noise: torch.Generator | None) -> list[Tensor]:
        memory: dict[Buffer, Any] = {b: b.storage() for b in self.externals if b.storage}

        def fetch(operand: View | Buffer) -> Tensor | UntypedStorage:
            return (
                memory[operand]
                if isinstance(operand, Buffer)
                else operand.on(memory[operand.buffer])
            )

        for step in self.steps:
            args, kwargs = replace_leaves(View | Buffer, fetch, (step.args, step.kwargs))
            results = leaves(Tensor, step.op(*args, **kwargs))
            for view, result in zip(step.outputs, results, strict=True):
                if noise and _has_matmul(step.op) and result.is_floating_point():
                    # Sums in float32 differ by their order too, and by more than its precision.
                    error = max(torch.finfo(result.dtype).eps / 3, 3e-5)
                    factors = torch.empty_like(result, dtype=torch.float32)
                    result.mul_(factors.normal_(1, error, generator=noise))
                if view:
                    memory[view.buffer] = _laid_out_as(view, result).untyped_storage()
            for buffer in self._freed_after[step]:
                del memory[buffer]
        return [view.on(memory[view.buffer]) for view in self.outputs]


def _has_matmul(op: Any) -> bool:
    return op in MATMULS or op is run_gated or getattr(op, "has_matmul", False)


def _laid_out_as(view: View, result: Tensor) -> Tensor:
    """Later nodes address the buffer by the recorded strides, which an op need not give again."""
    found = View(
        view.buffer,
        result.dtype,
        tuple(result.shape),
        result.stride(),
        int(result.storage_offset()),
    )
    is_flat = (
        view.is_contiguous
        and found.is_contiguous
        and (view.dtype, view.numel) == (found.dtype, found.numel)
    )
    if is_flat or found == view:
        return result
    return view.on(result.new_empty(view.extent, dtype=view.dtype).untyped_storage()).copy_(result)
