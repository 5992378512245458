"""`quantkit.generate`: a prompt in, a stream of text out."""

import copy
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel, TextStreamer
from transformers.generation.streamers import BaseStreamer

from quantkit.checkpoint.files import Location
from quantkit.decoding import fast_path
from quantkit.decoding.decoder import context_length
from quantkit.decoding.loop import Loop, is_plain, unsound_logits
from quantkit.errors import QuantkitError
from quantkit.fusion.tape import leaves
from quantkit.generation.drafting import Drafter, Lookup, SmallModel
from quantkit.generation.opening import find_tokenizer, open_draft, open_model

Prompt = str | Sequence[Mapping[str, str]] | Sequence[int]


@dataclass(frozen=True)
class Generation:
    """`stopped_by` is "end of text", "max_new_tokens", "context length" or "generation config".

    `tokens_per_second` is the steady rate, from the second new token to the last, and None for
    fewer than three. `seconds` also covers the prompt, and capturing the graph.
    """

    text: str
    token_ids: list[int]
    prompt_tokens: int
    stopped_by: str
    tokens_per_second: float | None
    seconds: float
    cuda_graph: bool
    drafted_tokens: int = 0
    accepted_tokens: int = 0


def generate(
    checkpoint: Location | PreTrainedModel,
    prompt: Prompt,
    max_new_tokens: int = 256,
    *,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    chat: bool = True,
    system: str | None = None,
    tokenizer: Any = None,
    on_text: Callable[[str], object] | None = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
    compute: str | None = None,
    draft: Location | PreTrainedModel | None = None,
    adapter: Location | None = None,
) -> Generation:
    """Continue a text, chat messages or token ids, with a quantized or dense model or its folder.

    A text goes through the tokenizer's chat template, if it has one and `chat` is true, after the
    `system` prompt. Sampling follows the checkpoint's generation config, except for what is given
    here; a temperature of 0 is greedy. `on_text` receives the text piece by piece. `draft`
    is "lookup", or a small model with the same tokenizer: the model checks its guesses in one step.
    `adapter` is a LoRA, which runs unmerged.
    """
    sampling = max_new_tokens, temperature, top_k, top_p, seed
    _check_options(*sampling)  # before the model takes its time to load
    model = open_model(checkpoint, device, dtype, compute, adapter)
    tokenizer = tokenizer or find_tokenizer(model, adapter)
    ids = encode(prompt, model, tokenizer, chat, system)
    return continue_tokens(
        model, tokenizer, ids, {}, *sampling, on_text, open_draft(draft, model, tokenizer)
    )


def continue_tokens(
    model: Any,
    tokenizer: Any,
    ids: list[int],
    inputs: dict[str, Any],
    max_new_tokens: int = 256,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    on_text: Callable[[str], object] | None = None,
    draft: Any = None,
) -> Generation:
    """`inputs` are further arguments of `model.generate`, and `draft` is from `open_draft`."""
    _check_options(max_new_tokens, temperature, top_k, top_p, seed)
    if (context := context_length(model)) and len(ids) >= context:
        raise QuantkitError(f"the prompt has {len(ids)} tokens, but the model holds only {context}")
    count = min(max_new_tokens, context - len(ids)) if context else max_new_tokens
    settings = _settings(model, count, temperature, top_k, top_p)

    output = _Output(tokenizer, on_text)
    gpus = range(torch.cuda.device_count() if model.device.type == "cuda" else 0)
    drafter: Drafter | None = None
    if draft is not None:
        if not is_plain(model, settings):
            raise QuantkitError("a draft goes with plain greedy search or sampling of a decoder")
        drafter = Lookup(bool(gpus)) if draft == "lookup" else SmallModel(draft, model)
    with (
        torch.random.fork_rng(gpus, enabled=seed is not None),
        fast_path.enabled(draft) if isinstance(drafter, SmallModel) else nullcontext(),
        fast_path.enabled(model) as progress,
    ):
        if seed is not None:
            torch.manual_seed(seed)
        batch = torch.tensor([ids], device=model.device)
        loop = Loop(progress, fast_path.is_fast(batch), output, drafter, streamer_is_ours=True)
        _run(model, batch, settings, tokenizer, loop, inputs)
        used_graph = progress.replayed and loop.runs_ahead
    if drafter:
        drafter.judge(ids + output.token_ids)
    new, times = output.token_ids, output.times
    limit = "max_new_tokens" if count == max_new_tokens else "context length"
    limit = limit if len(new) == count else "generation config"
    return Generation(
        text=tokenizer.decode(new, skip_special_tokens=True) if tokenizer else "",
        token_ids=new,
        prompt_tokens=len(ids),
        stopped_by="end of text" if new[-1] in leaves(int, settings.eos_token_id) else limit,
        tokens_per_second=(len(new) - 2) / (times[-1] - times[2]) if len(new) > 2 else None,
        seconds=times[-1] - times[0],
        cuda_graph=used_graph,
        drafted_tokens=drafter.drafted if drafter else 0,
        accepted_tokens=drafter.accepted if drafter else 0,
    )


