"""A packed weight that passes for the dense one, for model code that computes with it directly."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from quantkit import compat, ops
from quantkit.errors import QuantkitError, warn_once

if TYPE_CHECKING:
    from quantkit.nn.layers import PackedLayer

_PRODUCTS = (torch.matmul, torch.mm, torch.bmm, Tensor.matmul, Tensor.__matmul__)
_SWAPS = (Tensor.t, Tensor.T.__get__, Tensor.mT.__get__)  # type: ignore[attr-defined]
_TRANSPOSES = (torch.transpose, Tensor.transpose)
_ALIASES = (Tensor.detach, Tensor.data.__get__)  # type: ignore[attr-defined]


class DenseView(Tensor):
    """Has the dense weight's shape, dtype and device, but no data.

    Products run on the packed weight. Any other use dequantizes it, and says so.
    """

    layer: "PackedLayer"
    expert: int | None
    transposed: bool

    def __new__(cls, layer: "PackedLayer", expert: int | None, transposed: bool) -> Self:
        *stack, n, k = layer.logical_shape
        shape = (*(stack if expert is None else ()), *((k, n) if transposed else (n, k)))
        device = layer.weight_scale.device
        view: Self = compat.parameter_without_data(cls, shape, layer.dense_dtype, device)
        view.layer, view.expert, view.transposed = layer, expert, transposed
        return view

    def after(self, x: Tensor) -> Tensor:
        """x times the transpose of each [N, K] matrix."""
        return self.layer.product(x, self.expert)

    def swapped(self) -> "DenseView":
        return DenseView(self.layer, self.expert, not self.transposed)

    def dense(self) -> Tensor:
        weight = self.layer.packed()
        weight = weight if self.expert is None else weight.expert(self.expert)
        dense = ops.dequantize(weight, self.dtype)
        return dense.mT if self.transposed else dense

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        with compat.without_subclass_functions():
            result = _on_packed(func, *args, **kwargs or {})
            return func(*args, **kwargs or {}) if result is None else result

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if compat.schema_of(func).is_mutable and isinstance(args[0], DenseView):
            raise QuantkitError(f"{func} would change a packed weight; keep its layer dense")
        warn_once(f"dequantizing a weight for each call of {func}, which has no packed kernel")
        args, kwargs = compat.tree_map_only(DenseView, DenseView.dense, (args, kwargs or {}))
        return func(*args, **kwargs)


def _on_packed(func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Tensor | None:
    """The result, if it needs no dense weight."""
    match args:
        case (Tensor() as x, DenseView(ndim=2, transposed=False) as w, *rest) if func is F.linear:
            bias = rest[0] if rest else kwargs.get("bias")
            return w.after(x) if bias is None else w.after(x) + bias
        case _ if kwargs:
            return None
        case (Tensor() as x, DenseView(transposed=True) as w) if func in _PRODUCTS:
            return w.after(x) if w.ndim == 2 or (x.ndim == 3 and len(x) == len(w)) else None
        case (DenseView(ndim=2, transposed=False) as w, Tensor() as x) if func in _PRODUCTS:
            return w.after(x) if x.ndim == 1 else w.after(x.mT).mT
        case (DenseView() as w,) if func in _ALIASES:  # so that a write through one is refused too
            return w
        case (DenseView() as w,) if func in _SWAPS and (w.ndim == 2 or func == _SWAPS[-1]):
            return w.swapped()
        case (DenseView() as w, int(a), int(b)) if func in _TRANSPOSES:
            return w.swapped() if {a % w.ndim, b % w.ndim} == {w.ndim - 2, w.ndim - 1} else None
        case (DenseView(ndim=3) as w, int() | Tensor(ndim=0) as e) if func is Tensor.__getitem__:
            return DenseView(w.layer, range(len(w))[int(e)], w.transposed)
    return None
