"""Stand in for a model's attention function, once it is known to compute what ours does.

Models fetch that function from transformers' AttentionInterface, by the name in their config. Ours
is registered there as "quantkit", and for the length of one call the model's config names it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from quantkit.checkpoint.manifest import FORMAT_NAME
from quantkit.models import compat

# It gets the model's own function, and then that function's arguments.
Handler = Callable[..., Any]
POSITIONS = "position_ids", "cache_position"  # models pass them on, for other kinds of attention
_HANDLER: ContextVar[Handler | None] = ContextVar("handler", default=None)
_NEEDS_MASKS = ContextVar("needs_masks", default=False)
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
def attention_through(
    model: nn.Module, handler: Handler, *kinds: str, needs_masks: bool = False
) -> Iterator[None]:
    """The handler gets this thread's attention, in the parts whose own is one of `kinds`."""
    configs = [(config, compat.attention_name(config)) for config in _configs(model.config)]
    changed = [(config, name) for config, name in configs if type(name) is str and name in kinds]
    tokens = _HANDLER.set(handler), _NEEDS_MASKS.set(needs_masks)
    try:
        for config, name in changed:
            compat.set_attention_name(config, _redirected(name))
        yield
    finally:
        for config, name in changed:
            compat.set_attention_name(config, name)
        _HANDLER.reset(tokens[0])
        _NEEDS_MASKS.reset(tokens[1])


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
    if _NEEDS_MASKS.get():  # or it would read the padding on the host, to see if it can do without
        options["allow_is_causal_skip"] = False
        if options.get("attention_mask") is not None:
            options["allow_is_bidirectional_skip"] = False
    return compat.ALL_MASK_ATTENTION_FUNCTIONS[_own_name(config)](*args, config=config, **options)


def sdpa_arguments(args: Any, kwargs: Any) -> list[Any]:
    """Those of a call of torch's attention, in the order of `_SDPA_ARGUMENTS`. None if left out."""
    named = dict(zip(_SDPA_ARGUMENTS, args, strict=False)) | (kwargs or {})
    return [named.get(name) for name in _SDPA_ARGUMENTS]
