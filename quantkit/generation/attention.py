"""Put our attention kernel into a step, wherever the model's own attention is the same."""

from typing import Any

from torch import Tensor

from quantkit import compat
from quantkit.generation.cache import StaticCache
from quantkit.hf.attention import decode_settings
from quantkit.ops.decode_attention import Context, decode_attention, first_visible, has_kernel


class CachedAttention:
    """A handler for `attention_through`, in one traced step."""

    def __init__(self, cache: StaticCache) -> None:
        self._cache = cache
        self._firsts: dict[int, tuple[Tensor, Tensor]] = {}  # layers share a few masks

    def __call__(self, function: Any, *args: Any, **options: Any) -> Any:
        if len(args) == 4 and "attention_mask" in options:
            args = (*args, options.pop("attention_mask"))
        if len(args) == 5 and (context := self._context(function, args, options)):
            return decode_attention(args[1][:, :, 0], context)[:, None], None
        return function(*args, **options)

    def _context(self, function: Any, args: Any, options: Any) -> Context | None:
        """None unless the model attends to a layer of the cache just as it lies there."""
        module, q, keys, values, mask = args
        layers = self._cache.attention_layers
        layer = next((t for t in layers if t.keys is keys and t.values is values), None)
        if not layer or not isinstance(mask, Tensor) or mask.shape[1:] != (1, 1, keys.shape[2]):
            return None
        if q.is_cuda and not has_kernel(q.dtype, keys.shape[3], values.shape[3]):
            return None
        if q.shape[2] != 1 or {keys.dtype, values.dtype} != {q.dtype} or mask.stride(3) != 1:
            return None
        with compat.without_dispatch_modes():
            settings = decode_settings(function, module, q, keys, values, mask, options)
        if settings is None:
            return None
        sinks, scale, soft_cap = settings
        sinks = None if sinks is None else sinks.to(q.dtype).contiguous()
        if id(mask) not in self._firsts:
            self._firsts[id(mask)] = mask, first_visible(mask[:, 0, 0])
        span, first = layer.span, self._firsts[id(mask)][1]
        return Context(
            keys, values, span.slot, mask[:, 0, 0], first, sinks, span.window, scale, soft_cap
        )
