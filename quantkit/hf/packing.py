"""Put packed layers into a model, and teach the model what it cannot know of them."""

import re

from torch import Tensor, nn
from transformers import PreTrainedModel

from quantkit.checkpoint.manifest import CODES, ORDER, PackedEntry, split_parts
from quantkit.hf.adapters import guard_adapters
from quantkit.hf.experts import pack_experts
from quantkit.hf.saving import has_own_config, save_module, save_pretrained
from quantkit.models import compat
from quantkit.models.roles import Role
from quantkit.nn.experts import PackedExperts
from quantkit.nn.layers import PackedLayer, PackedLinear, pack_layer
from quantkit.weak import WeakMethod
from quantkit.weight import QuantizedWeight


def packed_key(key: str, role: Role) -> str:
    """Where the codes are in the state dict: stacked experts get a module of their own."""
    return f"{key}.weight" if role.name == "experts" else key


def pack_parameter(
    model: nn.Module, key: str, role: Role, weight: QuantizedWeight, entry: PackedEntry
) -> None:
    """Replace one dense parameter."""
    path, _, leaf = key.rpartition(".")
    owner = model.get_submodule(path)
    if isinstance(owner, PackedLayer) or isinstance(getattr(owner, leaf), PackedLayer):
        return  # one module under two names
    if role.name == "experts":
        pack_experts(owner, leaf, weight, role.transposed)
        owner = owner.get_submodule(leaf)
    else:
        pack_layer(owner, weight, role.transposed)
    assert isinstance(owner, PackedLayer)
    owner.read_directly = role.read_directly
    owner.origin = entry.source.dtype, entry.packing.method, entry.record


def adapt_to_packed_layers(model: nn.Module) -> None:
    guard_adapters(model)
    for owner in model.modules():
        if has_own_config(owner) and any(isinstance(m, PackedLayer) for m in owner.modules()):
            # Its own save would write codes that nothing can read.
            vars(owner)["save_pretrained"] = WeakMethod(save_module, owner)
        if not isinstance(owner, PreTrainedModel):
            continue
        vars(owner)["save_pretrained"] = WeakMethod(save_pretrained, owner)
        ties = owner.all_tied_weights_keys
        for target, source in list(ties.items()):  # transformers ties `weight` alone
            path, _, leaf = target.rpartition(".")
            layer = owner.get_submodule(path)
            if isinstance(stack := layer._modules.get(leaf), PackedExperts):
                del ties[target]
                layer, leaf = stack, "weight"
                target, source = f"{target}.weight", f"{source}.weight"
                ties[target] = source
            if isinstance(layer, PackedLayer) and leaf == "weight":
                for suffix in sorted(split_parts(layer.packed()).keys() - {CODES, ORDER}):
                    ties[target + suffix] = source + suffix
                compat.keep_bias_when_tying(owner)
    for path, layer in model.named_modules():
        if isinstance(layer, PackedLayer):
            compat.mark_initialized(layer)
            if isinstance(layer, PackedLinear) and runs_in_float32(model, path):
                layer.register_forward_pre_hook(_widen_input)


def runs_in_float32(model: nn.Module, name: str) -> bool:
    """Some models name layers that overflow float16, such as T5's `wo`."""
    if not isinstance(model, PreTrainedModel):
        return False
    plan = compat.float32_patterns(model)
    return any(re.search(pattern.replace("*", ".*"), name) for pattern in plan)


def _widen_input(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].float()
