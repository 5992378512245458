"""Score a causal language model in float32, with one block in memory at a time."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from quantkit.calibration import built_in
from quantkit.calibration.options import Calibration
from quantkit.calibration.sampling import sample_windows
from quantkit.calibration.text import (
    CALIBRATION_WINDOW,
    corpus_of,
    held_back_rows,
    read_windows,
    window_length,
    windows,
)
from quantkit.devices import free_bytes
from quantkit.errors import QuantkitError, warn_once
from quantkit.quality import Quality, divergence, loss_share
from quantkit.running.causal import CausalRunner
from quantkit.running.patching import entered
from quantkit.running.runner import BlockRunner
from quantkit.running.weights import Weights
from quantkit.verification.fp8 import rounding_inputs
from quantkit.verification.running import decoding_faults

_WINDOWS = 16
_WINDOWS_FOR_SHARES = 8  # each keeps every block's input
_WARM_UP_TOKENS, _TIMED_TOKENS = 8, 32
_WRITTEN = "the original's own text"
_SEED = 1 << 30  # far from any that calibration takes


class LanguageCheck:
    """Making one reads the text, so that bad input is reported before any long work.

    `models` are the checkpoints and then any original, which runs once for them all. Only `measure`
    and `speed` are for more than the first checkpoint.
    """

    SPEED_UNIT = "tokens/s"

    def __init__(
        self,
        ours: Sequence[Weights],
        original: Weights | None,
        in_fp8: set[str],
        text: Path | None,
        device: torch.device,
    ) -> None:
        self.models = [CausalRunner(each, device) for each in (*ours, original) if each]
        self._count = len(ours)
        self._kind, self._in_fp8, self.notes = "text", in_fp8, list[str]()
        if original and len({model.vocabulary for model in self.models}) > 1:
            raise QuantkitError(
                f"{original.folder} has another vocabulary; name the original model"
            )
        if text:
            corpus = corpus_of(self.models[0], text, 2 * _WINDOWS)
            self.windows = read_windows(self.models[0], corpus, _WINDOWS).to(device)
            self.notes.append(corpus.describe(self.windows.numel()))
            if self.windows.numel() < window_length(self.models[0]):
                warn_once(
                    f"{text} has only {self.windows.numel()} tokens, too few for sure figures"
                )
        elif original and not built_in.obstacle(original):
            self._kind = "built-in text"
            self.windows = windows(self.models[-1], held_back_rows(self.models[-1])).to(device)
        else:
            self._kind = _WRITTEN

    @torch.no_grad()
    def measure(self, progress: bool) -> list[Quality]:
        """Each window's first token is context only."""
        for model in self.models:
            model.probe()
        if self._kind == _WRITTEN:
            writer = self.models[-1]
            length = window_length(writer, CALIBRATION_WINDOW)
            written = sample_windows(
                writer, _WINDOWS, length, Calibration(writer.device, progress=progress), _SEED
            )
            self.windows = written.to(writer.device)
        total = sum(len(model.blocks) for model in self.models)
        with rounding_inputs(self.models[0], self._in_fp8):
            with tqdm(desc="Scoring", total=total, unit="block", disable=not progress) as bar:
                self._ends = [self._last_states(model, bar) for model in self.models]
            scores = self._scores()
        return list(map(self._quality, scores))

    def _scores(self) -> list[list[list[float]]]:
        """For each checkpoint and window: the loss, then the original's, KL and agreement."""
        scores: list[list[list[float]]] = [[] for _ in range(self._count)]
        first, original = self.models[0], range(self._count, len(self.models))
        held = 4 * 2 * first.model.get_input_embeddings().weight.numel()  # and as much for a head
        at_once = max(free_bytes(first.device) // (2 * held) - 1, 1)
        for start in range(0, self._count, at_once):
            group = range(start, min(start + at_once, self._count))
            with entered(
                self.models[n].holding(self.models[n].outer_keys) for n in (*group, *original)
            ):
                for index, window in enumerate(self.windows):
                    theirs = [self._log_probabilities(n, index) for n in original]
                    for n in group:
                        scores[n].append(_score(window, self._log_probabilities(n, index), *theirs))
        return scores

    def _log_probabilities(self, model: int, window: int) -> Tensor:
        logits = self.models[model].logits(self._ends[model][window], self.windows[window, None])
        return logits[0, :-1].float().log_softmax(-1)

    def _quality(self, scores: list[list[float]]) -> Quality:
        figures = torch.tensor(scores, dtype=torch.float64)
        if not figures.isfinite().all():
            raise QuantkitError("a model predicts NaN or Inf for this text; check its weights")
        tokens, (loss, *compared) = self.windows[:, 1:].numel(), figures.mean(0).tolist()
        on = f"{tokens:,} tokens of {self._kind}"
        if not compared:
            return Quality(tokens, _perplexity(loss), measured_on=on)
        original_loss, kl, top1 = compared
        spread = figures[:, 2].std().item() / math.sqrt(len(figures)) if len(figures) > 1 else None
        perplexities = _perplexity(loss), _perplexity(original_loss)
        return Quality(tokens, *perplexities, kl, spread, top1, measured_on=on)

    def _last_states(self, model: BlockRunner, bar: "tqdm[NoReturn]") -> list[Tensor]:
        batches, states = model.embed(self.windows[:, None])
        for index in range(len(model.blocks)):
            states = model.advance(index, states, batches)
            bar.update()
        return states

    @torch.no_grad()
    def speed(self, model: Any) -> float:
        """Of `generate` on a loaded model, once its step is compiled."""
        model.generation_config.stop_strings = None
        ids, seconds = self.windows[:1, :1], []
        for count in (_WARM_UP_TOKENS, _TIMED_TOKENS):
            lengths = dict(min_new_tokens=count, max_new_tokens=count, do_sample=False, num_beams=1)
            start = time.perf_counter()
            model.generate(ids, attention_mask=torch.ones_like(ids), **lengths).tolist()
            seconds.append(time.perf_counter() - start)
        return _TIMED_TOKENS / seconds[-1]

    def running_faults(self, load: Callable[[], Any]) -> list[str]:
        model = self.models[0]

        def reference(ids: Tensor, dtype: torch.dtype) -> Tensor:
            blocks = range(len(model.blocks))
            with model.holding(model.outer_keys, dtype), model.streaming(blocks, dtype):
                logits: Tensor = model.model(input_ids=ids, use_cache=False).logits
            return logits

        return decoding_faults(load, self.windows[0], reference)

    def loss_shares(self, progress: bool) -> dict[str, float]:
        """Each stored tensor's part of the KL, from one backward pass, a block at a time."""
        (ours, original), some = self.models, self.windows[:_WINDOWS_FOR_SHARES]
        batches, states = ours.embed(some[:, None])
        inputs, shares = [], defaultdict[str, float](float)
        for index in range(len(ours.blocks)):
            inputs.append([hidden.cpu() for hidden in states])
            states = ours.advance(index, states, batches)
        with self._attributing(ours.outer_keys, shares):
            for window, hidden, theirs in zip(some, states, self._ends[1], strict=False):
                found = ours.logits(hidden.requires_grad_(), window[None])[0, :-1]
                expected = original.logits(theirs, window[None])[0, :-1]
                divergence(expected, found).mean().backward()  # type: ignore[no-untyped-call]
        for index in tqdm(
            range(len(inputs))[::-1], "Attributing", unit="block", disable=not progress
        ):
            outputs, states = states, [x.to(ours.device).requires_grad_() for x in inputs.pop()]
            with self._attributing(ours.keys(index), shares):
                for hidden, batch, output in zip(states, batches, outputs, strict=True):
                    ours.run(index, hidden, batch).backward(output.grad)  # type: ignore[no-untyped-call]
        table = ours.model.get_input_embeddings()
        path = next(path for path, module in ours.model.named_modules() if module is table)
        looked_up = sum(map(loss_share, states, original.embed(some[:, None])[1]))
        self._credit(f"{path}.weight", looked_up, shares)
        return shares

    @contextmanager
    def _attributing(self, keys: list[str], shares: dict[str, float]) -> Iterator[None]:
        each = (model.holding(key for key in keys if key in model.roles) for model in self.models)
        with entered(each), torch.enable_grad():
            held = [dict(m.model.named_parameters(remove_duplicate=False)) for m in self.models]
            matrices = [key for key in keys if key in held[0] and held[0][key].ndim > 1]
            for key in matrices:
                held[0][key].requires_grad_(held[0][key].is_floating_point())
            yield
            for key in matrices:
                self._credit(key, loss_share(held[0][key], held[1][key]), shares)

    def _credit(self, key: str, share: float, shares: dict[str, float]) -> None:
        """Tensors that load into one parameter, as experts do, get equal parts."""
        model = self.models[0]
        tied = (other for other in model.routes if model.roles[other].tie == model.roles[key].tie)
        sources = model.routes[key if key in model.routes else next(tied)].sources
        for name in sources:
            shares[name] += share / len(sources)


def _score(window: Tensor, ours: Tensor, original: Tensor | None = None) -> list[float]:
    """From log-probabilities."""
    figures = [F.nll_loss(each, window[1:]) for each in (ours, original) if each is not None]
    if original is not None:
        figures.append(divergence(original, ours).mean())
        figures.append((ours.argmax(-1) == original.argmax(-1)).float().mean())
    return [figure.item() for figure in figures]


def _perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))  # a float ends near e^709
