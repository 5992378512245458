"""Put packed layers into a model, and teach the model what it cannot know of them."""

import re
from collections.abc import Callable
from functools import partial

from torch import Tensor, nn
from transformers import PreTrainedModel

from quantkit.checkpoint.manifest import SCALE, ZERO, Entry
from quantkit.hf.adapters import guard_adapters
from quantkit.hf.roles import Role
from quantkit.hf.saving import save_pretrained
from quantkit.nn.experts import PackedExperts, pack_experts
from quantkit.nn.layers import PackedLayer, PackedLinear, pack_layer
from quantkit.nn.views import expose_layer
from quantkit.weight import QuantizedWeight


def packed_key(key: str, role: Role) -> str:
    """Where the codes are in the state dict: stacked experts get a module of their own."""
    return f"{key}.weight" if role.name == "experts" else key


def pack_parameter(
    model: nn.Module, key: str, role: Role, weight: QuantizedWeight, entry: Entry
) -> Callable[[], None] | None:
    """Replace one dense parameter. Returns any last step, to take once the weight is loaded."""
    path, _, leaf = key.rpartition(".")
    owner = model.get_submodule(path)
    if isinstance(owner, PackedLayer) or isinstance(getattr(owner, leaf), PackedLayer):
        return None  # one module under two names
    last_step = None
    if role.name == "experts":
        pack_experts(owner, leaf, weight, role.transposed)
        owner = owner.get_submodule(leaf)
    elif role.read_directly:
        last_step = expose_layer(owner, weight, role.transposed)
    else:
        pack_layer(owner, weight)
    assert isinstance(owner, PackedLayer) and entry.packing
    owner.origin = entry.source.dtype, entry.packing.method, entry.record
    return last_step


def adapt_to_packed_layers(model: nn.Module) -> None:
    guard_adapters(model)
    for owner in model.modules():
        if not isinstance(owner, PreTrainedModel):
            continue
        vars(owner)["save_pretrained"] = partial(save_pretrained, owner)
        ties = owner.all_tied_weights_keys
        for target, source in list(ties.items()):  # transformers ties `weight` alone
            path, _, leaf = target.rpartition(".")
            layer = owner.get_submodule(path)
            if isinstance(stack := layer._modules.get(leaf), PackedExperts):
                del ties[target]
                layer, leaf, target, source = (
                    stack,
                    "weight",
                    f"{target}.weight",
                    f"{source}.weight",
                )
                ties[target] = source
            if isinstance(layer, PackedLayer) and leaf == "weight":
                for suffix in (SCALE, ZERO) if layer.scheme.zero_point else (SCALE,):
                    ties[target + suffix] = source + suffix
                # Tying would cut the head's bias to the first dimension of the packed bytes.
                vars(owner)["_adjust_bias"] = _leave_bias
    for path, layer in model.named_modules():
        if isinstance(layer, PackedLayer):
            vars(layer)["_is_hf_initialized"] = True
            if isinstance(layer, PackedLinear) and runs_in_float32(model, path):
                layer.register_forward_pre_hook(_widen_input)


def runs_in_float32(model: nn.Module, name: str) -> bool:
    """Some models name layers that overflow float16, such as T5's `wo`."""
    if not isinstance(model, PreTrainedModel):
        return False
    plan = model._get_dtype_plan(model.config.dtype)  # type: ignore[arg-type]
    return any(re.search(pattern.replace("*", ".*"), name) for pattern in plan)


def _widen_input(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].float()


def _leave_bias(*_: object) -> None:
    """Stands in for `PreTrainedModel._adjust_bias`."""
