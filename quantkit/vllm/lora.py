"""Packed experts as one of vLLM's modular kernels, the only kind that it puts LoRA adapters on."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.fused_moe import modular_kernel
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_make_prepare_finalize
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP

from quantkit.vllm.weights import Experts, local_ids


def adaptable_kernel(moe: Any, experts: Callable[[], Experts]) -> Any:
    around = maybe_make_prepare_finalize(
        moe, FUSED_MOE_UNQUANTIZED_CONFIG, allow_new_interface=True
    )
    return modular_kernel.FusedMoEKernel(around, _AdaptedExperts(moe, experts))


class _AdaptedExperts(LoRAExpertsMixin, modular_kernel.FusedMoEExpertsModular):
    def __init__(self, moe: Any, experts: Callable[[], Experts]) -> None:
        super().__init__(moe, FUSED_MOE_UNQUANTIZED_CONFIG)
        self._experts = experts

    @staticmethod
    def activation_format() -> Any:
        return modular_kernel.FusedMoEActivationFormat.Standard

    # vLLM asks these only when it chooses among kernels of its own.
    _supports_current_device = _supports_no_act_and_mul = _supports_quant_scheme = None
    _supports_activation = _supports_parallel_config = None

    def workspace_shapes(self, m: int, n: int, k: int, *rest: Any) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (m, k)

    def moe_problem_size(self, x: Tensor, w1: Tensor, w2: Tensor, ids: Tensor) -> tuple[int, ...]:
        count, n, k = self._experts().gate_up.shape
        return count, len(x), n, k, ids.shape[1]

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        **unused: Any,
    ) -> None:
        experts, x, context = self._experts(), hidden_states, self._lora_context
        ids = local_ids(topk_ids, expert_map)
        # Of the weights, vLLM's kernels want only the shapes, to choose their tiles by.
        w1, w2 = (x.new_empty(w.shape, device="meta") for w in (experts.gate_up, experts.down))
        shared = dict(topk_weights=topk_weights, w1=w1, w2=w2)
        sizes = dict(num_tokens=len(x), top_k_num=ids.shape[1])
        both = experts.project_up(x, ids)
        order = self.apply_w13_lora(
            context, y=both, x=x, topk_ids=topk_ids, expert_map=expert_map, **shared, **sizes
        )
        hidden = experts.gate(both)
        results = experts.project_down(hidden, ids, topk_weights)
        self.apply_w2_lora(
            context,
            y=results,
            x=hidden.flatten(0, 1),
            sorted_token_ids_lora=order[0],
            expert_ids_lora=order[1],
            num_tokens_post_padded_lora=order[2],
            token_lora_mapping=order[3],
            **shared,
            **sizes,
        )
        output.copy_(results.sum(1))
