"""Put our attention kernel into a step, wherever the model's own attention is the same."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from quantkit import compat
from quantkit.decoding.attention_hook import decode_settings, sdpa_arguments
from quantkit.decoding.cache import StaticCache, StaticLayer
from quantkit.decoding.prompt_attention import without_cudnn
from quantkit.fusion.tape import NoHostReads
from quantkit.ops.decode_attention import Context, decode_attention, first_visible, has_kernel


class CachedAttention(NoHostReads):
    """For one traced step: a handler for `attention_through`, and a mode for torch's own call."""

    def __init__(self, cache: StaticCache) -> None:
        super().__init__()
        self._cache = cache
        self._firsts: dict[int, tuple[Tensor, Tensor]] = {}  # layers share a few masks

    def __call__(self, function: Any, *args: Any, **options: Any) -> Any:
        if len(args) == 4 and "attention_mask" in options:
            args = (*args, options.pop("attention_mask"))
        if len(args) == 5 and (layer := self._layer(*args[1:])):
            module, q, keys, values, mask = args
            with compat.without_dispatch_modes():
                settings = decode_settings(function, module, q, keys, values, mask, options)
            if settings:
                return self._attend(layer, q, mask, *settings)[:, None], None
        return function(*args, **options)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Older models call torch's attention themselves, and not through the interface."""
        if func is F.scaled_dot_product_attention:
            q, keys, values, mask, dropout, is_causal, scale = sdpa_arguments(args, kwargs)
            if not (dropout or is_causal) and (layer := self._layer(q, keys, values, mask)):
                y = self._attend(layer, q, mask, None, scale or q.shape[-1] ** -0.5, 0.0)
                return y[:, :, None]
            return without_cudnn(*args, **kwargs or {})
        return super().__torch_function__(func, types, args, kwargs)

    def _layer(self, q: Any, keys: Any, values: Any, mask: Any) -> StaticLayer | None:
        """The layer of the cache that the model attends to just as it lies there, if any."""
        layers = self._cache.attention_layers
        layer = next((t for t in layers if t.keys is keys and t.values is values), None)
        if not layer or not isinstance(mask, Tensor) or mask.shape[1:] != (1, 1, keys.shape[2]):
            return None
        if q.is_cuda and not has_kernel(q.dtype, keys.shape[3], values.shape[3]):
            return None
        fits = q.shape[0::2] == (len(keys), 1) and q.shape[1] % keys.shape[1] == 0
        is_alike = {keys.dtype, values.dtype} == {q.dtype} and mask.stride(3) == 1
        return layer if fits and is_alike else None

    def _attend(
        self,
        layer: StaticLayer,
        q: Tensor,
        mask: Tensor,
        sinks: Tensor | None,
        scale: float,
        soft_cap: float,
    ) -> Tensor:
        if id(mask) not in self._firsts:
            self._firsts[id(mask)] = mask, first_visible(mask[:, 0, 0])
        sinks = None if sinks is None else sinks.to(q.dtype).contiguous()
        visible = layer.span.slot, mask[:, 0, 0], self._firsts[id(mask)][1]
        context = Context(
            layer.keys, layer.values, *visible, sinks, layer.span.window, scale, soft_cap
        )
        return decode_attention(q[:, :, 0], context)
