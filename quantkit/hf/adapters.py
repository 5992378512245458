"""Ready a packed model for PEFT, and stop PEFT where it would misread a weight or drop a part."""

from collections.abc import Iterable
from typing import Any, NoReturn

from torch import nn
from transformers import PreTrainedModel

from quantkit.errors import QuantkitError
from quantkit.models import compat
from quantkit.nn.experts import PackedExperts
from quantkit.nn.layers import PackedEmbedding, PackedLayer, PackedLinear, unpack_layer
from quantkit.weak import WeakMethod

_REMEDY = "save the adapter, and run `quantkit quantize ORIGINAL OUTPUT --adapter ADAPTER`"


def guard_adapters(model: nn.Module) -> None:
    for owner in list(model.modules()):
        if isinstance(owner, PreTrainedModel):
            compat.mark_quantized_for_peft(owner)
            vars(owner)["num_parameters"] = WeakMethod(_count_parameters, owner)
        _guard_wrapper(owner)
        if owner._modules:
            owner._modules = _Children(owner._modules)
        if any(isinstance(child, PackedExperts) for child in owner.children()):
            owner.register_load_state_dict_pre_hook(_refuse_for_experts)  # type: ignore[no-untyped-call]


class _Children(dict[str, Any]):
    """A module's children. PEFT asks a model nothing, but it must put each wrapper in here."""

    def __setitem__(self, name: str, child: nn.Module | None) -> None:
        if child is not None and name in self:
            _check_adapter(child, any(getattr(child, "use_dora", {}).values()))
            _guard_wrapper(child)
            if "modules_to_save" in child._modules:
                copies = child.get_submodule("modules_to_save")
                copies._modules, earlier = _TrainedCopies(), copies._modules
                for adapter, module in earlier.items():
                    copies.add_module(adapter, module)
        super().__setitem__(name, child)


class _TrainedCopies(dict[str, Any]):
    """PEFT trains a whole copy of each of its `modules_to_save`, so a copy must be dense."""

    def __setitem__(self, name: str, copy: nn.Module) -> None:
        for layer in copy.modules() if vars(copy) else ():  # it is empty while it is unpickled
            if isinstance(layer, PackedLinear | PackedEmbedding):
                unpack_layer(layer)
        super().__setitem__(name, copy)


def _guard_wrapper(wrapper: nn.Module) -> None:
    # Dense layers refuse too, or PEFT would merge and drop theirs before it met a packed one.
    if wrapper._modules.keys() & {"base_layer", "original_module"}:
        vars(wrapper)["merge"] = _refuse_merge
        if hasattr(wrapper, "unload_and_optionally_merge_module"):
            vars(wrapper)["unload_and_optionally_merge_module"] = WeakMethod(_unload, wrapper)
        if hasattr(wrapper, "update_layer"):
            vars(wrapper)["update_layer"] = WeakMethod(_add_adapter, wrapper)


def _unload(wrapper: Any, merge: bool, **options: Any) -> Any:
    if merge:
        _refuse_merge()
    return type(wrapper).unload_and_optionally_merge_module(wrapper, merge=merge, **options)


def _add_adapter(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    settings = vars(kwargs["config"]) if "config" in kwargs else kwargs
    _check_adapter(wrapper, settings.get("use_dora", False))
    return type(wrapper).update_layer(wrapper, *args, **kwargs)


def _check_adapter(wrapper: nn.Module, uses_dora: bool) -> None:
    if uses_dora and isinstance(wrapper._modules.get("base_layer"), PackedLayer):
        raise QuantkitError(
            "DoRA does not run on packed weights; use plain LoRA, or train on the original model, "
            f"{_REMEDY}"
        )


def _count_parameters(
    model: nn.Module, only_trainable: bool = False, exclude_embeddings: bool = False
) -> int:
    """As the dense model counts them: weights, not their bytes and scales."""
    counts, excluded = dict[int, int](), set()
    for layer in model.modules():
        own = {name: p for name, p in layer._parameters.items() if p is not None}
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
