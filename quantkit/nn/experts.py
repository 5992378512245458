"""Run a mixture's stacked expert matrices packed."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from quantkit import ops
from quantkit.compat import tree_map_only
from quantkit.nn.layers import PackedLayer
from quantkit.weight import QuantizedWeight


class PackedExperts(PackedLayer):
    """Takes the place of an [E, N, K] or [E, K, N] parameter, and passes for it.

    So an experts module with a forward of its own, such as Llama 4's, needs no code here.
    """

    def __init__(self, weight: QuantizedWeight, dtype: torch.dtype, transposed: bool) -> None:
        super().__init__()
        self.hold(weight, dtype, transposed)
        self.settle()

    def forward(self, inputs: Sequence[Tensor], experts: Sequence[int]) -> list[Tensor]:
        """Each input through its own expert."""
        stack = self.packed()
        return [ops.linear(x, stack.expert(e)) for x, e in zip(inputs, experts, strict=True)]

    def product(self, x: Tensor, expert: int | None) -> Tensor:
        products: list[Tensor] = self([x], [expert])
        return products[0]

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
