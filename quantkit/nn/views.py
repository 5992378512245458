"""A packed weight that passes for the dense one, for model code that computes with it directly."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from quantkit import compat, ops
from quantkit.errors import QuantkitError, warn_once
from quantkit.weight import QuantizedWeight

_PRODUCTS = (torch.matmul, torch.mm, torch.bmm, Tensor.matmul, Tensor.__matmul__)
_SWAPS = (Tensor.t, Tensor.T.__get__, Tensor.mT.__get__)  # type: ignore[attr-defined]
_TRANSPOSES = (torch.transpose, Tensor.transpose)
_ALIASES = (Tensor.detach, Tensor.data.__get__)  # type: ignore[attr-defined]
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_READ_ONLY = (
    "{} would change a packed weight, as PiSSA and merging do; keep its layer dense, or train on "
    "the original model"
)


class Layer(Protocol):
    """What a view needs of a packed layer."""

    logical_shape: torch.Size
    dense_dtype: torch.dtype

    def packed(self) -> QuantizedWeight: ...

    def product(self, x: Tensor, expert: int | None) -> Tensor: ...

    def codes_on(self, device: torch.device) -> Tensor: ...


class DenseView(Tensor):
    """Has the dense weight's shape, dtype and device, but no data.

    Products run on the packed weight. Any other use dequantizes it, and says so.
    """

    layer: Layer
    codes: Tensor  # the parameter that it stands for
    expert: int | None
    transposed: bool

    def __new__(
        cls, layer: Layer, codes: Tensor, expert: int | None, transposed: bool, device: torch.device
    ) -> Self:
        *stack, n, k = layer.logical_shape
        shape = (*(stack if expert is None else ()), *((k, n) if transposed else (n, k)))
        view: Self = compat.parameter_without_data(cls, shape, layer.dense_dtype, device)
        view.layer, view.codes, view.expert, view.transposed = layer, codes, expert, transposed
        return view

    def __getattr__(self, name: str) -> Any:
        """Libraries leave marks on parameters, such as that one is loaded."""
        if name not in vars(self.codes):
            raise AttributeError(name)
        return vars(self.codes)[name]

    def __repr__(self) -> str:  # type: ignore[override]
        return f"DenseView({list(self.shape)}, {self.dtype}, {self.device})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.dense().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.dense()

    def data_ptr(self) -> int:
        return self.codes.data_ptr()

    def after(self, x: Tensor) -> Tensor:
        """x times the transpose of each [N, K] matrix."""
        if self.device == self.codes.device or self.codes.is_meta:  # an offloader brings those in
            return self.layer.product(x, self.expert)
        return self.layer.product(x.to(self.codes.device), self.expert).to(self.device)

    def swapped(self) -> "DenseView":
        return DenseView(self.layer, self.codes, self.expert, not self.transposed, self.device)

    def dense(self) -> Tensor:
        weight = self.layer.packed()
        weight = weight if self.expert is None else weight.expert(self.expert)
        dense = ops.dequantize(weight, self.dtype).to(self.device)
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
            raise QuantkitError(_READ_ONLY.format(func))
        warn_once(f"dequantizing a weight for each call of {func}, which has no packed kernel")
        args, kwargs = compat.tree_map_only(DenseView, DenseView.dense, (args, kwargs or {}))
        return func(*args, **kwargs)


def _on_packed(func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Tensor | None:
    """The result, if it needs no dense weight."""
    match args:
        case (DenseView(), _) if func == _SET_DATA:
            raise QuantkitError(_READ_ONLY.format("setting .data"))
        case (DenseView() as w, str() | int() | torch.device() as place) if func is Tensor.to:
            if kwargs.keys() - {"non_blocking"}:
                return None
            device = torch.empty(0, device=place).device  # with its index
            return DenseView(w.layer, w.codes, w.expert, w.transposed, device)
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
            return DenseView(w.layer, w.codes, range(len(w))[int(e)], w.transposed, w.device)
    return None
