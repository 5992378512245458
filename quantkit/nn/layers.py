"""Layers whose weight stays packed."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from quantkit import ops
from quantkit.scheme import Scheme
from quantkit.weight import QuantizedWeight


class PackedLayer(nn.Module):
    """Owns a packed weight as the parameters `weight`, `weight_scale`, `_zero` and `_order`.

    Those are the checkpoint's own names, so transformers loads, ties and places them like any
    others. Everything else reaches them through `packed`.
    """

    weight: Tensor
    weight_scale: Tensor
    weight_zero: Tensor | None
    weight_order: Tensor | None
    origin: tuple[torch.dtype, str, dict[str, float]]  # the source's dtype, method and record
    scheme: Scheme
    logical_shape: torch.Size
    _packed: QuantizedWeight
    offloaded = False

    def hold(self, weight: QuantizedWeight) -> None:
        """Take the tensors of `as_parameters(...)`. Layers that hold one weight are tied."""
        self.scheme, self.logical_shape, self._packed = weight.scheme, weight.shape, weight
        self.weight, self.weight_scale = weight.qweight, weight.scales
        self.register_parameter("weight_zero", None)
        self.register_parameter("weight_order", None)
        self.weight_zero, self.weight_order = weight.zeros, weight.order

    def packed(self) -> QuantizedWeight:
        """The weight, built on this module's Parameters and rebuilt only if one is replaced."""
        # Loaders write to `_parameters` directly, so identity is the only sure sign of a change.
        held, cached = self._parameters, self._packed
        if (
            cached.storage is not held["weight"]
            or cached.scales is not held["weight_scale"]
            or cached.zeros is not held["weight_zero"]
            or cached.order is not held["weight_order"]
        ):
            cached.restore_layout()
            parts: Any = held["weight"], held["weight_scale"], held["weight_zero"]
            cached = self._packed = QuantizedWeight(
                parts[0],
                parts[1],
                parts[2],
                self.logical_shape,
                self.scheme,
                held["weight_order"],
                borrowed=self.offloaded,
            )
        return cached

    def let_go(self) -> None:
        """Return to the stored layout, and drop whatever was built on replaced tensors."""
        self.packed().restore_layout()

    def mark_offloaded(self) -> None:
        """Its parameters are here only during a call: nothing may outlive one or reshape them."""
        self.offloaded = True
        self.register_forward_hook(_let_go)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Let `.to(...)` move the scales but never round them: it sees them as bytes."""

        def spare_scales(tensor: Tensor) -> Tensor:
            if tensor is self.weight_scale:
                return fn(tensor.view(torch.uint8)).view(tensor.dtype)
            return fn(tensor)

        self.let_go()
        super()._apply(spare_scales, recurse)  # type: ignore[no-untyped-call]
        self.let_go()
        return self

    # Whatever leaves the layer or enters it is in the stored layout, never the CPU kernels'.

    def _save_to_state_dict(self, *args: Any) -> None:
        self.let_go()
        super()._save_to_state_dict(*args)

    def _load_from_state_dict(self, *args: Any) -> None:
        self.let_go()
        super()._load_from_state_dict(*args)

    def __getstate__(self) -> Any:
        self.let_go()
        return super().__getstate__()  # type: ignore[no-untyped-call]

    def extra_repr(self) -> str:
        return f"{list(self.logical_shape)}, {self.scheme.name}"


def _let_go(layer: PackedLayer, *_: object) -> None:
    layer.let_go()


class PackedLinear(PackedLayer, nn.Linear):
    """Stands for nn.Linear and for transformers' Conv1D. Being a Linear lets PEFT wrap it."""

    def hold(self, weight: QuantizedWeight) -> None:
        super().hold(weight)
        self.out_features, self.in_features = weight.shape

    def forward(self, input: Tensor) -> Tensor:
        return ops.linear(input, self.packed(), self._parameters["bias"])


class PackedEmbedding(PackedLayer, nn.Embedding):
    """Its rows come out in the model's dtype, which need not be the scales'.

    An empty parameter, `like`, carries that dtype. It follows `.to(dtype)`, and it precedes the
    scales because transformers takes the first float parameter for the dtype of the whole model.
    """

    def hold(self, weight: QuantizedWeight) -> None:
        if "like" not in self._parameters:
            device = "cpu" if weight.device.type == "meta" else weight.device  # it is never loaded
            self.like = nn.Parameter(torch.empty(0, dtype=self.weight.dtype, device=device), False)
        super().hold(weight)

    def forward(self, input: Tensor) -> Tensor:
        rows = self.num_embeddings
        # On a GPU, looking would mean waiting. There, a bad id gives a row of NaN.
        checks = input.is_cpu and not torch.compiler.is_compiling()
        if checks and ((input < 0) | (input >= rows)).any():
            raise IndexError(f"an id is outside the embedding's {rows} rows")
        return ops.ragged_embed(input, self.packed(), dtype=self.like.dtype)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        del destination[prefix + "like"]

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        state = {**state, prefix + "like": self.like}
        super()._load_from_state_dict(state, prefix, *args)


def as_parameters(weight: QuantizedWeight) -> QuantizedWeight:
    """The same weight on frozen Parameters, which layers can share."""
    zeros, order = (
        None if t is None else nn.Parameter(t, False) for t in (weight.zeros, weight.order)
    )
    qweight, scales = nn.Parameter(weight.qweight, False), nn.Parameter(weight.scales, False)
    return QuantizedWeight(qweight, scales, zeros, weight.shape, weight.scheme, order)


def pack_layer(module: nn.Module, weight: QuantizedWeight) -> None:
    """Turn a Linear, Conv1D or Embedding into a packed layer.

    The object stays the same, so its bias, its hooks and every reference to it survive.
    """
    module.__class__ = PackedEmbedding if isinstance(module, nn.Embedding) else PackedLinear
    assert isinstance(module, PackedLayer)
    module.hold(weight)
