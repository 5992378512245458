"""Put our kernels into the modules of a model whose code we recognise.

A module is recognised by the bytecode of its `forward`, not by its name. transformers copies code
from model to model, so this finds Llama's many relatives, and never one that was changed.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn
from transformers.models.bert import modeling_bert as bert
from transformers.models.gpt2 import modeling_gpt2 as gpt2
from transformers.models.llama import modeling_llama as llama
from transformers.models.mistral import modeling_mistral as mistral
from transformers.models.qwen2 import modeling_qwen2 as qwen2
from transformers.models.qwen3 import modeling_qwen3 as qwen3

from quantkit.fusion import fused_attention as attention
from quantkit.fusion import fused_blocks as blocks
from quantkit.fusion.fused_base import Projecting, fused_class

_MIXINS: dict[Any, type] = {
    llama.LlamaAttention: attention.LlamaAttention,
    mistral.MistralAttention: attention.MistralAttention,
    qwen2.Qwen2Attention: attention.Qwen2Attention,
    qwen3.Qwen3Attention: attention.Qwen3Attention,
    bert.BertSelfAttention: attention.BertAttention,
    llama.LlamaRMSNorm: blocks.RMSNorm,
    llama.LlamaMLP: blocks.GatedMLP,
    llama.LlamaDecoderLayer: blocks.LlamaBlock,
    gpt2.GPT2Block: blocks.GPT2Block,
    gpt2.GPT2MLP: blocks.GPT2MLP,
    bert.BertIntermediate: blocks.BertIntermediate,
    bert.BertOutput: blocks.BertOutput,
}
_INLINED = "apply_rotary_pos_emb", "rotate_half"  # functions whose work fused code does too


def fuse_model(model: nn.Module) -> None:
    for module in model.modules():
        original: type = type(module)
        if mixin := _mixin_for(original):
            module.__class__ = fused_class(mixin, original)
            if isinstance(module, Projecting):
                module.joint()
    for parent in model.modules():
        for layers in parent.children():
            if isinstance(layers, nn.ModuleList):
                final_norm = getattr(parent, "norm", None) or getattr(parent, "ln_f", None)
                _link(layers, final_norm)


def _link(layers: nn.ModuleList, following: nn.Module | None) -> None:
    """Tell each block which norm should come after it. A wrong guess only wastes that norm."""
    for block in reversed(list(layers)):
        if isinstance(block, blocks.GPT2Block):
            for norm in (block.ln_1, block.ln_2, following):
                if type(norm) is nn.LayerNorm:
                    norm.__class__ = fused_class(blocks.LayerNorm, nn.LayerNorm)
        if isinstance(block, blocks.LlamaBlock):
            block.following, following = (following,), block.get_submodule(block.names[0])


@functools.cache
def _mixin_for(cls: Any) -> type | None:
    if not cls.__module__.startswith("transformers.models."):
        return None
    code = _fingerprint(cls.forward)
    mixin = next((m for known, m in _MIXINS.items() if _fingerprint(known.forward) == code), None)
    if mixin and issubclass(mixin, attention.Attention):  # it must not overlook a renamed cache
        parameters = inspect.signature(cls.forward).parameters
        return mixin if parameters.keys() & attention.CACHE_ARGUMENTS else None
    return mixin


@functools.cache
def _fingerprint(function: Callable[..., Any]) -> tuple[object, ...]:
    if isinstance(function, nn.Module):  # transformers wraps what a Hub kernel could replace
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func", function)
    function = inspect.unwrap(function)
    if not inspect.isfunction(function):
        return (function,)
    code, scope = function.__code__, function.__globals__
    inlined = [_fingerprint(scope[name]) for name in _INLINED if name in code.co_names]
    constants = [None if value == function.__doc__ else value for value in code.co_consts]
    return code.co_code, code.co_names, code.co_varnames, constants, inlined
