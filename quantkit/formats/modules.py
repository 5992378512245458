"""The modules that a checkpoint's weights belong to, for formats that name layers, not tensors."""

from collections.abc import Iterable

from torch import nn

from quantkit.formats.foreign import Module
from quantkit.models.skeleton import Skeleton


def modules_of(skeleton: Skeleton | None, keys: Iterable[str]) -> dict[str, Module]:
    """By the name on disk. A layer with no weight among `keys` stands under its own name."""
    found = {key.removesuffix(".weight"): key for key in keys if key.endswith(".weight")}
    modules = {name: Module(name, "Embedding" if "embed" in name else "Linear") for name in found}
    if skeleton is None:
        return modules
    layers = {
        f"{name}.weight": Module(name, "Linear" if isinstance(layer, nn.Linear) else "Embedding")
        for name, layer in skeleton.model.named_modules(remove_duplicate=False)
        if isinstance(layer, nn.Linear | nn.Embedding)
    }
    targets = skeleton.targets(found.values())
    modules |= {
        name: layers[targets[key]] for name, key in found.items() if targets.get(key) in layers
    }
    absent = layers.keys() - targets.values()
    return {layer.name: layer for key, layer in layers.items() if key in absent} | modules
