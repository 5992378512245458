"""The runner's shortcut for a causal language model whose blocks pass on only hidden states.

Such a model tells its blocks' arguments without running them, so no pass reads all the weights.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from quantkit.running import patching
from quantkit.running.forward import Inputs, Output, random_gradient
from quantkit.running.patching import Form, StopForward, entered, first_tensor, replaced
from quantkit.running.runner import Batch, BlockArguments, BlockRunner, Visit, Watch, autocast

_PROBE_TOKENS = 16


class CausalRunner(BlockRunner):
    """Its blocks are those of the decoder's largest list. `probe` takes the place of `survey`."""

    def _find_blocks(self) -> list[str]:
        if not self.weights.skeleton.is_causal:
            raise self.refusal("is no causal language model")
        inside = {m for m in self.model.get_decoder().modules() if isinstance(m, nn.ModuleList)}
        lists = {name: m for name, m in self.model.named_modules() if m in inside}
        if not any(map(len, lists.values())):
            raise self.refusal("has no list of blocks")
        path = max(lists, key=lambda name: sum(p.numel() for p in lists[name].parameters()))
        return [f"{path}.{index}" for index in range(len(lists[path]))]

    @torch.no_grad()
    def probe(self, visit: Visit | None = None) -> None:
        """Prove on a few tokens that block by block gives what the whole model gives.

        This comes before any other run. `visit` may stand in for `run`, to look at each block.
        """
        ids = torch.arange(_PROBE_TOKENS, device=self.device)[None] * 7 % self.vocabulary
        self._forms: list[Form] = []

        def note(module: nn.Module, args: Any, output: Any) -> None:
            self._forms.append(patching.form_of(output))

        hooks = entered(block.register_forward_hook(note) for block in self.blocks)
        streaming = self.streaming(range(len(self.blocks)), torch.float32)
        with self.holding(self.outer_keys), streaming, hooks, self.running_on("text alone"):
            expected = self.model(input_ids=ids, use_cache=False).logits
        if len(self._forms) != len(self.blocks):
            raise self.refusal("does not run each of its blocks once")
        (batch,), (hidden,) = self.embed([ids])
        for index in range(len(self.blocks)):
            with self.holding(self.keys(index)):
                hidden = (visit or self.run)(index, hidden, batch)
                self.check_finite(self.keys(index), hidden)
        with self.holding(self.outer_keys):
            self.check_finite(self.outer_keys, logits := self.logits(hidden, ids))
        if not (logits - expected).norm() <= 1e-3 * expected.norm():
            raise self.refusal("passes more than hidden states from block to block")

    @torch.no_grad()
    def embed(self, windows: Iterable[Inputs | Tensor]) -> tuple[list[Batch], list[Tensor]]:
        """Each batch of [windows, tokens], and its hidden states before the first block."""
        batches = list(map(Batch.of, windows))
        with self.holding(self.outer_keys):
            states = [self._skip_blocks(batch, None) for batch in batches]
            self.check_finite(self.outer_keys, *states)
        return batches, states

    def logits(self, hidden: Tensor, ids: Tensor) -> Tensor:
        """From the last block's output. The outer keys must be held."""
        return self._skip_blocks(Batch.of(ids), hidden)

    def output_gradients(
        self, batches: Sequence[Batch], states: Sequence[Tensor], seeds: Sequence[int], watch: Watch
    ) -> list[dict[int, Tensor]]:
        """For each batch, a random gradient at the last block's output, which `states` holds."""
        found = []
        with self.holding(self.outer_keys), torch.enable_grad(), watch():
            for batch, hidden, seed in zip(batches, states, seeds, strict=True):
                with autocast(self.device):
                    logits = self.logits(hidden.requires_grad_(), batch.inputs["input_ids"])
                _, gradient = random_gradient(Output(logits, None), seed)
                self.check_finite(self.outer_keys, gradient[..., 0])
                logits.backward(gradient)  # type: ignore[no-untyped-call]
                assert hidden.grad is not None
                found.append({len(self.blocks) - 1: hidden.grad})
        return found

    def backpropagate_to_inputs(
        self, batches: Sequence[Batch], gradients: Sequence[Tensor | None], watch: Watch
    ) -> None:
        with self.holding(self.outer_keys), torch.enable_grad(), watch():
            for batch, gradient in zip(batches, gradients, strict=True):
                if (hidden := self._skip_blocks(Batch(batch.inputs), None)).requires_grad:
                    hidden.backward(gradient)  # type: ignore[no-untyped-call]

    def outputs(self, inputs: Sequence[Inputs]) -> Iterator[Output]:
        """The head stays in float32: logits are large, so bfloat16 would round them visibly."""
        batches, states = self.embed(inputs)
        for index in range(len(self.blocks)):
            with autocast(self.device):
                states = self.advance(index, states, batches)
        with self.holding(self.outer_keys):
            for hidden, call in zip(states, inputs, strict=True):
                yield Output(self.logits(hidden, call["input_ids"]).flatten(0, -2), None)

    def twin(self, read: Callable[[str], Tensor]) -> Self:
        other = super().twin(read)
        other._forms = self._forms
        return other

    def _skip_blocks(self, batch: Batch, last: Tensor | None) -> Tensor:
        """Note each block's arguments. Give their input, or the logits if they had made `last`."""

        def stand_in(form: Form, *args: Any, **kwargs: Any) -> Any:
            hidden, batch.calls[len(batch.calls)] = BlockArguments.of(args, kwargs)
            if len(batch.calls) == len(self.blocks):
                if last is None:
                    raise StopForward(hidden)
                hidden = last
            return patching.in_form_of(form, hidden)

        pairs = zip(self.blocks, self._forms, strict=True)
        with entered(replaced(block, partial(stand_in, form)) for block, form in pairs):
            try:
                ids = batch.inputs["input_ids"].to(self.device)
                return first_tensor(self.model(input_ids=ids, use_cache=False).logits)
            except StopForward as stop:
                return first_tensor(stop.args)
