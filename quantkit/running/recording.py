"""Run any model a block at a time, by recording what a real forward pass gives each block.

This takes encoders, encoder-decoders, towers, and decoders whose blocks pass on more than hidden
states. A block's other arguments, such as an encoder's output, stay those of the original model.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quantkit.running.blockwise import Batch, BlockModel, Call, Visit
from quantkit.running.forward import Inputs, random_gradient, run_model
from quantkit.running.patching import entered, first_tensor


class RecordedModel(BlockModel):
    """Its blocks are the members of its outermost lists, and each linear layer outside those.

    `survey` must come first. It leaves those that the inputs run exactly once, in running order.
    """

    def _find_blocks(self) -> list[str]:
        layers = [k for k, role in self.roles.items() if role.name in ("linear", "experts")]
        paths: dict[str, None] = {}
        for key in layers:
            steps = key.split(".")[:-1]
            lineage = [".".join(steps[:n]) for n in range(len(steps) + 1)]
            is_list = [isinstance(self.model.get_submodule(p), nn.ModuleList) for p in lineage]
            members = (p for n, p in enumerate(lineage[1:]) if is_list[n] and not is_list[n + 1])
            paths[next(members, lineage[-1])] = None
        return list(paths)

    def survey(self, inputs: Inputs) -> int:
        """Returns how many tokens the first block gets from these inputs."""
        runs: list[int] = []

        def note(index: int, _: nn.Module, args: Any, kwargs: Any) -> None:
            hidden = Call.of(args, kwargs)[0]
            runs.extend([index] * (1 if hidden.is_floating_point() and hidden.ndim > 1 else 2))

        with torch.no_grad(), self.whole(), self._before_each_block(note):
            self._forward(inputs)
        paths = [self.prefixes[index][:-1] for index, count in Counter(runs).items() if count == 1]
        if not paths:
            raise self.refusal("runs none of its blocks exactly once")
        self._use_blocks(paths)
        (self._sample,), _ = self.embed([inputs])
        return self._sample.restarts[0].shape[:-1].numel()

    def _before_each_block(self, hook: Callable[..., Any]) -> AbstractContextManager[Any]:
        return entered(
            block.register_forward_pre_hook(partial(hook, index), with_kwargs=True)
            for index, block in enumerate(self.blocks)
        )

    def _after_each_block(self, hook: Callable[..., Any]) -> AbstractContextManager[Any]:
        pairs = enumerate(self.blocks)
        return entered(block.register_forward_hook(partial(hook, index)) for index, block in pairs)

    def _forward(self, inputs: Inputs) -> Any:
        with self.running_on(", ".join(inputs)):
            return run_model(self.model, {k: v.to(self.device) for k, v in inputs.items()})

    @torch.no_grad()
    def embed(self, windows: Iterable[Inputs | Tensor]) -> tuple[list[Batch], list[Tensor]]:
        batches = list(map(Batch.of, windows))
        last: dict[int, Tensor] = {}

        def note_input(index: int, _: nn.Module, args: Any, kwargs: Any) -> None:
            hidden, batch.calls[index] = Call.of(args, kwargs)
            before = last.pop(index - 1, None)
            if before is None or not torch.equal(before, hidden):
                self.check_finite(self.outer_keys, hidden)
                batch.restarts[index] = hidden.clone()

        def note_output(index: int, _: nn.Module, args: Any, output: Any) -> None:
            self.check_finite(self.keys(index), first_tensor(output))
            last[index] = first_tensor(output).clone()

        with self.whole(), self._before_each_block(note_input), self._after_each_block(note_output):
            for batch in batches:
                self._forward(batch.inputs)
                last.clear()
        return batches, [torch.empty(0)] * len(batches)

    @torch.no_grad()
    def probe(self, visit: Visit | None = None) -> None:
        hidden = torch.empty(0)
        for index in range(len(self.blocks)):
            with self.holding(self.keys(index)):
                hidden = self._sample.restarts.get(index, hidden)
                hidden = (visit or self.run)(index, hidden, self._sample)

    def output_gradients(
        self, batches: Sequence[Batch], states: Sequence[Tensor], seeds: Sequence[int]
    ) -> list[dict[int, Tensor]]:
        """At every block's output, since the model may read any of them."""
        found: list[dict[int, Tensor]] = []

        def attach(index: int, _: nn.Module, args: Any, output: Any) -> None:
            tensor = first_tensor(output).requires_grad_()
            tensor.register_hook(lambda gradient: found[-1].update({index: gradient.cpu()}))  # type: ignore[no-untyped-call]

        with self.whole(), self._after_each_block(attach), torch.enable_grad():
            for batch, seed in zip(batches, seeds, strict=True):
                found.append({})
                output, gradient = random_gradient(self._forward(batch.inputs), seed)
                output.backward(gradient)  # type: ignore[no-untyped-call]
        return found
