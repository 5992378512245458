"""The modules that a checkpoint's weights belong to, for formats that name layers, not tensors."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from quantkit.formats.foreign import Module
from quantkit.models.architecture import build_on_meta, model_class
from quantkit.models.key_mapping import match_keys


def modules_of(config: Mapping[str, Any], keys: Iterable[str]) -> dict[str, Module]:
    """By the name on disk. A layer with no weight among `keys` stands under its own name."""
    found = {key.removesuffix(".weight"): key for key in keys if key.endswith(".weight")}
    modules = {name: Module(name, "Embedding" if "embed" in name else "Linear") for name in found}
    if (cls := model_class(config)) is None:
        return modules
    model = build_on_meta(cls, config)
    layers = {
        f"{name}.weight": Module(name, "Linear" if isinstance(layer, nn.Linear) else "Embedding")
        for name, layer in model.named_modules(remove_duplicate=False)
        if isinstance(layer, nn.Linear | nn.Embedding)
    }
    targets = {key: match.target for key, match in match_keys(model, found.values()).items()}
    modules |= {name: layers[targets[key]] for name, key in found.items() if targets[key] in layers}
    absent = layers.keys() - targets.values()
    return {layer.name: layer for key, layer in layers.items() if key in absent} | modules


def tied_weights(config: Mapping[str, Any], keys: Iterable[str]) -> dict[str, str]:
    """Each parameter that the model takes from another, and that other's key on disk."""
    if (cls := model_class(config)) is None:
        return {}
    model = build_on_meta(cls, config)
    on_disk = {match.target: key for key, match in match_keys(model, keys).items()}
    ties = {}
    for copy, original in model.all_tied_weights_keys.items():
        absent, present = (copy, original) if original in on_disk else (original, copy)
        ties[on_disk.get(absent, absent)] = on_disk.get(present, present)
    return ties
