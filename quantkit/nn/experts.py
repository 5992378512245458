"""Run a mixture's stacked expert matrices packed."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from quantkit.compat import tree_map_only
from quantkit.nn.layers import PackedLayer
from quantkit.ops.moe.op import expert_linear
from quantkit.weight import QuantizedWeight


class PackedExperts(PackedLayer):
    """Takes the place of an [E, N, K] or [E, K, N] parameter, and passes for it.

    So an experts module with a forward of its own, such as Llama 4's, needs no code here.
    """

    def __init__(self, weight: QuantizedWeight, dtype: torch.dtype, transposed: bool) -> None:
        super().__init__()
        self.hold(weight, dtype, transposed)

    def forward(self, x: Tensor, ids: Tensor, bias: Tensor | None = None) -> Tensor:
        return expert_linear(x, self.packed(), ids, bias)

    def product(self, x: Tensor, expert: int | None) -> Tensor:
        """Through one expert or, for x [E, ., K], each through its own."""
        rows = x.reshape(-1, x.shape[-1])
        if expert is not None:
            ids = torch.full((len(rows),), expert, device=x.device)
        else:
            ids = torch.arange(len(x), device=x.device)[:, None].expand(x.shape[:2]).flatten()
            if not (torch.is_grad_enabled() and x.requires_grad):
                # Some models route by zeroing a token for the other experts, which then add zeros.
                ids = torch.where(rows.any(-1), ids, -1)
        y: Tensor = self(rows, ids[:, None])
        return y.view(*x.shape[:-1], y.shape[-1])

    def __getattr__(self, name: str) -> Any:
        is_of_tensors = hasattr(Tensor, name) and not name.startswith("_")
        return getattr(self.dense_view(), name) if is_of_tensors else super().__getattr__(name)

    def __getitem__(self, index: Any) -> Tensor:
        return self.dense_view()[index]

    def __rmatmul__(self, x: Tensor) -> Tensor:
        return x @ self.dense_view()

    @classmethod
    def __torch_function__(
        cls: type[Self], func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, cls.dense_view, (args, kwargs or {}))
        return func(*args, **kwargs)
