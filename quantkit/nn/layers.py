"""Layers whose weight stays packed."""

import weakref
from collections.abc import Callable
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor, nn

from quantkit import ops
from quantkit.nn.readers import wants_dense
from quantkit.nn.views import DenseView
from quantkit.ops.dispatch import is_plain_inference
from quantkit.ops.linear import cpu
from quantkit.schemes import Scheme
from quantkit.weight import QuantizedWeight


class PackedLayer(nn.Module):
    """Owns a packed weight as the parameters `weight`, `weight_scale`, `_zero` and `_order`.

    Those are the checkpoint's own names, so transformers loads, ties and places them like any
    others. A model's own code finds a DenseView in their place.
    """

    weight_scale: Tensor
    origin: tuple[torch.dtype, str, dict[str, float]]  # the source's dtype, method and record
    scheme: Scheme
    logical_shape: torch.Size
    dense_dtype: torch.dtype  # it follows `.to(dtype)`, which the scales do not
    transposed: bool  # the dense weight was [K, N]
    _packed: QuantizedWeight
    exposed = False  # `weight` is the dense view outside the model's code too
    offloaded = False
    compute: str | None = None  # as in `ops.linear`
    takes_cpu_shortcut = False  # `cpu.decode_step`, which may round to bfloat16

    def hold(self, weight: QuantizedWeight, dense_dtype: torch.dtype, transposed: bool) -> None:
        """Take the tensors of `as_parameters(...)`. Layers that hold one weight are tied."""
        self.scheme, self.logical_shape, self._packed = weight.scheme, weight.shape, weight
        self.dense_dtype, self.transposed = dense_dtype, transposed
        self._parameters = _Parameters(self)
        parts = weight.storage, weight.scales, weight.zeros, weight.order
        self._parameters.update(zip(_PARTS, parts, strict=True))

    @property
    def weight(self) -> Any:
        if torch.compiler.is_dynamo_compiling() or wants_dense(self.exposed):
            return self.dense_view()
        return self._parameters["weight"]

    def dense_view(self) -> Tensor:
        if not torch.compiler.is_dynamo_compiling():
            return DenseView(self, None, self.transposed)
        dense = ops.dequantize(self.packed(), self.dense_dtype)  # dropped if only looked at
        return dense.mT if self.transposed else dense

    def product(self, x: Tensor, expert: int | None) -> Tensor:
        return ops.linear(x, self.packed(), compute=self.compute)

    def packed(self) -> QuantizedWeight:
        """The weight, built on this module's Parameters and rebuilt only if one is replaced."""
        # Loaders write to `_parameters` directly, so identity is the only sure sign of a change.
        held: Any = self._parameters
        cached = self._packed
        if (
            cached.storage is held["weight"]
            and cached.scales is held["weight_scale"]
            and cached.zeros is held["weight_zero"]
            and cached.order is held["weight_order"]
        ):
            return cached
        codes, scales, zeros, order = (held[name] for name in _PARTS)
        weight = QuantizedWeight(codes, scales, zeros, self.logical_shape, self.scheme, order)
        # Tensors lent for one call, by an offloader or a tracer, must not outlive it.
        if type(codes) is nn.Parameter and not self.offloaded:
            self._packed = weight
        return weight

    def settle(self) -> None:
        """Give the codes the layout that their device reads. Running never changes it."""
        if not self.offloaded:
            self.packed().lay_out_for_device()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Let `.to(...)` move the scales but never round them: it sees them as bytes."""

        def spare_scales(tensor: Tensor) -> Tensor:
            if tensor is self.weight_scale:
                return fn(tensor.view(torch.uint8)).view(tensor.dtype)
            return fn(tensor)

        like = fn(self.weight_scale.new_empty(0, dtype=self.dense_dtype))
        self.dense_dtype = like.dtype
        if not like.is_cpu:
            self.packed().restore_layout()
        super()._apply(spare_scales, recurse)  # type: ignore[no-untyped-call]
        self.settle()
        return self

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        if not keep_vars:  # in the stored layout, never the CPU kernels'
            state[prefix + "weight"] = self.packed().qweight.detach()

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        if getattr(state.get(prefix + "weight"), "shape", None) == self.packed().stored_shape:
            self.packed().restore_layout()
        super()._load_from_state_dict(state, prefix, *args)
        self.settle()

    def __getstate__(self) -> Any:
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        return state | {"_parameters": dict(dict.items(self._parameters))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._parameters = _Parameters(self)
        self.settle()

    def extra_repr(self) -> str:
        return f"{list(self.logical_shape)}, {self.scheme.name}"


_PARTS = "weight", "weight_scale", "weight_zero", "weight_order"


class _Parameters(dict[str, Any]):
    """`parameters()` lists these, so that a model's code finds the dense layer's there too."""

    def __init__(self, layer: PackedLayer) -> None:
        super().__init__(dict.items(layer._parameters))
        self._layer = weakref.ref(layer)

    def items(self) -> Any:
        if torch.compiler.is_compiling() or not wants_dense(False) or not (layer := self._layer()):
            return super().items()
        return [("weight", layer.dense_view()), ("bias", self.get("bias"))]


class PackedLinear(PackedLayer, nn.Linear):  # type: ignore[override]
    """Stands for nn.Linear and for transformers' Conv1D. Being a Linear lets PEFT wrap it."""

    def hold(self, weight: QuantizedWeight, dense_dtype: torch.dtype, transposed: bool) -> None:
        super().hold(weight, dense_dtype, transposed)
        self.out_features, self.in_features = weight.shape

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.packed(), self._parameters["bias"]
        is_plain = self.takes_cpu_shortcut and input.is_cpu and is_plain_inference(input)
        if is_plain and cpu.takes_decode_step(input, weight):
            return cpu.decode_step(input, weight, bias)
        return ops.linear(input, weight, bias, compute=self.compute)


