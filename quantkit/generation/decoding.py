"""The decode loop for one sequence: static shapes throughout, so a step can be one CUDA graph."""

import inspect
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationConfig, PreTrainedModel, StaticLayer
from transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer
from transformers.generation import logits_process as samplers

from quantkit.errors import QuantkitError, warn_once
from quantkit.fusion.fused_attention import CACHE_ARGUMENTS, DecodeStep, LlamaAttention
from quantkit.nn.experts import PackedExperts

# Settings that look at the text so far in ways that a static step cannot.
_HISTORY_SETTINGS = (
    *("no_repeat_ngram_size", "bad_words_ids", "sequence_bias", "min_length", "min_new_tokens"),
    *("suppress_tokens", "begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id"),
    *("exponential_decay_length_penalty", "epsilon_cutoff", "eta_cutoff"),
)


def why_not_static(model: PreTrainedModel, settings: GenerationConfig) -> str | None:
    """What keeps `Decoder` from serving this model, if anything."""
    if model.config.is_encoder_decoder or not model._can_compile_fullgraph:
        return f"{type(model).__name__} has no decode step of fixed shape"
    kinds = {type(layer) for layer in DynamicCache(config=model.config).layers}
    is_plain = kinds and kinds <= {DynamicLayer, DynamicSlidingWindowLayer}
    if not is_plain or not _cache_argument(model):
        return f"{type(model).__name__} has a cache of its own kind"
    if (
        len({parameter.device for parameter in model.parameters()}) > 1
        or model.device.type == "meta"
    ):
        return "the model is spread over several devices"
    if any(isinstance(module, PackedExperts) for module in model.modules()):
        return "its experts are chosen on the host"
    used = [name for name in _HISTORY_SETTINGS if getattr(settings, name, None)]
    if settings.do_sample and settings.typical_p not in (None, 1):
        used.append("typical_p")
    return f"its generation config sets {used[0]}" if used else None


def _cache_argument(model: PreTrainedModel) -> str:
    """Under any other name, `**kwargs` would swallow the cache and the model forget its text."""
    unwrapped = next(module for module in model.modules() if isinstance(module, PreTrainedModel))
    parameters = inspect.signature(type(unwrapped).forward).parameters
    return next((name for name in CACHE_ARGUMENTS if name in parameters), "")


def _processors(settings: GenerationConfig) -> Any:
    """transformers' own, in its order."""
    steps: list[tuple[Any, Any, float]] = [
        (samplers.RepetitionPenaltyLogitsProcessor, settings.repetition_penalty, 1)
    ]
    if settings.do_sample:
        steps += [
            (samplers.TemperatureLogitsWarper, settings.temperature, 1),
            (samplers.TopKLogitsWarper, settings.top_k, 0),
            (samplers.TopPLogitsWarper, settings.top_p, 1),
            (samplers.MinPLogitsWarper, settings.min_p, 0),
        ]
    return samplers.LogitsProcessorList(
        kind(value) for kind, value, neutral in steps if value not in (None, neutral)
    )