def _run(
    model: Any,
    ids: Tensor,
    settings: GenerationConfig,
    tokenizer: Any,
    loop: Loop,
    inputs: dict[str, Any],
) -> None:
    options: dict[str, Any] = {"attention_mask": torch.ones_like(ids), **inputs}
    if settings.stop_strings or settings.token_healing:
        options["tokenizer"] = tokenizer
    output = loop.streamer
    if is_plain(model, settings):
        model.generate(ids, settings, custom_generate=loop, **options)
    elif (settings.num_beams or 1) == 1:
        model.generate(ids, settings, [output.check], streamer=output, **options)
    else:  # no token is final before the search ends
        text = model.generate(ids, settings, [output.check], **options)[0]
        for token in text[1 if model.config.is_encoder_decoder else ids.shape[1] :].tolist():
            output.add(token)
        output.end()


def _check_options(
    count: int, temperature: float | None, top_k: int | None, top_p: float | None, seed: int | None
) -> None:
    for name, value, is_valid, wanted in (
        ("max_new_tokens", count, isinstance(count, int) and count > 0, "a positive integer"),
        (
            "temperature",
            temperature,
            not temperature or 1e-5 <= temperature <= 1e5,
            "0 or positive",
        ),
        ("top_k", top_k, top_k is None or (isinstance(top_k, int) and top_k >= 0), "0 or more"),
        ("top_p", top_p, top_p is None or 0 < top_p <= 1, "above 0 and at most 1"),
        ("seed", seed, seed is None or 0 <= seed < 2**64, "between 0 and 2^64"),
    ):
        if not is_valid:
            raise QuantkitError(f"{name} must be {wanted}, not {value!r}")


def encode(
    prompt: Any, model: Any, tokenizer: Any, chat: bool = True, system: str | None = None
) -> list[int]:
    if system is not None:
        if not (chat and isinstance(prompt, str)):
            raise QuantkitError("a system prompt goes with a text and the chat template")
        prompt = [{"role": "system", "content": system}, {"role": "user", "content": prompt}]
    if not isinstance(prompt, str) and all(isinstance(token, int) for token in prompt):
        ids = list(prompt)
    elif tokenizer is None:
        raise QuantkitError("the checkpoint has no tokenizer; pass one, or a list of token ids")
    elif isinstance(prompt, str) and not (chat and tokenizer.chat_template):
        ids = tokenizer.encode(prompt)
    elif not tokenizer.chat_template:
        raise QuantkitError("the tokenizer has no chat template; give the prompt as plain text")
    else:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        try:
            text = tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
        except Exception as error:  # a template may raise anything, as some do for a system prompt
            raise QuantkitError(
                f"the model's chat template rejects the messages ({error})"
            ) from None
        ids = tokenizer.encode(text, add_special_tokens=False)
    if not ids:
        raise QuantkitError("the prompt is empty")
    vocabulary = model.get_input_embeddings().num_embeddings
    if outside := [token for token in ids if not 0 <= token < vocabulary]:
        raise QuantkitError(
            f"the prompt has the token {outside[0]}, but the model has {vocabulary}"
        )
    return ids


def _settings(
    model: Any, count: int, temperature: float | None, top_k: int | None, top_p: float | None
) -> GenerationConfig:
    settings: GenerationConfig = copy.deepcopy(model.generation_config)
    settings.max_new_tokens, settings.num_return_sequences = count, 1
    settings.return_dict_in_generate = False
    given = {"temperature": temperature and float(temperature), "top_k": top_k, "top_p": top_p}
    if temperature == 0:
        settings.do_sample = False
    elif given := {name: value for name, value in given.items() if value is not None}:
        vars(settings).update(given, do_sample=True)
    if settings.do_sample and settings.top_k is None:
        settings.top_k = 50  # as in transformers
    return settings


class _Output(BaseStreamer):
    """Collects tokens and their times. `times` starts with that of its creation."""

    def __init__(self, tokenizer: Any, on_text: Callable[[str], object] | None) -> None:
        self.token_ids: list[int] = []
        self.times, self._saw_prompt = [time.perf_counter()], False
        self._words: Any = None
        if tokenizer and on_text:  # it holds back a word that the next token may change
            self._words = TextStreamer(tokenizer, skip_special_tokens=True)
            self._words.on_finalized_text = lambda text, stream_end=False: text and on_text(text)

    def add(self, token: int) -> None:
        self.token_ids.append(token)
        self.times.append(time.perf_counter())
        if self._words:
            self._words.put(torch.tensor([token]))

    def put(self, value: Tensor) -> None:
        """For `model.generate`, which sends the prompt first."""
        if self._saw_prompt:
            for token in value.flatten().tolist():
                self.add(token)
        self._saw_prompt = True

    def check(self, ids: Tensor, scores: Tensor) -> Tensor:
        """A logits processor that changes nothing."""
        if not scores.max().isfinite():
            raise unsound_logits(len(self.token_ids) + 1)
        return scores

    def end(self) -> None:
        if self._words:
            self._words.end()
