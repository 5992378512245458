"""Check the model that `load` returns, with its kernels and fused steps, against plain torch."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from quantkit.devices import free_bytes
from quantkit.errors import repeated_warnings

_STEPS = 16
_CACHES = "cache", "past_key_values", "cache_params", "state"  # what models call theirs
_FLOAT32_NOISE = 1e-3
_MARGIN = 3
_DIFFERS = "differs from its own"


def fits(nbytes: int, device: torch.device) -> bool:
    """With a quarter as much again, and a little more, for activations."""
    torch.cuda.empty_cache()
    return 1.25 * nbytes + 2**29 < free_bytes(device)


@torch.no_grad()
def decoding_faults(
    load: Callable[[], Any], window: Tensor, reference: Callable[[Tensor, torch.dtype], Tensor]
) -> list[str]:
    """Run a prompt, single steps and `generate`, as users do. `reference` gives plain logits."""
    model, steps = load(), min(_STEPS, len(window) // 2)
    model.generation_config = GenerationConfig()  # type: ignore[no-untyped-call]
    prompt, dtype = window[None, :-steps], model.dtype
    mask = torch.ones_like(prompt)
    with repeated_warnings() as warned:
        ids = model.generate(prompt, attention_mask=mask, max_new_tokens=steps, do_sample=False)
        found = [logits[0].float() for logits in _step_through(model, ids, prompt.shape[1])]
    del model
    exact, plain = (reference(ids, each)[0].float() for each in (torch.float32, dtype))
    start, allowed = prompt.shape[1], allowance(plain, exact)
    faults = mismatch("over a prompt", found[0], exact[:start], allowed)
    if found[1:]:
        faults += mismatch("in decode steps", torch.cat(found[1:]), exact[start:], allowed)
    rows = exact[start - 1 : -1]
    shortfall = rows.amax(-1) - rows.gather(1, ids[0, start:, None])[:, 0]
    if not _typical(shortfall / rows.nan_to_num(neginf=0).std(-1)) <= _MARGIN * allowed:
        faults.append("the loaded model's generate picks other tokens than its weights call for")
    # The fast path compares its first step too, and a model that it gave up on computes rightly.
    return faults + [f"the fused step is wrong: {text}" for text in warned if _DIFFERS in text]


def _step_through(model: Any, ids: Tensor, start: int) -> Iterator[Tensor]:
    output = model(input_ids=ids[:, :start], use_cache=True)
    yield output.logits
    if name := next((name for name in _CACHES if output.get(name) is not None), None):
        for token in ids[:, start:].split(1, 1):  # type: ignore[no-untyped-call]
            output = model(input_ids=token, use_cache=True, **{name: output[name]})
            yield output.logits


def allowance(plain: Tensor, exact: Tensor) -> float:
    """How far a result may be from `exact`, given how far plain torch is in the same dtype."""
    return _MARGIN * (_distance(plain, exact) + _FLOAT32_NOISE)


def mismatch(where: str, found: Tensor, exact: Tensor, allowed: float) -> list[str]:
    if (distance := _distance(found, exact)) <= allowed:
        return []
    return [
        f"the loaded model's outputs {where} are {distance:.1%} from those of its weights in plain "
        f"torch, where rounding explains {allowed:.1%}; load it with fuse=False to find out why"
    ]


def _distance(found: Tensor, exact: Tensor) -> float:
    """Relative to each row's spread, since softmax ignores a shift."""
    found, exact = (rows.float().masked_fill(exact.isneginf(), 0) for rows in (found, exact))
    return _typical((found - exact).std(-1) / exact.std(-1).clamp(min=1e-30))


def _typical(values: Tensor) -> float:
    """Not the largest: in a mixture, rounding alone sends a few tokens to other experts."""
    return float(values.flatten().quantile(0.75))
