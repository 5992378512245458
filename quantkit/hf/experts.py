"""Run packed experts through transformers' common experts interface."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from quantkit.checkpoint.manifest import FORMAT_NAME
from quantkit.hf import compat
from quantkit.nn.experts import PackedExperts
from quantkit.weight import QuantizedWeight


def pack_experts(owner: nn.Module, name: str, weight: QuantizedWeight, transposed: bool) -> None:
    dtype = getattr(owner, name).dtype
    delattr(owner, name)
    owner.add_module(name, PackedExperts(weight, dtype, transposed))
    compat.mark_initialized(owner)
    if hasattr(owner, "has_gate") and hasattr(owner, "is_transposed"):
        # A config of its own, so that no other layer's choice of implementation changes.
        config: Any = copy.deepcopy(owner.config)
        compat.set_experts_implementation(config, FORMAT_NAME)
        vars(owner)["config"] = config


def _run_experts(self: Any, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """transformers' common experts interface, with one product per expert that has tokens."""
    tokens, top_k = top_k_index.shape
    ids, order = top_k_index.flatten().sort(stable=True)
    # The layer's one wait for the device. An id past the last expert means none.
    found, counts = torch.unique_consecutive(ids.cpu(), return_counts=True)
    real = found < self.down_proj.shape[0]
    experts, sizes = found[real].tolist(), counts[real].tolist()
    ids, order = ids[: sum(sizes)], order[: sum(sizes)]

    def project(name: str, rows: Tensor) -> Tensor:
        stack, inputs = getattr(self, name), torch.split(rows, sizes)
        if isinstance(stack, PackedExperts):
            outputs = stack(inputs, experts)
        else:  # kept dense by --set
            stack = stack.mT if self.is_transposed else stack
            outputs = [F.linear(x, stack[e]) for x, e in zip(inputs, experts, strict=True)]
        y = torch.cat(outputs)
        return y + getattr(self, f"{name}_bias")[ids] if self.has_bias else y

    if not experts:
        return torch.zeros_like(hidden)
    rows = hidden[order // top_k]
    if self.has_gate:
        rows = compat.apply_gate(self, project("gate_up_proj", rows))
    else:
        rows = self.act_fn(project("up_proj", rows))
    rows = project("down_proj", rows)
    if getattr(self, "has_post_expert_norm", False):
        rows = compat.apply_post_expert_norm(self, rows, ids)
    # Put back and summed, since index_add_ would add in no fixed order on a GPU.
    slots = rows.new_zeros(tokens * top_k, rows.shape[1]).index_copy(0, order, rows)
    return (slots.view(tokens, top_k, -1) * top_k_weights[..., None]).sum(1).to(hidden.dtype)


compat.ALL_EXPERTS_FUNCTIONS.register(FORMAT_NAME, _run_experts)
