"""Stand in for a model's attention function, once it is known to compute what ours does.

Models fetch that function from transformers' AttentionInterface, by the name in their config. Ours
is registered there as "quantkit", and for the length of one call the model's config names it.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from quantkit.checkpoint.manifest import FORMAT_NAME
from quantkit.models import compat
from quantkit.ops.decode_attention import Context, reference

# It gets the model's own function, and then that function's arguments.
Handler = Callable[..., Any]
POSITIONS = "position_ids", "cache_position"  # models pass them on, for other kinds of attention
_HANDLER: ContextVar[Handler | None] = ContextVar("handler", default=None)
_SDPA_ARGUMENTS = "query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale"


class _Redirected(str):
    """Our name, in place of `original`. Code that asks whether it is "sdpa" gets the old answer."""

    original: str
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return other in (str(self), self.original)

    def __ne__(self, other: object) -> bool:
        return not self == other


@cache
def _redirected(original: str) -> _Redirected:
    AttentionInterface.register(FORMAT_NAME, _attend)
    AttentionMaskInterface.register(FORMAT_NAME, _mask)
    name = _Redirected(FORMAT_NAME)
    name.original = original
    return name


@contextmanager
def attention_through(model: nn.Module, handler: Handler, *kinds: str) -> Iterator[None]:
    """The handler gets this thread's attention, in the parts whose own is one of `kinds`."""
    configs = [(config, compat.attention_name(config)) for config in _configs(model.config)]
    changed = [(config, name) for config, name in configs if type(name) is str and name in kinds]
    token = _HANDLER.set(handler)
    try:
        for config, name in changed:
            compat.set_attention_name(config, _redirected(name))
        yield
    finally:
        for config, name in changed:
            compat.set_attention_name(config, name)
        _HANDLER.reset(token)


def _configs(config: Any) -> Iterator[Any]:
    if isinstance(config, PreTrainedConfig):
        yield config
        for name in config.sub_configs:
            yield from _configs(getattr(config, name, None))


def _own_name(config: Any) -> str:
    name = compat.attention_name(config)
    return str(getattr(name, "original", name))


def _attend(module: Any, *args: Any, **options: Any) -> Any:
    function = compat.attention_function(module, _own_name(module.config))
    handler = _HANDLER.get()
    return (partial(handler, function) if handler else function)(module, *args, **options)


def _mask(*args: Any, config: Any, **options: Any) -> Any:
    return compat.ALL_MASK_ATTENTION_FUNCTIONS[_own_name(config)](*args, config=config, **options)


def sdpa_arguments(args: Any, kwargs: Any) -> list[Any]:
    """Those of a call of torch's attention, in the order of `_SDPA_ARGUMENTS`. None if left out."""
    named = dict(zip(_SDPA_ARGUMENTS, args, strict=False)) | (kwargs or {})
    return [named.get(name) for name in _SDPA_ARGUMENTS]


def decode_settings(
    function: Any, module: Any, q: Tensor, keys: Tensor, values: Tensor, mask: Tensor, options: Any
) -> tuple[Tensor | None, float, float] | None:
    """The sinks, scale and soft cap with which our op equals `function`, found by running both."""
    tensors = {name for name, value in options.items() if isinstance(value, Tensor)}
    if tensors - {*POSITIONS, "s_aux"} or options.get("dropout"):
        return None
    scale = float(options.get("scaling") or q.shape[-1] ** -0.5)
    generator, tokens = torch.Generator(q.device).manual_seed(0), 12

    def noise(like: Tensor, length: int) -> Tensor:
        shape = 2, like.shape[1], length, like.shape[3]
        return torch.randn(shape, generator=generator, device=q.device)

    # Small scores in one sequence show sinks, and large ones in the other show a cap.
    spreads = q.new_tensor([1, options.get("softcap") or 4], dtype=torch.float32)
    q = noise(q, 1) * spreads.view(2, 1, 1, 1) / (scale * q.shape[-1] ** 0.5)
    keys, values = noise(keys, tokens), noise(values, tokens)
    visible = (torch.arange(2 * tokens, device=q.device) % 5 > 0).view(2, 1, 1, tokens)
    if mask.dtype != torch.bool:
        visible = torch.where(visible, noise(q[:, :1], tokens)[..., :1].mT, torch.finfo().min)
    try:
        theirs = function(module, q, keys, values, visible, **options)[0][:, 0]
    except (RuntimeError, ValueError, TypeError):  # it needs more than these arguments
        return None
    given = options.get("s_aux"), options.get("softcap") or 0.0
    last = torch.tensor([tokens - 1])
    for sinks, cap in itertools.product((given[0], None), (float(given[1]), 0.0)):
        context = Context(keys, values, last, visible[:, 0, 0], last, sinks, tokens, scale, cap)
        ours = reference(q[:, :, 0], *context)
        if ours.shape == theirs.shape and (ours - theirs).norm() < 5e-3 * ours.norm():
            return sinks, scale, cap
    return None
