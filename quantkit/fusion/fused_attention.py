"""Fused attention layers: Q, K and V in one matmul, then our rotary, then torch's attention."""

import sys
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from quantkit.fusion.fused_base import Projecting, are_linear
from quantkit.ops.rotary import turn_by_tables

CACHE_ARGUMENTS = "cache", "past_key_values"  # transformers renamed it


class DecodeStep(NamedTuple):
    """`generate`'s promise of one token, no padding and a static cache, as int32 on the GPU.

    It lets attention read only the filled part of the cache, whose length a graph cannot bake in.
    """

    query_bounds: Tensor  # [0, 1]
    cache_bounds: Tensor  # [0, capacity]
    length: Tensor  # [tokens in the cache, this one included]


class Attention(Projecting):
    def may_fuse_call(self, x: Tensor, args: tuple[Any, ...], *skipped: Any) -> bool:
        layers = self.projections()
        return not args and self.may_fuse(x, *layers, *skipped) and are_linear(x, layers)

    def attend(self: Any, q: Tensor, k: Tensor, v: Tensor, **kwargs: Any) -> tuple[Tensor, Any]:
        """By the function that the model's config names. The result is [B, S, heads * D]."""
        eager = sys.modules[type(self).__bases__[1].__module__].eager_attention_forward
        function = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, eager)
        mask = kwargs.pop("attention_mask", None)
        y, weights = function(self, q, k, v, mask, dropout=0.0, scaling=self.scaling, **kwargs)
        return y.flatten(2).contiguous(), weights


class BertAttention(Attention):
    projection_names = "query", "key", "value"

    def forward(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        has_cache = any(kwargs.get(name) is not None for name in CACHE_ARGUMENTS)
        if has_cache or not self.may_fuse_call(hidden_states, args):
            return super().forward(hidden_states, *args, **kwargs)
        shape = -1, self.attention_head_size
        heads = (y.unflatten(-1, shape).transpose(1, 2) for y in self.project(hidden_states))
        return self.attend(*heads, **{k: v for k, v in kwargs.items() if k not in CACHE_ARGUMENTS})


class LlamaAttention(Attention):
    projection_names = "q_proj", "k_proj", "v_proj"
    head_norm_names: ClassVar[tuple[str, ...]] = ()

    def window_argument(self) -> dict[str, int | None]:
        return {}

    def forward(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        step = kwargs.pop("quantkit_step", None)
        norms = [self._modules[name] for name in self.head_norm_names]
        # The rotation is in place, so a hook must not hold the output of a head's norm either.
        if not self.may_fuse_call(hidden_states, args, *norms):
            return super().forward(hidden_states, *args, **kwargs)
        q, k, v = (y.unflatten(-1, (-1, self.head_dim)) for y in self.project(hidden_states))
        if norms:
            q, k = norms[0](q), norms[1](k)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        cos, sin = kwargs.pop("position_embeddings")
        cache, old_cache = (kwargs.pop(name, None) for name in CACHE_ARGUMENTS)
        window = self.window_argument()
        if step and q.itemsize == 2 and self.head_dim % 8 == 0 and self.head_dim <= 256:
            layer = (old_cache if cache is None else cache).layers[self.layer_idx]
            if layer.max_cache_len <= (window.get("sliding_window") or layer.max_cache_len):
                turn_by_tables(
                    q, k, cos, sin, (v, layer.keys, layer.values, layer.cumulative_length)
                )
                return self.o_proj(
                    _attend_to_cache(q, layer.keys, layer.values, self.scaling, step)
                ), None
        turn_by_tables(q, k, cos, sin)
        if cache is not None:
            k, v = cache.update(k, v, self.layer_idx, kwargs=kwargs)
        elif old_cache is not None:
            k, v = old_cache.update(k, v, self.layer_idx)
        y, weights = self.attend(q, k, v, **window, **kwargs)
        return self.o_proj(y), weights


class MistralAttention(LlamaAttention):
    def window_argument(self) -> dict[str, int | None]:
        return {"sliding_window": getattr(self.config, "sliding_window", None)}


class Qwen2Attention(LlamaAttention):
    sliding_window: int | None

    def window_argument(self) -> dict[str, int | None]:
        return {"sliding_window": self.sliding_window}


class Qwen3Attention(Qwen2Attention):
    head_norm_names = "q_norm", "k_norm"


def _attend_to_cache(
    q: Tensor, keys: Tensor, values: Tensor, scaling: float, step: DecodeStep
) -> Tensor:
    """torch's FlashAttention, which takes the length from the device only through this op."""
    y: Tensor = torch.ops.aten._flash_attention_forward(
        *(x[0].transpose(0, 1) for x in (q, keys, values)),
        step.query_bounds,
        step.cache_bounds,
        max_q=1,
        max_k=keys.shape[2],
        dropout_p=0.0,
        is_causal=False,
        return_debug_mask=False,
        scale=scaling,
        seqused_k=step.length,
    )[0]
    return y.reshape(1, 1, -1)
