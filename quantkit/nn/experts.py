"""Run a mixture's stacked expert matrices packed."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from quantkit import layout_cpu, ops
from quantkit.checkpoint.manifest import FORMAT_NAME
from quantkit.nn.views import DenseView, ViewedLayer
from quantkit.weight import QuantizedWeight


class PackedExperts(ViewedLayer):
    """Takes the place of an [E, N, K] or [E, K, N] parameter, and passes for it.

    So an experts module with a forward of its own, such as Llama 4's, needs no code here.
    """

    def __init__(self, weight: QuantizedWeight, dtype: torch.dtype, transposed: bool) -> None:
        super().__init__()
        self._matrices: tuple[object, dict[int, QuantizedWeight]] = (None, {})
        self.hold(weight)
        self.stand_for(dtype, transposed)

    def forward(self, inputs: Sequence[Tensor], experts: Sequence[int]) -> list[Tensor]:
        """Each input through its own expert."""
        stack = self.packed()
        if stack.scales.is_cpu and layout_cpu.int4_block():
            stack.lay_out_for_cpu()  # the views below only borrow, so they could not
        version = (stack, stack.storage.data_ptr(), stack.scales.data_ptr())
        if self._matrices[0] != version:
            self._matrices = version, {}
        matrices = self._matrices[1]
        matrices |= {e: stack.expert(e) for e in experts if e not in matrices}
        return [ops.linear(x, matrices[e]) for x, e in zip(inputs, experts, strict=True)]

    def product(self, x: Tensor, expert: int | None) -> Tensor:
        products: list[Tensor] = self([x], [expert])
        return products[0]

    def let_go(self) -> None:
        super().let_go()
        self._matrices = None, {}

    def __getattr__(self, name: str) -> Any:
        is_of_tensors = hasattr(Tensor, name) and not name.startswith("_")
        return getattr(self._view(), name) if is_of_tensors else super().__getattr__(name)

    def __getitem__(self, index: Any) -> Tensor:
        return self._view()[index]

    def __rmatmul__(self, x: Tensor) -> Tensor:
        return x @ self._view()

    @classmethod
    def __torch_function__(
        cls: type[Self], func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, cls._view, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _view(self) -> DenseView:
        return DenseView(self, None, self.transposed)


def pack_experts(owner: nn.Module, name: str, weight: QuantizedWeight, transposed: bool) -> None:
    dtype = getattr(owner, name).dtype
    delattr(owner, name)
    owner.add_module(name, PackedExperts(weight, dtype, transposed))
    vars(owner)["_is_hf_initialized"] = True
    if hasattr(owner, "has_gate") and hasattr(owner, "is_transposed"):
        # A config of its own, so that no other layer's choice of implementation changes.
        config: Any = copy.deepcopy(owner.config)
        config._experts_implementation = FORMAT_NAME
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
        rows = self._apply_gate(project("gate_up_proj", rows))
    else:
        rows = self.act_fn(project("up_proj", rows))
    rows = project("down_proj", rows)
    if getattr(self, "has_post_expert_norm", False):
        rows = self._apply_post_expert_norm(rows, ids)
    # Put back and summed, since index_add_ would add in no fixed order on a GPU.
    slots = rows.new_zeros(tokens * top_k, rows.shape[1]).index_copy(0, order, rows)
    return (slots.view(tokens, top_k, -1) * top_k_weights[..., None]).sum(1).to(hidden.dtype)


ALL_EXPERTS_FUNCTIONS.register(FORMAT_NAME, _run_experts)
