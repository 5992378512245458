"""Ready a packed model for PEFT, and stop PEFT where it would misread a weight or drop a part."""

from collections.abc import Iterable
from functools import cache
from typing import Any, NoReturn

from torch import nn
from transformers import PreTrainedModel

from quantkit.errors import QuantkitError
from quantkit.models import compat
from quantkit.models.merging import INITS_THAT_KEEP_THE_BASE
from quantkit.nn.experts import PackedExperts
from quantkit.nn.layers import PackedLayer
from quantkit.weak import WeakMethod

_IN_PACKED_MODEL = "quantkit_in_packed_model"
_REMEDY = "save the adapter, and run `quantkit quantize ORIGINAL OUTPUT --adapter ADAPTER`"


def guard_adapters(model: nn.Module) -> None:
    _watch_wrappers()
    for owner in model.modules():
        vars(owner)[_IN_PACKED_MODEL] = True
    for owner in model.modules():
        if isinstance(owner, PreTrainedModel):
            compat.mark_quantized_for_peft(owner)
            vars(owner)["num_parameters"] = WeakMethod(_count_parameters, owner)
        _guard_wrapper(owner, "base_layer", getattr(owner, "base_layer", None))
        if any(isinstance(child, PackedExperts) for child in owner.children()):
            owner.register_load_state_dict_pre_hook(_refuse_for_experts)  # type: ignore[no-untyped-call]


@cache
def _watch_wrappers() -> None:
    """PEFT asks a layer nothing before it merges, but each wrapper holds it as `base_layer`."""
    nn.modules.module.register_module_module_registration_hook(_guard_wrapper)


def _guard_wrapper(wrapper: nn.Module, name: str, layer: nn.Module | None) -> None:
    # Dense layers refuse too, or PEFT would merge and drop theirs before it met a packed one.
    if name in ("base_layer", "original_module") and hasattr(layer, _IN_PACKED_MODEL):
        vars(wrapper)["merge"] = _refuse_merge
        if hasattr(wrapper, "unload_and_optionally_merge_module"):
            vars(wrapper)["unload_and_optionally_merge_module"] = WeakMethod(_unload, wrapper)
    if name == "base_layer" and isinstance(layer, PackedLayer) and hasattr(wrapper, "update_layer"):
        vars(wrapper)["update_layer"] = WeakMethod(_add_adapter, wrapper)


def _unload(wrapper: Any, merge: bool, **options: Any) -> Any:
    if merge:
        _refuse_merge()
    return type(wrapper).unload_and_optionally_merge_module(wrapper, merge=merge, **options)


def _add_adapter(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    settings = vars(kwargs["config"]) if "config" in kwargs else kwargs
    start = settings.get("init_lora_weights")
    if settings.get("use_dora"):
        raise QuantkitError(
            "DoRA does not run on packed weights; use plain LoRA, or train on the original model, "
            f"{_REMEDY}"
        )
    if start not in INITS_THAT_KEEP_THE_BASE:
        raise QuantkitError(
            f"init_lora_weights={start!r} changes the base weights, as PiSSA does, and these are "
            "packed; use the default, or train on the original model"
        )
    return type(wrapper).update_layer(wrapper, *args, **kwargs)


def _count_parameters(
    model: nn.Module, only_trainable: bool = False, exclude_embeddings: bool = False
) -> int:
    """As the dense model counts them: weights, not their bytes and scales."""
    counts, excluded = dict[int, int](), set()
    for layer in model.modules():
        own = {name: p for name, p in dict.items(layer._parameters) if p is not None}
        sizes = {id(p): p.numel() for p in own.values() if p.requires_grad or not only_trainable}
        if isinstance(layer, PackedLayer):
            sizes = {key: size for key, size in sizes.items() if key == id(own.get("bias"))}
            sizes[id(own["weight"])] = 0 if only_trainable else layer.logical_shape.numel()
        if exclude_embeddings and isinstance(layer, nn.Embedding):
            excluded.add(id(own["weight"]))
        counts |= sizes
    return sum(size for key, size in counts.items() if key not in excluded)


def _refuse_merge(*_: object, **__: object) -> NoReturn:
    raise QuantkitError(f"an adapter cannot merge into packed weights; {_REMEDY}")


def _refuse_for_experts(owner: nn.Module, keys: Iterable[str], prefix: str, *_: object) -> None:
    """PEFT finds no parameter to wrap there, and would go on without these tensors."""
    held = {prefix + name for name, _ in owner.named_parameters()}
    if any(key.startswith(prefix) and ".lora_" in key and key not in held for key in keys):
        raise QuantkitError(
            f"the adapter changes {prefix[:-1]}, which is packed; "
            "merge it into the original with PEFT, and quantize that"
        )
