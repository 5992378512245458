"""Packed linear layers, embeddings and heads, as vLLM's quantization methods."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.linear import LinearMethodBase

from quantkit import ops
from quantkit.checkpoint.manifest import CODES, ORDER, PackedEntry
from quantkit.vllm import sharding, weights
from quantkit.vllm.weights import Share


class LinearMethod(LinearMethodBase):
    def __init__(self, entry: PackedEntry, prefix: str) -> None:
        self.entry, self.prefix = entry, prefix
        self.most_tokens = get_current_vllm_config().scheduler_config.max_num_batched_tokens

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        if output_partition_sizes != [output_size]:
            sharding.check_channels(self.entry, output_partition_sizes)
        sharding.check_inputs(self.entry, input_size_per_partition)
        shape = sum(output_partition_sizes), input_size_per_partition
        self.share = Share.create(
            layer, "weight", self.entry, shape, self._loader(layer, attributes)
        )
        self.dtype = params_dtype
        # Latent attention casts this layer's input to its weight's dtype, unless that is int32.
        if self.prefix.endswith("kv_b_proj"):
            weights.keep_as_words(layer.weight)
        self._own_loader = layer.weight.weight_loader

    def _loader(self, layer: Any, attributes: dict[str, Any]) -> Any:
        return attributes["weight_loader"]

    def follow_the_models_loader(self, layer: Any) -> None:
        """Mamba2's mixer puts a loader on its projection that takes each row for a channel.

        That loader is run on the channels' numbers, which tells the channels of this rank.
        """
        if layer.weight.weight_loader is self._own_loader:
            return
        channels = torch.zeros(self.share.shape[0], 1, dtype=torch.long)
        layer.weight.weight_loader(channels, torch.arange(self.entry.shape[0])[:, None])
        sharding.check_chosen_channels(self.entry, channels.flatten().tolist())
        for suffix in self.entry.parts.keys() - {ORDER}:
            r = self.share.scheme.channels_per_line if suffix == CODES else 1
            load = partial(weights.load_rows, channels[::r, 0] // r)
            getattr(layer, f"weight{suffix}").weight_loader = load

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        weights.warm_up_linear(self.share.of(layer), self.dtype, self.most_tokens)

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return ops.linear(x, self.share.of(layer), bias)


class TableMethod(LinearMethod):
    """An embedding or a head. Ranks share its vocabulary."""

    def _loader(self, layer: Any, attributes: dict[str, Any]) -> Any:
        if self.entry.packing.ordered:
            why = "a head cannot have an activation order"
            sharding.refuse(self.entry, why, sharding.keep_dense(self.entry))
        return partial(weights.load_table, layer.shard_indices.org_vocab_start_index)

    def embedding(self, layer: nn.Module, ids: Tensor) -> Tensor:
        return self.share.of(layer).lookup(ids, self.dtype)

    def tie_weights(self, layer: nn.Module, embed_tokens: Any) -> nn.Module:
        if not isinstance(embed_tokens.quant_method, TableMethod):
            sharding.refuse_table(self.entry)
        for suffix in self.entry.parts:
            setattr(layer, f"weight{suffix}", getattr(embed_tokens, f"weight{suffix}"))
        return layer
