"""A decode loop for one sequence that keeps the GPU a step ahead of the host.

It takes the place of transformers' innermost loop alone, which waits for each token before it
prepares the next step. Inputs, logits processors and stopping criteria are all transformers' own.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache

from quantkit.decoding import fast_path
from quantkit.errors import QuantkitError
from quantkit.models import compat
from quantkit.ops.pick_token import pick_token


def unsound_logits(index: int) -> QuantkitError:
    return QuantkitError(
        f"the logits of new token {index} hold NaN or infinity; if the model runs in float16, use "
        "bfloat16, and otherwise run `quantkit verify --against`"
    )


def run_ahead(on_token: Callable[[int], object]) -> Callable[..., Tensor]:
    """A `custom_generate` for greedy search or sampling, of a prompt with no padding."""

    def loop(
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **inputs: Any,
    ) -> Tensor:
        start, end = input_ids.shape[1], generation_config.max_length
        text = F.pad(input_ids, (0, end - start))
        text_on_host, on_host = (
            text.cpu(),
            torch.zeros(2, dtype=torch.int64, pin_memory=text.is_cuda),
        )
        steps = _Steps(
            model, compat.prefill(model, input_ids, generation_config, inputs), inputs, end
        )
        for length in range(start, end):
            logits, token = steps.outputs.logits[:, -1], text[0, length : length + 1]
            if (samples := generation_config.do_sample) or logits_processor:
                # NaN would trip an assertion on the GPU, before the host could name it.
                scores = logits.float().nan_to_num(neginf=-torch.inf)
                scores = logits_processor(text[:, :length], scores)
                token.copy_(scores.softmax(-1).multinomial(1)[0] if samples else scores.argmax(-1))
                on_host.copy_(torch.cat([token, logits.amax(-1).isfinite()]), non_blocking=True)
            else:
                pick_token(logits[0], token, on_host)
            arrived = (
                torch.cuda.current_stream(text.device).record_event() if text.is_cuda else None
            )
            # The first step may take seconds to build, so the first token does not wait for it.
            runs_ahead = start < length < end - 1 and fast_path.is_fast(text)
            if runs_ahead:
                steps.advance(text[:, : length + 1])
            if arrived:
                arrived.synchronize()
            chosen, is_sound = on_host.tolist()
            if not is_sound:
                raise unsound_logits(length - start + 1)
            text_on_host[0, length] = chosen
            on_token(chosen)
            if stopping_criteria(text_on_host[:, : length + 1], None):
                break
            if not runs_ahead:
                steps.advance(text[:, : length + 1])
        return text_on_host[:, : length + 1]

    return loop


class _Steps:
    """Calls the model for one token after another."""

    def __init__(self, model: Any, outputs: Any, inputs: dict[str, Any], end: int) -> None:
        self._model, self.outputs = model, outputs
        # Growing the positions and the mask would take eight kernels in each step.
        self._whole: dict[str, Tensor] = {}
        if compat.updates_inputs_plainly(model):
            if (given := inputs.get("position_ids")) is not None:
                later = torch.arange(1, end - given.shape[-1] + 1, device=given.device)
                self._whole["position_ids"] = torch.cat([given, given[..., -1:] + later], -1)
            if (mask := inputs.get("attention_mask")) is not None:
                self._whole["attention_mask"] = F.pad(mask, (0, end - mask.shape[-1]), value=1)
        self._inputs = inputs | dict.fromkeys(self._whole)

    def advance(self, text: Tensor) -> None:
        self._inputs = compat.update_inputs(self._model, self.outputs, self._inputs)
        inputs = self._inputs | {k: v[..., : text.shape[1]] for k, v in self._whole.items()}
        prepare = partial(self._model.prepare_inputs_for_generation, text, **inputs)
        prepared = prepare(next_sequence_length=1 if inputs["use_cache"] else None)
        if _has_cache(inputs) and not _has_cache(prepared):
            # A model that drops its cache, as when long rope sets in, needs the whole text again.
            prepared = prepare(next_sequence_length=None)
        self.outputs = self._model(**prepared, return_dict=True)


def _has_cache(inputs: dict[str, Any]) -> bool:
    return any(isinstance(value, Cache) for value in inputs.values())