class PackedEmbedding(PackedLayer, nn.Embedding):  # type: ignore[override]
    """Its rows come out in the model's dtype, which need not be the scales'.

    transformers takes the first float parameter for the dtype of the whole model. So an empty one,
    `like`, precedes the scales.
    """

    def hold(self, weight: QuantizedWeight, dense_dtype: torch.dtype, transposed: bool) -> None:
        device = "cpu" if weight.device.type == "meta" else weight.device  # it is never loaded
        self.like = nn.Parameter(torch.empty(0, dtype=dense_dtype, device=device), False)
        super().hold(weight, dense_dtype, transposed)

    def forward(self, input: Tensor) -> Tensor:
        rows = self.num_embeddings
        # On a GPU, looking would mean waiting. There, a bad id gives a row of NaN.
        checks = input.is_cpu and not torch.compiler.is_compiling()
        if checks and ((input < 0) | (input >= rows)).any():
            raise IndexError(f"an id is outside the embedding's {rows} rows")
        return ops.ragged_embed(input, self.packed(), dtype=self.like.dtype)

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        del state[prefix + "like"]

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        super()._load_from_state_dict({**state, prefix + "like": self.like}, prefix, *args)


class ExposedLinear(PackedLayer):
    """Goes in front of a layer's own class, whose forward then runs on the dense view."""

    exposed = True


@cache
def _packed_class(original: type) -> Any:
    """For a layer with code of its own. An embedding's finds ours as `super().forward`."""
    is_table = issubclass(original, nn.Embedding)
    bases = (original, PackedEmbedding) if is_table else (ExposedLinear, original)

    def reduce(layer: PackedLayer, protocol: object) -> tuple[Any, ...]:
        return _blank, (original,), layer.__getstate__()

    return type(f"Packed{original.__name__}", bases, {"__reduce_ex__": reduce})


def _blank(original: type) -> Any:
    return object.__new__(_packed_class(original))


def as_parameters(weight: QuantizedWeight) -> QuantizedWeight:
    """The same weight on frozen Parameters, which layers can share."""
    zeros, order = (
        None if t is None else nn.Parameter(t, False) for t in (weight.zeros, weight.order)
    )
    qweight, scales = nn.Parameter(weight.qweight, False), nn.Parameter(weight.scales, False)
    return QuantizedWeight(qweight, scales, zeros, weight.shape, weight.scheme, order)


def pack_layer(module: nn.Module, weight: QuantizedWeight, transposed: bool, exposed: bool) -> None:
    """Turn a Linear, Conv1D or Embedding into a packed layer.

    The object stays the same, so its bias, its hooks and every reference to it survive.
    """
    dtype = module.get_parameter("weight").dtype
    original: type = type(module)
    if isinstance(module, nn.Embedding):
        module.__class__ = PackedEmbedding if original is nn.Embedding else _packed_class(original)
    else:
        module.__class__ = _packed_class(original) if exposed else PackedLinear
    assert isinstance(module, PackedLayer)
    module.hold(weight, dtype, transposed)
    module.settle()
