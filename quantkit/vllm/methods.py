"""Packed linear layers, embeddings, heads and experts, as vLLM's quantization methods."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.distributed import get_pp_group
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.models.utils import WeightsMapper

from quantkit import ops
from quantkit.checkpoint.manifest import SCALE, ZERO, PackedEntry, is_packed
from quantkit.vllm import sharding, weights
from quantkit.vllm.sharding import Entries
from quantkit.vllm.weights import Share

_GATED_ACTIVATIONS = "silu", "gelu", "gelu_tanh"


def method_for(
    layer: Any, prefix: str, entries: Entries, joined: Mapping[str, Sequence[str]]
) -> Any:
    if isinstance(layer, LinearBase):
        entry = sharding.find_linear(entries, prefix, joined)
        return LinearMethod(entry) if entry else UnquantizedLinearMethod()
    if isinstance(layer, VocabParallelEmbedding):
        shape = layer.org_vocab_size, layer.embedding_dim
        is_head = isinstance(layer, ParallelLMHead)
        if entry := sharding.find_table(entries, prefix, shape, is_head):
            return TableMethod(entry, is_head)
    if isinstance(layer, RoutedExperts) and (pair := sharding.find_experts(entries, prefix)):
        return ExpertsMethod(layer.moe_config, *pair)
    return None


def refuse_packed_embeddings(entries: Entries) -> None:
    """For a model that built none. Only the first rank of a pipeline has to."""
    for entry in filter(is_packed, entries.values()):
        if entry.role == "embedding" and get_pp_group().is_first_rank:
            _refuse_table(entry)


def companion_mapper() -> Any:
    """vLLM renames these stacks of experts by a suffix, which their scales do not share."""
    stacks = {"input_linear": "gate_up_proj", "output_linear": "down_proj"}
    return WeightsMapper(
        orig_to_new_suffix={
            f"moe.{old}.weight{part}": f"moe.experts.{new}{part}"
            for old, new in stacks.items()
            for part in (SCALE, ZERO)
        }
    )


def _refuse_table(entry: PackedEntry) -> None:
    sharding.refuse(entry, "its code for this model builds dense embeddings", "no --embeddings")


def _captured_batch_sizes() -> list[int]:
    return list(get_current_vllm_config().compilation_config.cudagraph_capture_sizes or ())


class LinearMethod(LinearMethodBase):
    def __init__(self, entry: PackedEntry) -> None:
        self.entry, self.batch_sizes = entry, _captured_batch_sizes()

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

    def _loader(self, layer: Any, attributes: dict[str, Any]) -> Any:
        return attributes["weight_loader"]

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        weight = self.share.of(layer)
        weights.warm_up(
            (self.share, weight.dtype, self.dtype, weight.device),
            self.batch_sizes,
            lambda m: ops.linear(
                weight.scales.new_zeros(m, weight.shape[1], dtype=self.dtype), weight
            ),
        )

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return ops.linear(x, self.share.of(layer), bias)


class TableMethod(LinearMethod):
    """An embedding or a head. Ranks share its vocabulary."""

    def __init__(self, entry: PackedEntry, is_head: bool) -> None:
        super().__init__(entry)
        self.is_head = is_head

    def _loader(self, layer: Any, attributes: dict[str, Any]) -> Any:
        if self.entry.packing.ordered:
            why = "a head cannot have an activation order"
            sharding.refuse(self.entry, why, sharding.keep_dense(self.entry))
        return partial(weights.load_table, layer.shard_indices.org_vocab_start_index)

    def embedding(self, layer: nn.Module, ids: Tensor) -> Tensor:
        return self.share.of(layer).lookup(ids, self.dtype)

    def tie_weights(self, layer: nn.Module, embed_tokens: Any) -> nn.Module:
        if not isinstance(embed_tokens.quant_method, TableMethod):
            _refuse_table(self.entry)
        for suffix in self.entry.parts:
            setattr(layer, f"weight{suffix}", getattr(embed_tokens, f"weight{suffix}"))
        return layer


class ExpertsMethod(FusedMoEMethodBase):
    def __init__(self, moe: Any, gate_up: PackedEntry, down: PackedEntry) -> None:
        super().__init__(moe)
        self.entries, self.batch_sizes = (gate_up, down), _captured_batch_sizes()

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        (gate_up, down), width = self.entries, intermediate_size_per_partition
        self.activation, self.dtype = self.moe.activation.value, params_dtype
        is_plain = not (
            self.moe.has_bias or layer.apply_router_weight_on_input or layer.swiglu_limit
        )
        if not is_plain or self.activation not in _GATED_ACTIVATIONS:
            why = f"its experts are not plain gated ones with {' or '.join(_GATED_ACTIVATIONS)}"
            sharding.refuse(gate_up, why, "--set '*.experts.*=dense'")
        sharding.check_channels(gate_up, [width])
        sharding.check_inputs(down, width)
        load = partial(self._load, layer)
        shapes = (num_experts, 2 * width, hidden_size), (num_experts, hidden_size, width)
        self.gate_up = Share.create(layer, "w13_weight", gate_up, shapes[0], load)
        self.down = Share.create(layer, "w2_weight", down, shapes[1], load)

    def _load(
        self,
        layer: Any,
        param: Tensor,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> bool:
        experts = {expert_id: loaded_weight}
        if loaded_weight.ndim == param.ndim:  # vLLM takes apart only stacks of three dimensions
            stack = (
                loaded_weight if shard_id == "w2" else loaded_weight.chunk(2, 1)[shard_id == "w3"]
            )
            experts = dict(enumerate(stack))
        places = {
            number: layer.expert_map_manager.map_global_to_local(number) for number in experts
        }
        for number, place in places.items():
            if place >= 0:
                weights.load_expert(param, experts[number], shard_id, place, self.moe.tp_rank)
        return any(place >= 0 for place in places.values())

    def get_fused_moe_quant_config(self, layer: nn.Module) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        scales, top_k = layer.w2_weight_scale, self.moe.experts_per_token

        def run(m: int) -> None:
            x = scales.new_zeros(m, self.down.shape[1], dtype=self.dtype)
            ids = scales.new_zeros(m, top_k, dtype=torch.int32)
            self.apply(layer, x, ids.float(), ids)

        kind = self.gate_up, self.down, scales.dtype, self.dtype, scales.device
        weights.warm_up(kind, self.batch_sizes, run)

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared_experts: Any
    ) -> Tensor:
        """vLLM runs any shared experts itself."""
        pair = self.gate_up.of(layer), self.down.of(layer)
        routing = topk_ids, topk_weights
        return weights.run_experts(x, *pair, *routing, self.activation, layer.expert_map)