class Decoder:
    """All state lies in tensors that each step changes in place."""

    def __init__(
        self, model: PreTrainedModel, prompt: list[int], count: int, settings: GenerationConfig
    ) -> None:
        self._model, self._prompt_length, self._count = model, len(prompt), count
        self._processors, self._samples = _processors(settings), settings.do_sample
        capacity, device = len(prompt) + count, model.device
        # Sliding layers get the whole length too, and their mask: a ring buffer counts on the host.
        layers = [StaticLayer(capacity) for _ in DynamicCache(config=model.config).layers]
        self._cache_option = {_cache_argument(model): Cache(layers=list(layers))}
        self._cache_lengths = torch.zeros(len(layers), dtype=torch.int64, device=device)
        for layer, length in zip(layers, self._cache_lengths, strict=True):
            layer.cumulative_length = length
        # The unwritten end repeats a token of the prompt, which changes no repetition penalty.
        self._text = torch.tensor([prompt + prompt[:1] * count], device=device)
        self._mask = torch.ones_like(self._text, dtype=torch.bool)
        self._position = torch.tensor([len(prompt) - 1], device=device)  # of the newest token
        self._newest = torch.zeros(
            2, dtype=torch.int64, device=device
        )  # it, and whether it is sound
        self._step_hint = None
        is_fused = any(isinstance(module, LlamaAttention) for module in model.modules())
        if is_fused and device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8:
            bounds = ([0, 1], [0, capacity], [0])
            self._step_hint = DecodeStep(*(self._text.new_tensor(b).int() for b in bounds))
        self.graph: torch.cuda.CUDAGraph | None = None

    def tokens(self) -> Iterator[int]:
        prompt = self._text[:, : self._prompt_length]
        positions = torch.arange(self._prompt_length, device=prompt.device)
        self._predict(prompt, positions, attention_mask=self._mask[:, : self._prompt_length])
        for index in range(1, self._count + 1):
            token, is_sound = self._newest.tolist()
            if not is_sound:
                raise QuantkitError(
                    f"the logits of new token {index} hold NaN or infinity; if the model runs in "
                    "float16, use bfloat16, and otherwise run `quantkit verify --against`"
                )
            if index < self._count and self.graph:
                self.graph.replay()  # so that the GPU works while the caller handles this token
                yield token
                continue
            yield token
            if index == 1 and self._count > 2 and prompt.is_cuda:
                self._step_and_capture()
            elif index < self._count:
                self._step()

    def _step(self) -> None:
        self._cache_lengths.copy_(self._position)  # fused layers do not count for themselves
        options: dict[str, Any] = {"attention_mask": self._mask}
        if self._step_hint:
            self._step_hint.length.copy_(self._position + 1)
            options["quantkit_step"] = self._step_hint
        self._predict(self._newest[:1].view(1, 1), self._position, **options)

    def _predict(self, ids: Tensor, positions: Tensor, **options: Any) -> None:
        if self._model._supports_logits_to_keep():  # type: ignore[operator]
            options["logits_to_keep"] = 1
        logits = self._model(
            input_ids=ids,
            position_ids=positions[None],
            use_cache=True,
            **self._cache_option,
            **options,
        ).logits[:, -1]
        if self._samples:  # NaN would trip an assertion on the GPU, so it is checked beside
            best, scores = logits.max(-1).values, logits.float().nan_to_num()
            token = torch.multinomial(self._processors(self._text, scores).softmax(-1), 1)[0]
        else:
            best, token = self._processors(self._text, logits.float()).max(-1)
        self._position += 1
        self._text.index_copy_(1, self._position, token[None])
        torch.cat([token, best.isfinite().long()], out=self._newest)

    def _step_and_capture(self) -> None:
        """The eager step compiles the kernels, and shows whether the model waits for the GPU."""
        with torch.cuda.device(self._text.device):
            caller = torch.cuda.current_stream()
            stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
            stream.wait_stream(caller)
            with torch.cuda.stream(stream):
                if self._step_waits():
                    warn_once(
                        f"decoding without a CUDA graph, since {type(self._model).__name__} reads "
                        "values on the host during a step"
                    )
                else:
                    self.graph = torch.cuda.CUDAGraph()
                    self.graph.capture_begin(capture_error_mode="thread_local")
                    self._step()
                    self.graph.capture_end()
            caller.wait_stream(stream)

    def _step_waits(self) -> bool:
        mode = torch.cuda.get_sync_debug_mode()
        try:
            with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
                torch.cuda.set_sync_debug_mode("error")
            self._step()
            return False
        except RuntimeError as error:
            if "synchronizing" not in str(error):
                raise
        finally:
            torch.cuda.set_sync_debug_mode(mode)
        self._step()  # it starts from the position, which changes last, so a second try is safe
        return True
