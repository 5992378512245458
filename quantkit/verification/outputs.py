"""Compare the outputs of encoders, encoder-decoders, and vision and speech models."""

import math
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from quantkit.calibration.corpus import Corpus
from quantkit.calibration.inputs import read_inputs, read_passages, tokenize
from quantkit.errors import QuantkitError
from quantkit.quality import Quality, divergence, loss_share
from quantkit.running.forward import SOUND, Inputs, Output, continued, on_device, run_model, write
from quantkit.running.patching import entered
from quantkit.running.runner import BlockRunner
from quantkit.running.weights import Weights
from quantkit.verification.fp8 import rounding_inputs
from quantkit.verification.running import allowance, mismatch
from quantkit.verification.sentences import SENTENCES

_MOST_INPUTS = 256
_MOST_WRITTEN_FOR = 64  # inputs, where each takes a decode loop
_INPUTS_FOR_SHARES = 32
_TIMED_INPUTS = 16
_FEWEST_FOR_SCORES = 8
_NEIGHBOURS = 5
_FEWEST_FOR_NEIGHBOURS = 20


class OutputCheck:
    """Making one reads the inputs, so that bad input is reported before any long work.

    The original runs once for all the checkpoints. Only `measure` and `speed` are for more than the
    first of them.
    """

    SPEED_UNIT = "inputs/s"

    def __init__(
        self,
        ours: Sequence[Weights],
        original: Weights,
        in_fp8: set[str],
        data: Path | None,
        device: torch.device,
    ) -> None:
        """`data` is a file of text, or a folder of any inputs."""
        self._runners = [BlockRunner(weights, device) for weights in (*ours, original)]
        for runner in self._runners:
            runner.read_generation_config()
        self._in_fp8, self._name, model = in_fp8, ours[0].skeleton.name, ours[0].skeleton.model
        most = _MOST_WRITTEN_FOR if model.can_generate() else _MOST_INPUTS
        self._tokenizer, self.notes = None, list[str]()
        with suppress(QuantkitError):
            self._tokenizer = original.tokenizer
        if data and data.is_dir():
            self._inputs, self._kind = read_inputs(original, data, most), "inputs"
        elif model.main_input_name != "input_ids":
            raise QuantkitError(
                f"{self._name} takes {model.main_input_name}, not text; "
                "pass --inputs with a folder of images or recordings like those it will get"
            )
        elif data:
            tokenizer = self._tokenizer or ours[0].tokenizer
            self._inputs = read_passages(
                corpus := Corpus(data, tokenizer, 1 << 16), tokenizer, most
            )
            self._kind = "lines of text"
            self.notes.append(corpus.describe(sum(x["input_ids"].numel() for x in self._inputs)))
        else:
            self._inputs, self._kind = self._own_inputs(model)

    def _own_inputs(self, skeleton: Any) -> tuple[list[Inputs], str]:
        texts: Sequence[Any] = SENTENCES
        if (
            getattr(skeleton.config, "num_labels", 0) == 1
        ):  # a reranker gets pairs, half of them alike
            texts = [[(one, SENTENCES[n - n % 2])] for n, one in enumerate(SENTENCES)]
        known = tokenize(self._tokenizer, texts) if self._tokenizer else []
        if len({token for x in known for token in x["input_ids"][0].tolist()}) >= 20:
            return known, "built-in English sentences"
        shape, vocabulary = (len(SENTENCES), 1, 16), skeleton.config.get_text_config().vocab_size
        ids = torch.randint(vocabulary, shape, generator=torch.Generator().manual_seed(0))
        return [{"input_ids": row} for row in ids], "runs of random tokens, for want of a tokenizer"

    @contextmanager
    def _models(self) -> Iterator[list[Any]]:
        with entered(runner.whole() for runner in self._runners):
            yield [runner.model for runner in self._runners]

    @torch.no_grad()
    def measure(self, progress: bool) -> list[Quality]:
        self._calls: list[Inputs] = []
        tallies = [_Tally() for _ in self._runners[:-1]]
        with self._models() as models, rounding_inputs(self._runners[0], self._in_fp8):
            for inputs in tqdm(self._inputs, "Scoring", unit="input", disable=not progress):
                self._compare(models[:-1], models[-1], on_device(models[-1], inputs), tallies)
        return [tally.quality(f"{len(self._inputs)} {self._kind}") for tally in tallies]

    def _compare(
        self, models: Sequence[Any], original: Any, inputs: Inputs, tallies: Sequence["_Tally"]
    ) -> None:
        try:
            call = inputs
            if original.can_generate():  # all then predict what the original writes
                call = continued(original, inputs, written := write(original, inputs))
            theirs = run_model(original, call)
        except (TypeError, ValueError, IndexError, RuntimeError) as error:
            raise QuantkitError(
                f"{self._name} does not run on these {self._kind} ({error})"
            ) from None
        self._calls.append(call)
        for ours, tally in zip(models, tallies, strict=True):
            tally.add(found := run_model(ours, call), theirs)
            if SOUND & inputs.keys() and self._tokenizer and theirs.logits is not None:
                assert found.logits is not None
                heard = [each.argmax(-1) for each in (found.logits, theirs.logits)]
                if original.can_generate():
                    heard = [write(ours, inputs)[0], written[0]]
                tally.add_words(*map(self._words, heard))

    @torch.no_grad()
    def speed(self, model: Any) -> float:
        """Of forward passes of a loaded model, once its kernels are compiled."""
        calls, seconds = [on_device(model, call) for call in self._calls[:_TIMED_INPUTS]], []
        for _ in range(2):
            start = time.perf_counter()
            for call in calls:
                next(x for x in run_model(model, call) if x is not None).cpu()
            seconds.append(time.perf_counter() - start)
        return len(calls) / seconds[-1]

    def _words(self, ids: Tensor) -> list[str]:
        assert self._tokenizer
        return re.findall(r"[\w']+", self._tokenizer.decode(ids, skip_special_tokens=True).lower())

    @torch.no_grad()
    def running_faults(self, load: Callable[[], Any]) -> list[str]:
        def outputs(model: Any) -> Tensor:
            runs = (run_model(model, on_device(model, call)) for call in self._calls[:4])
            return torch.cat(
                [next(x for x in (run.states, run.logits) if x is not None) for run in runs]
            )

        model = load()
        found, dtype = outputs(model), model.dtype
        del model
        with (runner := self._runners[0]).whole():
            exact = outputs(runner.model)
        with runner.whole(dtype):
            plain = outputs(runner.model)
        return mismatch("for these inputs", found, exact, allowance(plain, exact))

    def loss_shares(self, progress: bool) -> dict[str, float]:
        """Each stored tensor's part of the KL, or of the loss of cosine."""
        with self._models() as (ours, original), torch.enable_grad():
            held = [dict(m.named_parameters(remove_duplicate=False)) for m in (ours, original)]
            if any(weight.is_meta for weights in held for weight in weights.values()):
                return {}  # blocks that are read anew for each call keep no gradient
            ours.requires_grad_()
            for call in tqdm(self._calls[:_INPUTS_FOR_SHARES], "Attributing", disable=not progress):
                found, theirs = run_model(ours, call), run_model(original, call)
                if found.logits is not None and theirs.logits is not None:
                    loss = divergence(theirs.logits, found.logits).mean()
                else:
                    assert found.states is not None and theirs.states is not None
                    loss = -F.cosine_similarity(found.states.mean(0), theirs.states.mean(0), 0)
                loss.backward()  # type: ignore[no-untyped-call]
        shares: dict[str, float] = {}
        for route in self._runners[0].routes.values():
            share = sum(loss_share(held[0][k], held[1][k]) for k in route.targets if k in held[0])
            shares |= dict.fromkeys(route.sources, share / len(route.sources))
        return shares


