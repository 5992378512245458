"""A decode loop for one sequence that keeps the GPU a step ahead of the host.

It takes the place of transformers' innermost loop alone, which waits for each token before it
prepares the next step. Inputs, logits processors and stopping criteria are all transformers' own.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from quantkit.errors import QuantkitError
from quantkit.hf import compat


def unsound_logits(index: int) -> QuantkitError:
    return QuantkitError(
        f"the logits of new token {index} hold NaN or infinity; if the model runs in float16, use "
        "bfloat16, and otherwise run `quantkit verify --against`"
    )


def run_ahead(on_token: Callable[[int], object]) -> Callable[..., Tensor]:
    """A `custom_generate` for greedy search or sampling."""

    def loop(
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **inputs: Any,
    ) -> Tensor:
        start, end = input_ids.shape[1], generation_config.max_length
        text = torch.nn.functional.pad(input_ids, (0, end - start))
        text_on_host, pins = text.cpu(), text.is_cuda
        token_on_host = torch.zeros(1, dtype=text.dtype, pin_memory=pins)
        best_on_host = None
        outputs = compat.prefill(model, input_ids, generation_config, inputs)
        for length in range(start, end):
            logits, token = outputs.logits[:, -1], text[0, length : length + 1]
            best = _choose(logits, text[:, :length], logits_processor, generation_config, token)
            if best_on_host is None:
                best_on_host = torch.zeros(1, dtype=best.dtype, pin_memory=pins)
            token_on_host.copy_(token, non_blocking=True)
            best_on_host.copy_(best, non_blocking=True)
            arrived = torch.cuda.current_stream(text.device).record_event() if pins else None
            # The first step may take seconds to build, so the first token does not wait for it.
            runs_ahead = start < length < end - 1
            if runs_ahead:
                outputs, inputs = _step(model, text[:, : length + 1], outputs, inputs)
            if arrived:
                arrived.synchronize()
            if not abs(float(best_on_host)) < float("inf"):
                raise unsound_logits(length - start + 1)
            text_on_host[0, length] = chosen = int(token_on_host)
            on_token(chosen)
            if stopping_criteria(text_on_host[:, : length + 1], None):
                break
            if not runs_ahead:
                outputs, inputs = _step(model, text[:, : length + 1], outputs, inputs)
        return text_on_host[:, : length + 1]

    return loop


def _choose(logits: Tensor, text: Tensor, processors: Any, settings: Any, token: Tensor) -> Tensor:
    """Writes the next token. Returns the highest logit, which is NaN if any is."""
    if not processors and not settings.do_sample:
        return torch.max(logits, -1, out=(logits.new_empty(1), token))[0]
    # NaN would trip an assertion on the GPU, before the host could name it.
    scores = processors(text, logits.float().nan_to_num(neginf=-torch.inf))
    token.copy_(
        torch.multinomial(scores.softmax(-1), 1)[0] if settings.do_sample else scores.argmax(-1)
    )
    return logits.amax(-1)


def _step(model: Any, text: Tensor, outputs: Any, inputs: dict[str, Any]) -> tuple[Any, Any]:
    inputs = compat.update_inputs(model, outputs, inputs)
    new = 1 if inputs["use_cache"] else None
    prepared = model.prepare_inputs_for_generation(text, next_sequence_length=new, **inputs)
    return model(**prepared, return_dict=True), inputs
