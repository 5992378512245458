"""Layers whose weight stays packed."""

import weakref
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor, nn

from quantkit import ops
from quantkit.compat import leave_out_of_fsdp1
from quantkit.errors import QuantkitError
from quantkit.nn.views import DenseView
from quantkit.schemes import Scheme
from quantkit.weight import QuantizedWeight


class PackedLayer(nn.Module):
    """Owns a packed weight as the parameters `weight`, `weight_scale` and so on.

    Those are the checkpoint's own names, so transformers loads, ties and places them like any
    others. The attribute `weight` is a DenseView, since code that reads it was written for the
    dense layer.

    Models take their first parameter's dtype for their own. So the scales come first, and where
    those will not do, an empty parameter in the model's dtype, `like`, precedes them.
    """

    weight_scale: Tensor
    origin: tuple[torch.dtype, str, dict[str, float]]  # the source's dtype, method and record
    scheme: Scheme
    logical_shape: torch.Size
    dense_dtype: torch.dtype  # it follows `.to(dtype)`, which the scales do not
    transposed: bool  # the dense weight was [K, N]
    _packed: QuantizedWeight
    dense_class: type
    read_directly = False  # the model's code uses `weight` outside this layer's call
    offloaded = False
    is_table = False
    compute: str | None = None  # as in `ops.linear`

    def hold(self, weight: QuantizedWeight, dense_dtype: torch.dtype, transposed: bool) -> None:
        """Take the tensors of `as_parameters(...)`. Layers that hold one weight are tied."""
        self.scheme, self.logical_shape, self._packed = weight.scheme, weight.shape, weight
        self.dense_dtype, self.transposed = dense_dtype, transposed
        if self.is_table or weight.scheme.scale_fields:
            device = "cpu" if weight.device.type == "meta" else weight.device  # it is never loaded
            self.like = nn.Parameter(torch.empty(0, dtype=dense_dtype, device=device), False)
        held = {name: p for name, p in self._parameters.items() if name != "weight"}
        parts = weight.scales, weight.qweight, weight.zeros, weight.order, weight.tensor_scales
        self._parameters = _Parameters(held)
        for name, part in zip(_PARTS, parts, strict=True):
            self._parameters[name] = part

    @property
    def weight(self) -> Any:
        """The dense view, unless a loader, an offloader or a sharder has taken the codes away."""
        codes = self._parameters["weight"]
        if torch.compiler.is_dynamo_compiling() or not (codes is None or _is_away(codes)):
            return self.dense_view()
        return codes

    def dense_view(self) -> Tensor:
        if torch.compiler.is_dynamo_compiling():
            dense = ops.dequantize(self.packed(), self.dense_dtype)  # dropped if only looked at
            return dense.mT if self.transposed else dense
        codes: Any = self._parameters["weight"]
        key = id(codes), codes.device, self.dense_dtype, self.transposed, self.compute
        return _VIEWS.setdefault(key, DenseView(self, codes, None, self.transposed, codes.device))

    def codes_on(self, device: torch.device) -> Tensor:
        """For a tool that moves parameters one at a time."""
        if device.type == "meta":
            if self.read_directly:
                raise QuantkitError(f"{self} cannot be offloaded, as the model reads its .weight")
            self.offloaded, self._packed = True, self._packed.to("meta")
        codes: Any = self._parameters["weight"]
        return nn.Parameter(codes.to(device), False)

    def product(self, x: Tensor, expert: int | None) -> Tensor:
        return ops.linear(x, self.packed(), compute=self.compute)

    def packed(self) -> QuantizedWeight:
        """The weight, built on this module's Parameters and rebuilt only if one is replaced."""
        # Loaders write to `_parameters` directly, so identity is the only sure sign of a change.
        held: Any = self._parameters
        cached = self._packed
        if (
            cached.qweight is held["weight"]
            and cached.scales is held["weight_scale"]
            and cached.zeros is held["weight_zero"]
            and cached.order is held["weight_order"]
            and cached.tensor_scales is held["weight_tensor_scale"]
        ):
            return cached
        scales, codes, zeros, *others = (held[name] for name in _PARTS)
        weight = QuantizedWeight(codes, scales, zeros, self.logical_shape, self.scheme, *others)
        # Tensors lent for one call, by an offloader or a tracer, must not outlive it.
        if type(codes) is nn.Parameter and not self.offloaded:
            self._packed = weight
        return weight

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Let `.to(...)` move the scales but never round them: it sees them as bytes."""

        def spare_scales(tensor: Tensor) -> Tensor:
            if tensor is self.weight_scale or tensor is self._parameters["weight_tensor_scale"]:
                return fn(tensor.view(torch.uint8)).view(tensor.dtype)
            return fn(tensor)

        self.dense_dtype = fn(self.weight_scale.new_empty(0, dtype=self.dense_dtype)).dtype
        super()._apply(spare_scales, recurse)  # type: ignore[no-untyped-call]
        return self

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        """An offloader asks each layer for these, and would look for `like` in the state dict."""
        like = None if self.is_table else self._parameters.get("like")
        return (pair for pair in super().named_parameters(*args, **kwargs) if pair[1] is not like)

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        state.pop(prefix + "like", None)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        if "like" in self._parameters:
            state = {**state, prefix + "like": self.like}
        super()._load_from_state_dict(state, prefix, *args)

    def extra_repr(self) -> str:
        return f"{list(self.logical_shape)}, {self.scheme.name}"


_PARTS = "weight_scale", "weight", "weight_zero", "weight_order", "weight_tensor_scale"
# Tied layers give one object, as dense ones do.
_VIEWS: weakref.WeakValueDictionary[object, DenseView] = weakref.WeakValueDictionary()


def _is_away(codes: Tensor) -> bool:
    return codes.is_meta or hasattr(codes, "placements")  # as a DTensor has


class _Parameters(dict[str, Any]):
    """Tools tie, move and restore a parameter by assigning what they read from the attribute."""

    def __setitem__(self, name: str, value: Any) -> None:
        if isinstance(value, DenseView):
            has_moved = value.device != value.codes.device
            value = value.layer.codes_on(value.device) if has_moved else value.codes
        if name in (*_PARTS, "like") and type(value) is nn.Parameter:
            vars(value)["requires_grad_"] = _stay_frozen
            leave_out_of_fsdp1(value)
        super().__setitem__(name, value)


def _stay_frozen(requires_grad: bool = True) -> None:
    """Unfreezing a module passes over its codes and scales, which have no gradient."""


class PackedLinear(PackedLayer, nn.Linear):  # type: ignore[override]
    """Stands for nn.Linear and for transformers' Conv1D. Being a Linear lets PEFT wrap it."""

    def hold(self, weight: QuantizedWeight, dense_dtype: torch.dtype, transposed: bool) -> None:
        super().hold(weight, dense_dtype, transposed)
        self.out_features, self.in_features = weight.shape

    def forward(self, input: Tensor) -> Tensor:
        return ops.linear(input, self.packed(), self._parameters["bias"], compute=self.compute)


