"""Quantize one block's weights in running order, each on the inputs that it will really get.

Two streams of hidden states pass through the block: the original model's, and the quantized
model's. Before a layer is rounded, it is refitted to turn the second into the first.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quantkit.calibration.dataflow import Dataflow, matrix_of, owner_of
from quantkit.calibration.experts import Routed, problems
from quantkit.calibration.gradients import (
    FIRST_POSITIONS,
    Sensitivity,
    add_gram,
    add_product,
    mirrored,
)
from quantkit.calibration.options import Calibration
from quantkit.checkpoint.manifest import Packing
from quantkit.errors import QuantkitError
from quantkit.methods import gptq
from quantkit.methods.gptq import FactoredHessian, Rounded, round_calibrated
from quantkit.running import patching
from quantkit.running.patching import Form, StopForward, entered, first_tensor, replaced
from quantkit.running.runner import Batch, BlockRunner, autocast, fast_dtype, reaching

_MAX_TOKEN_NORM = 3.0  # times the median. Attention sinks are hundreds of times larger.
_EMPHASIS = 4.0, 100.0  # the least and the most that a position counts for, if more than once
_LIKENESS_WEIGHT = 0.25  # the dampings were tuned on text, whose tokens are not independent either


class BlockCalibration:
    """Rounds a block that is in memory, and moves both lists of hidden states past it."""

    def __init__(
        self,
        model: BlockRunner,
        index: int,
        dataflow: Dataflow,
        batches: Sequence[Batch],
        original: list[Tensor],
        quantized: list[Tensor],
        options: Calibration,
    ) -> None:
        self.model, self.index, self.dataflow, self.batches = model, index, dataflow, batches
        self.original, self.quantized = original, quantized
        self.ranks, self.search = options.ranks, options.effort.search
        self.numbers = reaching(batches, index)
        for number, batch in enumerate(batches):
            if index in batch.restarts:
                original[number] = quantized[number] = batch.restarts.pop(index)
        self.dtype = fast_dtype(model.device)
        # By batch: the original's inputs to each stage, and its residual stream there.
        self.inputs: dict[str, dict[int, Tensor]] = defaultdict(dict)
        self.streams: dict[str, dict[int, Tensor]] = defaultdict(dict)
        self.outputs: dict[nn.Module, Tensor] = {}  # each branch's, in the current forward pass
        self.routed: dict[str, Routed] = {}
        self.forms: dict[nn.Module, tuple[bool, Form]] = {}

    def quantize(
        self, packings: Mapping[str, Packing], outputs: Mapping[str, Sensitivity]
    ) -> Iterator[tuple[str, Rounded]]:
        """Each weight's channels."""
        hooks = (b.register_forward_hook(self._note_branch) for b in self.dataflow.branches)
        with entered(hooks) as stack:
            before = list(self.original)
            self._run_original()
            for key in list(self.routed):  # first, while the layers that lead to a router are exact
                yield key, self._round_experts(key, packings[key], outputs.get(key), before)
            for stage in self.dataflow.stages:
                if matrix_of(self.model, stage[0]).ndim == 3:
                    continue
                yield from self._round_stage(stage, packings, outputs)
                if stage[0] in self.dataflow.writers and self.numbers:
                    stack.enter_context(self._settled(stage[0]))
                del self.inputs[stage[0]]
            self._advance(self.quantized)

    def replay(self, values: Mapping[str, Tensor]) -> None:
        """Move on with the weights that an earlier run found."""
        self._advance(self.original)
        for key, value in values.items():
            matrix = matrix_of(self.model, key)
            matrix.copy_(value.view(matrix.shape))
        self._advance(self.quantized)

    def _run(self, states: list[Tensor], number: int) -> Tensor:
        self.number, self.hidden = number, states[number]
        self.outputs.clear()
        with autocast(self.model.device):
            return self.model.run(self.index, self.hidden, self.batches[number])

    def _advance(self, states: list[Tensor]) -> None:
        for number in self.numbers:
            states[number] = self._run(states, number)
            self.model.check_finite(self.model.keys(self.index), states[number])

    def _note_branch(self, branch: nn.Module, args: Any, output: Any) -> None:
        self.forms[branch] = first_tensor(output).ndim > 2, patching.form_of(output)
        self.outputs[branch] = first_tensor(output).reshape(self.hidden.shape).clone()

    def _stream(self) -> Tensor:
        """The residual stream so far, as [tokens, width]."""
        stream = self.hidden
        for branch, output in self.outputs.items():
            stream = stream.add(output, alpha=self.dataflow.branches[branch])
        return stream.flatten(0, -2)

    def _run_original(self) -> None:
        def keep(key: str, module: nn.Module, args: Any) -> None:
            self.inputs[key][self.number] = args[0].flatten(0, -2).to(self.dtype, copy=True)
            if key in self.dataflow.writers:
                self.streams[key][self.number] = self._stream()

        def watch(key: str) -> AbstractContextManager[Any]:
            if (weight := matrix_of(self.model, key)).ndim == 2:
                return owner_of(self.model, key).register_forward_pre_hook(partial(keep, key))
            self.routed[key] = Routed(weight, self.dtype)
            return self.routed[key]

        with entered(watch(stage[0]) for stage in self.dataflow.stages):
            self._advance(self.original)

    def _settled(self, key: str) -> AbstractContextManager[None]:
        """A branch whose last layer is rounded, such as attention, need never run again."""
        branch, layer = self.dataflow.writers[key], owner_of(self.model, key)
        with autocast(self.model.device):
            results = {number: layer.forward(x) for number, x in self.inputs[key].items()}
        is_batched, form = self.forms[branch]

        def recall(*args: Any, **kwargs: Any) -> Any:
            result = results[self.number].clone()
            return patching.in_form_of(
                form, result.view(self.hidden.shape) if is_batched else result
            )

        return replaced(branch, recall)

    def _measure(
        self, stage: list[str], emphasis: Tensor
    ) -> tuple[FactoredHessian, dict[str, Tensor]]:
        """The Hessian of a stage's inputs, and its weights refitted to make up their shortfall.

        A layer falls short by what its input lacks, and by what the stream that it adds to lacks.
        `emphasis` multiplies the inputs at the first positions.
        """
        key, weights = stage[0], {key: matrix_of(self.model, key) for key in stage}
        inputs, streams = self.inputs[key], self.streams.pop(key, {})
        is_writer = key in self.dataflow.writers
        n, k = weights[key].shape
        hessian, fast_weight = weights[key].new_zeros(k, k), weights[key].to(self.dtype).mT
        cross = weights[key].new_zeros(n if is_writer else k, k)

        def add(module: nn.Module, args: Any) -> None:
            x = args[0].flatten(0, -2).to(self.dtype, copy=True)
            missing, inputs[self.number] = inputs[self.number] - x, x
            factors = x.new_ones(args[0].shape[:-1])
            if factors.ndim == 2 and factors.shape[1] > len(emphasis):
                factors[:, : len(emphasis)] = emphasis
            factors = factors.view(-1, 1)
            if is_writer:
                factor = self.dataflow.branches[self.dataflow.writers[key]]
                lag = (streams[self.number] - self._stream()).div_(factor)
                missing = lag.add_(missing @ fast_weight)
                # The next norm divides each token by its size, and its error with it.
                sizes = torch.linalg.vector_norm(self.original[self.number], dim=-1).view(-1, 1)
                factors *= (_MAX_TOKEN_NORM * sizes.median() / sizes).nan_to_num_(1).clamp_(max=1)
            x, missing = x * factors, missing.mul_(factors)
            add_gram(hessian, x)
            add_product(cross, missing, x)
            raise StopForward

        with owner_of(self.model, key).register_forward_pre_hook(add):
            for number in self.numbers:
                with suppress(StopForward):
                    self._run(self.quantized, number)
        self.ranks.add_up(mirrored(hessian))
        self.model.check_finite(self.model.keys(self.index), hessian.diagonal())
        hessian, tokens = hessian[None], [self._samples(inputs)]
        refit = FactoredHessian(hessian, tokens, gptq.REFIT_DAMPING)
        cross = refit.solve(self.ranks.add_up(cross)[None])[0]
        del refit
        if is_writer:
            targets = {key: weights[key] + cross}
        else:  # the inputs' correction serves every layer that reads them
            targets = {key: add_product(w.clone(), w.mT, cross) for key, w in weights.items()}
        return FactoredHessian(hessian, tokens, gptq.INPUT_DAMPING), targets

    def _samples(self, inputs: Mapping[int, Tensor]) -> int:
        """How many tokens a stage's inputs are worth, over all ranks."""
        tokens = sum(self.ranks.gather(sum(map(len, inputs.values()))))
        pictures = [x for number, x in inputs.items() if _is_picture(self.batches[number])]
        mine = [
            tuple(m.cpu() for m in torch.var_mean(x.float(), 0, correction=0)) for x in pictures
        ]
        moments = [pair for share in self.ranks.gather(mine) for pair in share]
        if len(moments) < 2:
            return tokens
        within, means = map(torch.stack, zip(*moments, strict=True))
        between = means.var(0).sum()
        likeness = float((between / (between + within.mean(0).sum())).nan_to_num())
        # In late blocks a picture's patches are much alike, so a Hessian that trusted their number
        # would fit these pictures alone. This is the design effect of a cluster sample, in which
        # products of inputs correlate as the square of what inputs do.
        return round(tokens / (1 + _LIKENESS_WEIGHT * likeness**2 * (tokens / len(moments) - 1)))

    def _round_stage(
        self, stage: list[str], packings: Mapping[str, Packing], outputs: Mapping[str, Sensitivity]
    ) -> Iterator[tuple[str, Rounded]]:
        emphasis = _emphasis([outputs[key].energy for key in stage if key in outputs])
        hessian, targets = self._measure(stage, emphasis.to(self.model.device))
        # Layers that are rounded alike go together: the loop over inputs is the slow part.
        bands_of = {key: self._bands(outputs.get(key)) for key in stage}
        kinds: dict[tuple[Any, ...], list[str]] = {}
        for key in stage:
            kind = packings[key].scheme, packings[key].scale_dtype, bool(bands_of[key])
            kinds.setdefault(kind, []).append(key)
        for keys in kinds.values():
            weights, packing = [matrix_of(self.model, key) for key in keys], packings[keys[0]]
            bands = [band for key in keys for band in bands_of[key]]
            target = torch.cat([targets.pop(key) for key in keys])[None]
            rounded = self._round(
                keys[0], packing, torch.cat(weights)[None], target, hessian, bands
            )
            start = 0
            for key, weight in zip(keys, weights, strict=True):
                part = rounded.take(slice(start, start := start + len(weight)))
                weight.copy_(part.values(packing.scheme))
                yield key, part

    def _bands(self, output: Sensitivity | None) -> list[FactoredHessian]:
        if output is None:
            return []
        bands = (band.to(self.model.device)[None] for band in output.bands)
        return [FactoredHessian(band, [output.tokens], gptq.OUTPUT_DAMPING) for band in bands]

    def _round_experts(
        self, key: str, packing: Packing, output: Sensitivity | None, before: list[Tensor]
    ) -> Rounded:
        """The two streams may choose different experts, so this follows the original's alone.

        A later stack is refitted to what the rounded ones make of `before`, the block's inputs.
        """
        stack, seen = matrix_of(self.model, key), self.routed.pop(key).inputs()
        original, is_dispatched = None, key in self.dataflow.dispatched
        if not is_dispatched:
            with Routed(stack, self.dtype) as again:
                self._advance(list(before))
            changed = again.inputs()
            # A router that reads the output of rounded experts sends other tokens.
            if all(self.ranks.gather([*map(len, changed)] == [*map(len, seen)])):
                original, seen = seen, changed
        bands, parts = self._bands(output), []
        for weight, target, hessian in problems(stack, seen, original, is_dispatched, self.ranks):
            self.model.check_finite([key], hessian.diagonal)
            parts.append(self._round(key, packing, weight, target, hessian, bands))
            weight.copy_(parts[-1].values(packing.scheme).view(weight.shape))
        return Rounded.cat(parts)

    def _round(
        self,
        key: str,
        packing: Packing,
        weight: Tensor,
        target: Tensor,
        hessian: FactoredHessian,
        bands: Sequence[FactoredHessian],
    ) -> Rounded:
        scheme, dtype = packing.scheme, packing.scale_dtype
        try:
            return round_calibrated(
                weight, target, hessian, bands, scheme, dtype, self.search, self._share
            ).joined()
        except QuantkitError as error:
            name = next(iter(self.model.routes[key].sources))
            raise QuantkitError(f"cannot quantize {name}: {error}") from None

    def _share(self, round_some: Callable[[slice], Rounded], count: int) -> Rounded:
        """Each rank rounds a run of the channels."""
        if self.ranks.size == 1:
            return round_some(slice(count))
        start, stop = (count * n // self.ranks.size for n in (self.ranks.rank, self.ranks.rank + 1))
        mine = [part.cpu() for part in round_some(slice(start, stop))] if stop > start else []
        parts = [Rounded(*found) for found in self.ranks.gather(mine) if found]
        return Rounded(*(part.to(self.model.device) for part in Rounded.cat(parts)))


def _is_picture(batch: Batch) -> bool:
    """With no text beside it."""
    names = batch.inputs.keys()
    return "pixel_values" in names and names.isdisjoint({"input_ids", "decoder_input_ids"})


def _emphasis(energies: Sequence[Tensor]) -> Tensor:
    """Every later token reads an attention sink, so its error can weigh as much as all others'.

    Only positions that stand far out count for more, since the estimates are noisy.
    """
    energy = sum(energies, torch.zeros(FIRST_POSITIONS + 1))
    ratios = (energy[:-1] / energy[-1]).nan_to_num(1)
    return torch.where(ratios > _EMPHASIS[0], ratios, 1).clamp(max=_EMPHASIS[1]).sqrt()