class _Tally:
    """How one checkpoint's outputs differ from the original's."""

    def __init__(self) -> None:
        self._kls, self._agreements = list[Tensor](), list[Tensor]()
        self._vectors, self._scores = list[Tensor](), list[Tensor]()
        self._edits = self._words = 0

    def add(self, found: Output, theirs: Output) -> None:
        if theirs.logits is not None and found.logits is not None:
            self._kls.append(divergence(theirs.logits, found.logits))
            self._agreements.append(theirs.logits.argmax(-1) == found.logits.argmax(-1))
        if theirs.states is not None and found.states is not None:
            self._vectors.append(torch.stack([found.states.mean(0), theirs.states.mean(0)]))
        if theirs.scores is not None and found.scores is not None:
            self._scores.append(torch.cat([found.scores, theirs.scores]))

    def add_words(self, said: Sequence[str], meant: Sequence[str]) -> None:
        self._edits += _edit_distance(said, meant)
        self._words += len(meant)

    def quality(self, measured_on: str) -> Quality:
        kls, scores = self._kls, self._scores
        figures: dict[str, Any] = {"word_error": self._edits / self._words if self._words else None}
        if kls:
            means = torch.stack([kl.mean() for kl in kls])
            figures["kl"], figures["top1"] = (
                torch.cat(each).double().mean().item() for each in (kls, self._agreements)
            )
            if len(kls) > 1:
                figures["kl_standard_error"] = means.std().item() / math.sqrt(len(kls))
        if self._vectors:
            figures["cosine"], figures["neighbours"] = _agreement(torch.stack(self._vectors, 1))
        if len(scores) >= _FEWEST_FOR_SCORES and (both := torch.cat(scores, 1).double())[1].std():
            figures["correlation"] = torch.corrcoef(both)[0, 1].nan_to_num().item()
        if not all(math.isfinite(x) for x in figures.values() if x is not None):
            raise QuantkitError("a model computes NaN or Inf for these inputs; check its weights")
        return Quality(sum(map(len, kls)), None, **figures, measured_on=measured_on)


def _agreement(vectors: Tensor) -> tuple[float, float | None]:
    """The cosine between two models' [2, inputs, width] embeddings, and their common neighbours."""
    vectors = F.normalize(vectors.double(), dim=-1)
    cosine = (vectors[0] * vectors[1]).sum(-1).mean().item()
    # Equal inputs would tie for every place.
    distinct = ~((vectors[1] @ vectors[1].T).triu(1) > 1 - 1e-9).any(0)
    vectors = vectors[:, distinct]
    if vectors.shape[1] < _FEWEST_FOR_NEIGHBOURS:
        return cosine, None
    ours, theirs = (vectors @ vectors.mT).topk(_NEIGHBOURS + 1).indices[..., 1:]
    return cosine, (ours[:, :, None] == theirs[:, None]).any(-1).double().mean().item()


def _edit_distance(one: Sequence[str], other: Sequence[str]) -> int:
    row = list(range(len(other) + 1))
    for count, word in enumerate(one, 1):
        above, row = row, [count]
        for place, target in enumerate(other):
            row.append(min(above[place] + (word != target), above[place + 1] + 1, row[-1] + 1))
    return row[-1]
