"""A loop for greedy search and sampling that keeps the GPU a step ahead of the host.

It takes the place of transformers' innermost loop alone, which waits for each token before it
prepares the next step. Inputs, logits processors and stopping criteria are all transformers' own.
"""

import threading
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache, GenerationConfig

from quantkit.decoding.cache import is_recurrent
from quantkit.errors import QuantkitError, warn_once
from quantkit.models import compat
from quantkit.ops.pick_token import pick_token

_KNOWN = {"generation_config", "streamer"}
_KNOWN |= vars(GenerationConfig()).keys()  # type: ignore[no-untyped-call]
_LONGEST = 1 << 20  # the loop sets aside room for the whole text


class Progress(threading.local):
    """What a thread's loop and the model's fast path tell each other."""

    is_generating = False
    has_picked_the_ids = False  # from the logits, so they need no check
    is_unchanged = False  # nobody has touched the model since the last step
    replayed = False  # in the last call


class Drafter(Protocol):
    is_active: bool  # it is likely to have a draft after the next token

    def propose(self, text: list[int], most: int) -> list[int]:
        """The tokens that may follow. Each call's text continues that of the last."""


def unsound_logits(index: int) -> QuantkitError:
    return QuantkitError(
        f"the logits of new token {index} hold NaN or infinity; if the model runs in float16, use "
        "bfloat16, and otherwise run `quantkit verify --against`"
    )


def is_plain(model: Any, settings: GenerationConfig) -> bool:
    needs_words = settings.stop_strings or settings.token_healing
    is_special = needs_words or settings.remove_invalid_values or model.config.is_encoder_decoder
    return not is_special and settings.get_generation_mode() in ("greedy_search", "sample")


def has_only_data(kwargs: dict[str, Any]) -> bool:
    """Whether these arguments of `generate` hold no cache, and no callback but a streamer."""
    return all(name in _KNOWN or isinstance(v, Tensor | None) for name, v in kwargs.items())


def suits_the_loop(model: Any, settings: GenerationConfig) -> bool:
    """Whether, with only data for arguments, nothing could tell it from transformers' loop."""
    is_seen = settings.return_dict_in_generate or settings.compile_config or settings.is_assistant
    is_short = max(settings.max_new_tokens or 0, settings.max_length or 0) <= _LONGEST
    is_alone = not (torch.distributed.is_available() and torch.distributed.is_initialized())
    fits = is_short and is_alone and not is_seen
    return fits and compat.generates_plainly(model) and is_plain(model, settings)


@dataclass
class Loop:
    """A `custom_generate`. A drafter serves one sequence.

    Each token is picked from its own logits, in turn, and a draft counts as far as it has guessed
    those picks. So a draft changes neither the distribution nor what a seed gives.
    """

    progress: Progress
    runs_ahead: bool
    streamer: Any = None
    drafter: Drafter | None = None
    streamer_is_ours: bool = False

    def __call__(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **inputs: Any,
    ) -> Tensor:
        if self.streamer is not None:
            self.streamer.put(input_ids.cpu())
        steps = _Steps(model, input_ids, generation_config, inputs, self.drafter)
        self.progress.has_picked_the_ids = steps.logits.shape[1] <= steps.vocabulary
        self.progress.is_unchanged = self.streamer_is_ours or self.streamer is None
        try:
            text = self._run(steps, logits_processor, stopping_criteria, generation_config)
        finally:
            self.progress.has_picked_the_ids = self.progress.is_unchanged = False
            steps.close()
        if self.streamer is not None:
            self.streamer.end()
        return text.to(input_ids.device).contiguous()

    def _run(self, steps: "_Steps", processors: Any, criteria: Any, settings: Any) -> Tensor:
        text, start = steps.text, steps.length
        text_on_host, is_done = (
            text.cpu().clone(),
            torch.zeros(len(text), dtype=torch.bool, device="cpu"),
        )
        picks, peaks = torch.zeros(
            2, len(text), 2, dtype=torch.int64, device="cpu", pin_memory=text.is_cuda
        )
        if not (needs_scores := settings.do_sample or processors):
            picks = peaks
        has_end = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
        pad, done = compat.pad_token(settings) if has_end else None, [False] * len(text)
        for length in range(start, text.shape[1]):
            logits = steps.logits.to(text.device)
            pick_token(logits, text[:, length], peaks)  # it also shows whether they are sound
            if needs_scores:
                scores = _scores(logits, text[:, :length], processors, settings.do_sample)
                pick_token(scores, text[:, length], picks)
            arrived = (
                torch.cuda.current_stream(text.device).record_event() if text.is_cuda else None
            )
            # A first step may take a second to build, so the first token does not wait for it.
            is_ahead = self.runs_ahead and self.progress.replayed and length + 1 < text.shape[1]
            if is_ahead := is_ahead and not steps.is_drafting:
                steps.call_model([])
            if arrived:
                arrived.synchronize()
            if not _are_finite(peaks, done):
                raise unsound_logits(length - start + 1)
            if settings.do_sample and not _are_finite(picks, done):
                raise QuantkitError(
                    f"new token {length - start + 1} cannot be drawn: the generation settings ban "
                    "every token, or the temperature is too low"
                )
            tokens = text_on_host[:, length].copy_(picks[:, 0])
            if pad is not None and any(done):
                tokens.masked_fill_(is_done, pad)
            if self.streamer is not None:
                self.streamer.put(tokens.clone())
            is_done |= criteria(text_on_host[:, : length + 1], None)
            if all(done := is_done.tolist()):
                break
            steps.advance(picks.tolist()[0][0], is_ahead)
        return text_on_host[:, : length + 1]


