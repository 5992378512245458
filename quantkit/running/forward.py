"""Call a whole model of any kind, and find the output that its users care about."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Inputs = dict[str, Tensor]  # the keyword arguments of one forward call

SOUND = {"input_features", "input_values"}
_MOST_NEW_TOKENS = 96


class Output(NamedTuple):
    """Logits [predictions, choices] and hidden states [positions, width], if a model has them."""

    logits: Tensor | None
    states: Tensor | None
    scores: Tensor | None = None  # of a reranker or a regressor: one number for each input


def on_device(model: Any, inputs: Inputs) -> Inputs:
    return {
        name: value.to(model.device, model.dtype if value.is_floating_point() else None)
        for name, value in inputs.items()
        if name != "token_type_ids" or not model.config.is_encoder_decoder
    }


def write(model: Any, inputs: Inputs, **options: Any) -> Tensor:
    """The model's answer, greedy by default, with all that precedes it in the decoder."""
    room = getattr(model.config, "max_target_positions", None) or 2 * _MOST_NEW_TOKENS
    usual = {"do_sample": False, "num_beams": 1, "max_new_tokens": min(_MOST_NEW_TOKENS, room // 2)}
    settings = model.generation_config
    settings.max_length = None  # or each call would log that ours replaces it
    if settings.bos_token_id is None and model.config.is_encoder_decoder:
        settings.bos_token_id = settings.pad_token_id  # T5 starts its decoder so
    # The answer is fed back, where a picture's or a sound's placeholder would call for another.
    places = (
        getattr(model.config, f"{kind}_token_id", None) for kind in ("image", "video", "audio")
    )
    if placeholders := {token for token in places if isinstance(token, int)}:
        settings.suppress_tokens = sorted({*(settings.suppress_tokens or ()), *placeholders})
    sequences: Tensor = model.generate(**inputs, **usual | options, return_dict_in_generate=True)[
        "sequences"
    ]
    return sequences


def continued(model: Any, inputs: Inputs, written: Tensor) -> Inputs:
    """The call that predicts each token of what was `written`."""
    if model.config.is_encoder_decoder:
        return inputs | {"decoder_input_ids": written[:, :-1]}
    prompt, call = inputs["input_ids"], dict(inputs)
    for name, value in inputs.items():
        if value.shape == prompt.shape:
            more = written.shape[1] - 1 - prompt.shape[1]
            call[name] = F.pad(value, (0, more), value=int(name == "attention_mask"))
    count = written.shape[1] - prompt.shape[1]
    scored = torch.arange(written.shape[1] - 1, device=written.device)[-count:]
    return call | {"input_ids": written[:, :-1], "logits_to_keep": scored}


def run_model(model: Any, call: Inputs) -> Output:
    if model.can_generate():
        return Output(model(**call, use_cache=False).logits.flatten(0, -2).float(), None)
    if hasattr(model, "get_text_features"):  # two towers, of which these inputs reach one
        tower = "text" if "input_ids" in call else "audio" if SOUND & call.keys() else "image"
        return Output(None, getattr(model, f"get_{tower}_features")(**call).pooler_output.float())
    if model.config.is_encoder_decoder and model.base_model is model:
        model = model.get_encoder()
    output = model(**call, output_hidden_states=True)
    logits, states = output.get("logits"), output.get("last_hidden_state")
    if states is None:
        states = (output.get("hidden_states") or output["decoder_hidden_states"])[-1]
    if states.ndim == 4:  # a feature map has its channels first
        states = states.movedim(1, -1)
    has_choices = logits is not None and logits.ndim < 4 and logits.shape[-1] > 1
    is_score = logits is not None and logits.shape[1:] == (1,)
    choices, scores = (
        logits.flatten(0, -2).float() if has_choices else None,
        logits if is_score else None,
    )
    return Output(choices, states.flatten(0, -2).float(), scores)


def random_gradient(output: Output, seed: int) -> tuple[Tensor, Tensor]:
    """An output, and a gradient for it whose covariance is the curvature of the loss there.

    For logits that is the cross-entropy's, for labels drawn from the model: the Fisher information.
    For hidden states the loss is the squared error, so the gradient is white noise.
    """
    generator = torch.Generator().manual_seed(seed)
    if (logits := output.logits) is None:
        assert output.states is not None
        return output.states, torch.randn(output.states.shape, generator=generator).to(
            output.states
        )
    probs = F.softmax(logits.detach(), -1, dtype=torch.float32)
    draws = torch.rand(*probs.shape[:-1], 1, generator=generator).to(probs.device)
    labels = torch.searchsorted(probs.cumsum(-1), draws).clamp_(max=probs.shape[-1] - 1)
    return logits, probs.scatter_(-1, labels, probs.gather(-1, labels) - 1).to(logits.dtype)
