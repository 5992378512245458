"""Turn the tokens that each expert of a stack gets into Hessians, a batch of experts at a time."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from quantkit.calibration.dataflow import ExpertInputs
from quantkit.calibration.gradients import add_product, gram
from quantkit.methods import gptq
from quantkit.methods.gptq import FactoredHessian
from quantkit.running.ranks import Ranks
from quantkit.weight import rows_per_piece

_POOL_STRIDE = 4  # each token reaches several experts, so a part of their inputs holds most tokens
_BORROWED_PER_INPUT = 1.0  # tokens' weight that an expert's Hessian takes from the pool of all
_BORROWED_WORTH = 3  # those are a mean of many, so they call for less damping than its own do
_PIECES_PER_BATCH = 2  # a dozen arrays of that size are alive at once: 3 GiB on a GPU


class Routed(ExpertInputs):
    """Keeps the inputs of a stack's experts, while it is entered."""

    def __init__(self, stack: Tensor, dtype: torch.dtype) -> None:
        self._rows = rows = [[stack.new_zeros(0, stack.shape[-1], dtype=dtype)] for _ in stack]
        super().__init__(stack, lambda n, x: rows[n].append(x.flatten(0, -2).to(dtype, copy=True)))

    def inputs(self) -> list[Tensor]:
        """[tokens, K] for each expert. They can be taken once."""
        return [torch.cat(self._rows.pop(0)) for _ in range(len(self._rows))]


def problems(
    stack: Tensor,
    inputs: Sequence[Tensor],
    original: Sequence[Tensor] | None,
    is_dispatched: bool,
    ranks: Ranks,
) -> Iterator[tuple[Tensor, Tensor, FactoredHessian]]:
    """For each batch of experts: a view of its weights, their targets, and their Hessians.

    Each expert sees few tokens. So where all read the same hidden states, the tokens of all fill in
    for those that one lacks. With `original` inputs, the targets make from `inputs` what the
    weights make from those. An expert that cancels an attention sink's huge activations needs that.
    """
    width, pooled, borrowed = stack.shape[-1], stack.new_zeros(()), 0
    if is_dispatched:
        sample = torch.cat([x[::_POOL_STRIDE] for x in inputs])
        count = sum(ranks.gather(len(sample)))
        borrowed = min(round(_BORROWED_PER_INPUT * width), count)
        pooled = ranks.add_up(gram(sample)) * (borrowed / max(count, 1))
        del sample
    own = map(sum, zip(*ranks.gather([len(x) for x in inputs]), strict=True))
    tokens = [count + _BORROWED_WORTH * borrowed for count in own]
    step = max(_PIECES_PER_BATCH * rows_per_piece(width, stack.device) // max(stack.shape[1:]), 1)
    for start in range(0, len(stack), step):
        some = slice(start, start + step)
        hessians = ranks.add_up(torch.stack([gram(x) for x in inputs[some]])).add_(pooled)
        target = weight = stack[some]
        if original:
            cross = torch.zeros_like(hessians)
            for total, wanted, x in zip(cross, original[some], inputs[some], strict=True):
                add_product(total, wanted - x, x)
            refit = FactoredHessian(hessians, tokens[some], gptq.EXPERT_REFIT_DAMPING)
            target = weight.baddbmm(weight, refit.solve(ranks.add_up(cross)))
            del refit, cross
        yield weight, target, FactoredHessian(hessians, tokens[some], gptq.INPUT_DAMPING)
