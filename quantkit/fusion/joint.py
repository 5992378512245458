"""Packed layers that read the same input, as one weight and so one matmul."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from quantkit import layout
from quantkit.errors import warn_once
from quantkit.nn.layers import PackedLinear
from quantkit.weight import QuantizedWeight


class JointWeight:
    """The layers' parameters become views of it, so there is one copy and each still works."""

    def __init__(self, layers: Sequence[PackedLinear]) -> None:
        self.sizes = [layer.out_features for layer in layers]
        self.bias: Tensor | None = None
        with torch.inference_mode(layers[0].weight.is_inference()), torch.no_grad():
            self.weight = QuantizedWeight.cat([layer.packed() for layer in layers])
            if layers[0].bias is not None:
                self.bias = torch.cat([layer.bias for layer in layers])
            for name, joint in (
                ("weight", self.weight.qweight),
                ("weight_scale", self.weight.scales),
                ("weight_zero", self.weight.zeros),
                ("bias", self.bias),
            ):
                if joint is not None:
                    parts = [layer.get_parameter(name) for layer in layers]
                    views = torch.split(joint, [len(part) for part in parts])
                    for part, view in zip(parts, views, strict=True):
                        part.data = view

    @classmethod
    def of(cls, layers: Sequence[nn.Module]) -> "JointWeight | None":
        packed = [layer for layer in layers if isinstance(layer, PackedLinear)]
        if len(packed) == len(layers) and all(_alike(layer, packed[0]) for layer in packed):
            line = layout.channels_per_line(packed[0].scheme.bits)
            if not any(layer.out_features % line for layer in packed):
                return cls(packed)
        warn_once(
            "some projections of one input run as separate matmuls, since they are dense, differ "
            "in scheme, order or bias, or have a width that is no multiple of 4"
        )
        return None


def _alike(a: PackedLinear, b: PackedLinear) -> bool:
    biases = {None if layer.bias is None else layer.bias.dtype for layer in (a, b)}
    return len(biases) == 1 and a.packed().joins(b.packed())


def addresses(layers: Sequence[nn.Module]) -> list[int]:
    return [p.data_ptr() for layer in layers for p in layer._parameters.values() if p is not None]