def _scores(logits: Tensor, text: Tensor, processors: Any, samples: bool) -> Tensor:
    """The next token is the one with the highest."""
    # NaN or infinity could trip a processor's assertion, before the host can name it.
    scores: Tensor = processors(text, logits.float().nan_to_num(0, 0, -torch.inf))
    if not samples:
        return scores
    # torch.multinomial divides the probabilities by this very noise, after many slow checks.
    noise = torch.empty_like(scores).exponential_()
    return (scores - scores.amax(-1, keepdim=True)).exp_().div_(noise)


def _are_finite(picks: Tensor, done: list[bool]) -> bool:
    return all(is_finite or over for (_, is_finite), over in zip(picks.tolist(), done, strict=True))


class _Steps:
    """Calls the model. `logits` are those for the token after the first `length` of `text`."""

    def __init__(
        self, model: Any, ids: Tensor, settings: Any, inputs: dict[str, Any], drafter: Any
    ) -> None:
        self._model, self._outputs = model, compat.prefill(model, ids, settings, inputs)
        self.vocabulary = getattr(model.get_input_embeddings(), "num_embeddings", 0)
        self.length, end = ids.shape[1], settings.max_length
        self.text, self.logits = (
            F.pad(ids.long(), (0, end - self.length)),
            self._outputs.logits[:, -1],
        )
        # Growing the positions and the mask would take eight kernels in each step.
        self._whole: dict[str, Tensor] = {}
        if is_plain := compat.updates_inputs_plainly(model):
            if (given := inputs.get("position_ids")) is not None:
                later = torch.arange(1, end - self.length + 1, device=given.device)
                self._whole["position_ids"] = torch.cat([given, given[..., -1:] + later], -1)
            if (mask := inputs.get("attention_mask")) is not None:
                self._whole["attention_mask"] = F.pad(mask, (0, end - self.length), value=1)
        self._inputs = inputs | dict.fromkeys(self._whole)
        self._draft: list[int] = []  # what is left of it, and lies in the cache already
        self._drafter, self._tokens = drafter, ids[0].tolist() if drafter else []
        self._cache = _cache_in(inputs)
        if drafter and not (is_plain and self._cache is not None and can_forget(self._cache)):
            warn_once("writing without a draft, since the model's cache cannot forget a token")
            self._drafter = None
        if self._drafter:
            self._cache.activate_past_recording()

    @property
    def is_drafting(self) -> bool:
        return bool(self._draft or (self._drafter and self._drafter.is_active))

    def advance(self, token: int, has_logits: bool) -> None:
        """The host has seen the next token, which is that of the first sequence."""
        if self._drafter:
            self._tokens.append(token)
        if self._draft[:1] == [token]:
            del self._draft[0]
            self.length, self.logits = (
                self.length + 1,
                self._outputs.logits[:, -1 - len(self._draft)],
            )
            return
        most = 0 if has_logits else self.text.shape[1] - self.length - 2
        draft = self._drafter.propose(self._tokens, most) if self._drafter else []
        if not has_logits:
            self.call_model(draft)

    def call_model(self, draft: list[int]) -> None:
        if self._drafter:
            self._cache.crop(-len(self._draft))
        self.length, self._draft = self.length + 1, draft
        text = self.text[:, : self.length + len(draft)]
        self._inputs = compat.update_inputs(self._model, self._outputs, self._inputs)
        unwritten = self.text.shape[1] - text.shape[1]  # the text lacks a prompt of embeddings
        inputs = self._inputs | {
            name: whole[..., : whole.shape[-1] - unwritten] for name, whole in self._whole.items()
        }
        if draft:
            text[0, self.length :].copy_(torch.tensor(draft, device="cpu"), non_blocking=True)
            inputs |= {"logits_to_keep": 1 + len(draft)} if "logits_to_keep" in inputs else {}
        prepare = partial(self._model.prepare_inputs_for_generation, text, **inputs)
        prepared = prepare(next_sequence_length=1 + len(draft) if inputs["use_cache"] else None)
        if _cache_in(inputs) is not None and _cache_in(prepared) is None:
            # A model that drops its cache, as when long rope sets in, needs the whole text again.
            prepared = prepare(next_sequence_length=None)
        self._outputs = self._model(**prepared, return_dict=True)
        self.logits = self._outputs.logits[:, -1 - len(draft)]
        if self._drafter and (cache := _cache_in(self._outputs)) is not self._cache:
            self._cache = cache
            cache.activate_past_recording()

    def close(self) -> None:
        """The cache may go on to another reply."""
        if self._drafter:
            self._cache.crop(-len(self._draft))
            for layer in (layer for layer in self._cache.layers if hasattr(layer, "record_past")):
                layer.record_past = False


def can_forget(cache: Any) -> bool:
    return cache.is_croppable and not any(map(is_recurrent, cache.layers))


def _cache_in(values: dict[str, Any]) -> Any:
    return next((value for value in values.values() if isinstance(value, Cache)), None)