class PackedEmbedding(PackedLayer, nn.Embedding):  # type: ignore[override]
    """Its rows come out in the model's dtype, which need not be the scales'."""

    is_table = True

    def forward(self, input: Tensor) -> Tensor:
        rows = self.num_embeddings
        # On a GPU, looking would mean waiting. There, a bad id gives a row of NaN.
        checks = input.is_cpu and not torch.compiler.is_compiling()
        if checks and ((input < 0) | (input >= rows)).any():
            raise IndexError(f"an id is outside the embedding's {rows} rows")
        return ops.ragged_embed(input, self.packed(), dtype=self.like.dtype)


@cache
def _packed_class(original: type) -> Any:
    """For a layer with code of its own.

    A linear layer's runs on the dense view. An embedding's finds ours as `super().forward`.
    """
    is_table = issubclass(original, nn.Embedding)
    bases = (original, PackedEmbedding) if is_table else (PackedLayer, original)

    def reduce(layer: Any, protocol: object) -> tuple[Any, ...]:
        return _blank, (original,), layer.__getstate__()

    return type(f"Packed{original.__name__}", bases, {"__reduce_ex__": reduce})


def _blank(original: type) -> Any:
    return object.__new__(_packed_class(original))


def as_parameters(weight: QuantizedWeight) -> QuantizedWeight:
    """The same weight on frozen Parameters, which layers can share."""
    return weight.map_parts(lambda part: nn.Parameter(part, False))


def pack_layer(module: nn.Module, weight: QuantizedWeight, transposed: bool) -> None:
    """Turn a Linear, Conv1D or Embedding into a packed layer.

    The object stays the same, so its bias, its hooks and every reference to it survive.
    """
    dtype = module.get_parameter("weight").dtype
    original: type = type(module)
    if isinstance(module, nn.Embedding):
        module.__class__ = PackedEmbedding if original is nn.Embedding else _packed_class(original)
    else:
        is_plain = original is nn.Linear or not isinstance(module, nn.Linear)
        module.__class__ = PackedLinear if is_plain else _packed_class(original)
    assert isinstance(module, PackedLayer)
    module.dense_class = original
    module.hold(weight, dtype, transposed)


def unpack_layer(layer: PackedLayer) -> None:
    """Undo `pack_layer`, with the dequantized weight as a trainable parameter."""
    dense = ops.dequantize(layer.packed(), layer.dense_dtype)
    weight = nn.Parameter(dense.mT.contiguous() if layer.transposed else dense)
    others = {name: p for name, p in layer._parameters.items() if name not in (*_PARTS, "like")}
    del layer._packed
    layer.__class__, layer._parameters = layer.dense_class, {"weight": weight, **others}
