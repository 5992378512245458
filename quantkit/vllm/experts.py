"""Packed experts, as one of vLLM's quantization methods."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase

from quantkit.checkpoint.manifest import PackedEntry
from quantkit.ops.moe.gate import Gate
from quantkit.vllm import sharding, weights
from quantkit.vllm.weights import Experts, Share

# By vLLM's name of the activation.
_GATES = {name: Gate(name) for name in ("silu", "gelu", "gelu_tanh")}
_GATES["swigluoai"] = Gate("silu", interleaved=True, limit=7.0, alpha=1.702, up_offset=1.0)


class ExpertsMethod(FusedMoEMethodBase):
    def __init__(self, moe: Any, gate_up: PackedEntry, down: PackedEntry) -> None:
        super().__init__(moe)
        self.entries = gate_up, down
        self.most_tokens = get_current_vllm_config().scheduler_config.max_num_batched_tokens
        self._awaited: set[str] = set()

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
        gate = _GATES.get(self.moe.activation.value)
        settings = layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta
        if not gate or layer.apply_router_weight_on_input or any(settings):
            why = f"its experts are not plain gated ones with {' or '.join(_GATES)}"
            sharding.refuse(gate_up, why, "--set '*.experts.*=dense'")
        self.gate, self.dtype = gate, params_dtype
        sharding.check_channels(gate_up, [width])
        sharding.check_inputs(down, width)
        load = partial(self._load, layer)
        shapes = (num_experts, 2 * width, hidden_size), (num_experts, hidden_size, width)
        self.gate_up = Share.create(layer, "w13_weight", gate_up, shapes[0], load)
        self.down = Share.create(layer, "w2_weight", down, shapes[1], load)
        for name, shape in zip(("w13_bias", "w2_bias"), shapes, strict=True):
            if self.moe.has_bias:
                bias = nn.Parameter(torch.zeros(shape[:2], dtype=params_dtype), False)
                vars(bias).update(attributes)
                layer.register_parameter(name, bias)
        self._awaited = set(self.transposed_loaders(layer))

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
            is_half = shard_id in ("w1", "w3")
            stack = loaded_weight.chunk(2, 1)[shard_id == "w3"] if is_half else loaded_weight
            experts = dict(enumerate(stack))
        places = {
            number: layer.expert_map_manager.map_global_to_local(number) for number in experts
        }
        for number, place in places.items():
            if place >= 0:
                weights.load_expert(param, experts[number], shard_id, place, self.moe.tp_rank)
        return any(place >= 0 for place in places.values())

    def transposed_loaders(self, layer: Any) -> dict[str, Callable[[Tensor], None]]:
        """By each tensor's name in the checkpoint, for stacks that were [E, K, N] when dense."""

        def load(name: str, param: str, shards: tuple[str, ...], stack: Tensor) -> None:
            for shard in shards:
                self._load(layer, getattr(layer, param), stack, name, shard, 0)
            self._awaited.discard(name)

        halves = ("w13",) if self.gate.interleaved else ("w1", "w3")
        sides = zip(self.entries, (self.gate_up, self.down), (halves, ("w2",)), strict=True)
        return {
            entry.name + part: partial(load, entry.name + part, share.name + part, shards)
            for entry, share, shards in sides
            if entry.packing.transposed
            for part in entry.parts
        }

    def get_fused_moe_quant_config(self, layer: nn.Module) -> None:
        return None

    def of(self, layer: Any) -> Experts:
        biases = (getattr(layer, name, None) for name in ("w13_bias", "w2_bias"))
        return Experts(self.gate_up.of(layer), self.down.of(layer), self.gate, *biases)

    def process_weights_after_loading(self, layer: Any) -> None:
        if self._awaited:
            why = f"its code for this model did not hand over {min(self._awaited)}"
            sharding.refuse(self.entries[0], why, "--set '*.experts.*=dense'")
        top_k, adapted = self.moe.experts_per_token, self.moe.is_lora_enabled
        weights.warm_up_experts(self.of(layer), self.dtype, top_k, self.most_tokens, adapted)
        if adapted and self.moe_kernel is None:  # type: ignore[has-type]
            from quantkit.vllm.lora import adaptable_kernel

            self.moe_kernel = adaptable_kernel(self.moe, partial(self.of, layer))

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared_experts: Any
    ) -> Tensor:
        """vLLM runs any shared experts itself."""
        return self.of(layer).run(x, weights.local_ids(topk_ids, layer.expert_map), topk_weights)
