"""Stop PEFT, with the remedy, where it would damage a packed weight or drop part of an adapter."""

from collections.abc import Iterable
from functools import cache
from typing import NoReturn

from torch import nn

from quantkit.errors import QuantkitError
from quantkit.nn.experts import PackedExperts
from quantkit.nn.layers import PackedLayer

_REMEDY = "run `quantkit convert --to dense`, merge the adapter into that model, and quantize it"


def guard_adapters(model: nn.Module) -> None:
    _watch_wrappers()
    for owner in model.modules():
        _guard_merge(owner, "base_layer", getattr(owner, "base_layer", None))
        if any(isinstance(child, PackedExperts) for child in owner.children()):
            owner.register_load_state_dict_pre_hook(_refuse_for_experts)  # type: ignore[no-untyped-call]


@cache
def _watch_wrappers() -> None:
    """PEFT asks a layer nothing before it merges, but each wrapper holds it as `base_layer`."""
    nn.modules.module.register_module_module_registration_hook(_guard_merge)


def _guard_merge(wrapper: nn.Module, name: str, layer: nn.Module | None) -> None:
    if name == "base_layer" and isinstance(layer, PackedLayer):
        vars(wrapper)["merge"] = _refuse_merge


def _refuse_merge(*_: object, **__: object) -> NoReturn:
    raise QuantkitError(f"an adapter cannot merge into packed weights; {_REMEDY}")


def _refuse_for_experts(owner: nn.Module, keys: Iterable[str], prefix: str, *_: object) -> None:
    """PEFT finds no parameter to wrap there, and would go on without these tensors."""
    held = {prefix + name for name, _ in owner.named_parameters()}
    if any(key.startswith(prefix) and ".lora_" in key and key not in held for key in keys):
        raise QuantkitError(f"the adapter changes {prefix[:-1]}, which is packed; {_REMEDY}")
