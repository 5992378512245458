"""A packed weight that passes for the dense one, for model code that computes with it directly."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from quantkit import ops
from quantkit.errors import QuantkitError, warn_once
from quantkit.nn.layers import PackedLayer
from quantkit.weight import QuantizedWeight

_PRODUCTS = (torch.matmul, torch.mm, torch.bmm, Tensor.matmul, Tensor.__matmul__)
_SWAPS = (Tensor.t, Tensor.T.__get__, Tensor.mT.__get__)  # type: ignore[attr-defined]
_TRANSPOSES = (torch.transpose, Tensor.transpose)


class ViewedLayer(PackedLayer):
    """A layer that hands out a DenseView. The empty buffer `like` carries the model's dtype."""

    like: Tensor
    transposed: bool

    def stand_for(self, dtype: torch.dtype, transposed: bool) -> None:
        like = torch.empty(0, dtype=dtype, device=self.weight_scale.device)
        self.register_buffer("like", like, persistent=False)
        self.transposed = transposed

    def product(self, x: Tensor, expert: int | None) -> Tensor:
        return ops.linear(x, self.packed())


class DenseView(Tensor):
    """Has the dense weight's shape, dtype and device, but no data.

    Products run on the packed weight. Any other use dequantizes it, and says so.
    """

    layer: ViewedLayer
    expert: int | None
    transposed: bool

    def __new__(cls, layer: ViewedLayer, expert: int | None, transposed: bool) -> Self:
        *stack, n, k = layer.logical_shape
        shape = (*(stack if expert is None else ()), *((k, n) if transposed else (n, k)))
        like = layer.like
        view = Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)
        view.layer, view.expert, view.transposed = layer, expert, transposed
        return view

    def swapped(self) -> "DenseView":
        return DenseView(self.layer, self.expert, not self.transposed)

    def after(self, x: Tensor) -> Tensor:
        """x times the transpose of each [N, K] matrix."""
        if self.ndim == 2:
            return self.layer.product(x, self.expert)
        return torch.stack([self.layer.product(rows, e) for e, rows in enumerate(x)])

    def dense(self) -> Tensor:
        weight = self.layer.packed()
        weight = weight if self.expert is None else weight.expert(self.expert)
        dense = ops.dequantize(weight, self.dtype)
        return dense.mT if self.transposed else dense

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = _on_packed(func, *args, **kwargs or {})
            return func(*args, **kwargs or {}) if result is None else result

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func._schema.is_mutable and isinstance(args[0], DenseView):
            raise QuantkitError(f"{func} would change a packed weight; keep its layer dense")
        warn_once(f"dequantizing a weight for each call of {func}, which has no packed kernel")
        args, kwargs = tree_map_only(DenseView, DenseView.dense, (args, kwargs or {}))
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
        case (DenseView() as w,) if func in _SWAPS and (w.ndim == 2 or func == _SWAPS[-1]):
            return w.swapped()
        case (DenseView() as w, int(a), int(b)) if func in _TRANSPOSES:
            return w.swapped() if {a % w.ndim, b % w.ndim} == {w.ndim - 2, w.ndim - 1} else None
        case (DenseView(ndim=3) as w, int() | Tensor(ndim=0) as e) if func is Tensor.__getitem__:
            return DenseView(w.layer, range(len(w))[int(e)], w.transposed)
    return None


class ExposedLinear(ViewedLayer):
    """Goes in front of the class of a linear layer whose `.weight` is read.

    The reader is its owner, as in Mamba, or a forward of its own, as in Falcon.
    """

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        if "like" in self._buffers:
            return DenseView(self, None, self.transposed)
        return self.__getattr__("weight")  # type: ignore[return-value]

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _blank, type(self).__bases__[1:], self.__getstate__()


def expose_layer(layer: nn.Module, weight: QuantizedWeight, transposed: bool) -> Callable[[], None]:
    """Pack a layer. Loaders need the real `.weight`, so call the result once they are done."""
    dtype = layer.get_parameter("weight").dtype
    original: type = type(layer)
    layer.__class__ = _exposed_class(original)
    assert isinstance(layer, ExposedLinear)
    layer.hold(weight)
    return partial(layer.stand_for, dtype, transposed)


@cache
def _exposed_class(original: type) -> Any:
    return type(f"Packed{original.__name__}", (ExposedLinear, original), {})


def _blank(original: type) -> Any:
    return object.__new__(_exposed_class(original))
