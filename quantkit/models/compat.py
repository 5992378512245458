"""Every name of transformers and PEFT that they do not promise to keep.

No other module uses one, so a release that moves a name is mended here alone.
"""

import copy
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn
from transformers import GenerationMixin, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    Transpose,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.dynamic_module_utils import custom_object_save, get_class_from_dynamic_module
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.auto import modeling_auto

__all__ = [
    "ALL_EXPERTS_FUNCTIONS",
    "ALL_MASK_ATTENTION_FUNCTIONS",
    "Concatenate",
    "Transpose",
    "WeightConverter",
    "WeightRenaming",
    "dot_natural_key",
    "get_class_from_dynamic_module",
    "get_model_conversion_mapping",
    "modeling_auto",
    "rename_source_key",
    "sdpa_attention_forward",
]


def read_config(cls: Any, config: Mapping[str, Any]) -> Any:
    """The config object of a model class. Its JSON spells infinity as {"__float__": ...}."""
    settings = cls.config_class._decode_special_floats(copy.deepcopy(dict(config)))
    return cls.config_class.from_dict(settings)


def prefill(model: Any, ids: Any, settings: Any, inputs: dict[str, Any]) -> Any:
    return model._prefill(ids, settings, inputs)


def update_inputs(model: Any, outputs: Any, inputs: dict[str, Any]) -> Any:
    """The cache, mask and positions for the step after the one that gave `outputs`."""
    return model._update_model_kwargs_for_generation(outputs, inputs)


def updates_inputs_plainly(model: Any) -> bool:
    own = type(model)._update_model_kwargs_for_generation
    return bool(own is GenerationMixin._update_model_kwargs_for_generation)


def generates_plainly(model: Any) -> bool:
    """Whether `generate` and its loop for greedy search and sampling are transformers' own."""
    own = type(model).generate, type(model)._sample
    return own == (GenerationMixin.generate, GenerationMixin._sample)


def pad_token(settings: Any) -> int | None:
    """As `generate` has worked it out."""
    return None if settings._pad_token_tensor is None else int(settings._pad_token_tensor)


def registries() -> list[dict[str, Any]]:
    """The tables in which a model looks its functions up as it runs."""
    tables = ALL_ATTENTION_FUNCTIONS, ALL_MASK_ATTENTION_FUNCTIONS, ALL_EXPERTS_FUNCTIONS
    return [part for table in tables for part in (table._global_mapping, table._local_mapping)]


def attention_name(config: Any) -> Any:
    return config._attn_implementation


def set_attention_name(config: Any, name: str) -> None:
    """Of this config alone, and without the checks that would cost more than a layer's call."""
    vars(config)["_attn_implementation_internal"] = name


def attention_function(module: nn.Module, name: str) -> Any:
    """What an attention module runs under that name. Each model's file has its own eager one."""
    if name in ALL_ATTENTION_FUNCTIONS:
        return ALL_ATTENTION_FUNCTIONS[name]
    return inspect.unwrap(type(module).forward).__globals__["eager_attention_forward"]


def set_experts_implementation(config: Any, name: str) -> None:
    config._experts_implementation = name


def gate_function(experts: Any) -> Any:
    """Unbound, so that it can be kept without keeping the module."""
    return getattr(experts._apply_gate, "__func__", experts._apply_gate)


def apply_gate(experts: Any, gate_up: Any) -> Any:
    return experts._apply_gate(gate_up)


def apply_post_expert_norm(experts: Any, rows: Any, expert_ids: Any) -> Any:
    return experts._apply_post_expert_norm(rows, expert_ids)


def mark_initialized(module: nn.Module) -> None:
    """Keep `from_pretrained` from filling the module's parameters with random numbers.

    The same step fills buffers that no file holds, such as an embedding's scale. A module that has
    any must go through it, and each loaded parameter then carries the mark for itself.
    """
    vars(module)["_is_hf_initialized"] = not list(module.buffers(recurse=False))


def keep_bias_when_tying(model: PreTrainedModel) -> None:
    """Tying would cut the head's bias to the first dimension of the packed bytes."""
    vars(model)["_adjust_bias"] = _leave_bias


def _leave_bias(*_: object) -> None:
    """A function with a name, so that the model can be pickled."""


def always_float32(model: nn.Module) -> list[str]:
    """Patterns of the parameters that the model keeps in float32 whatever its dtype."""
    return list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())


def float32_patterns(model: Any) -> list[str]:
    """Globs of the parameters that the model keeps in float32 at its present dtype."""
    return list(model._get_dtype_plan(model.config.dtype))


def loaded_commit(model: PreTrainedModel) -> str | None:
    """The Hub commit that `from_pretrained` read, in the releases that record it."""
    return getattr(model.config, "_commit_hash", None)


def has_adapter(model: nn.Module) -> bool:
    """Whether transformers itself put a PEFT adapter into the model."""
    return bool(getattr(model, "_hf_peft_config_loaded", False))


def initialize(model: Any, module: nn.Module) -> None:
    """Give one module the values that the model's class starts it with."""
    model._init_weights(module)


def may_be_missing(model: Any) -> list[str]:
    """Patterns of the keys that `from_pretrained` does not ask of a checkpoint."""
    return list(model._keys_to_ignore_on_load_missing or ())


def names_as_saved(model: Any, dense: Any) -> dict[str, tuple[int, ...]]:
    """The keys and shapes that transformers would save. `dense` is the dense model, on meta."""
    dense._weight_conversions = getattr(model, "_weight_conversions", None)
    state = revert_weight_conversion(dense, dense.state_dict())
    return {key: tuple(tensor.shape) for key, tensor in state.items()}


def save_own_code(model: PreTrainedModel, folder: Path) -> None:
    """The files that define the model's class and its config's, unless transformers ships them."""
    for owner in (model, model.config):
        if not type(owner).__module__.startswith("transformers."):
            custom_object_save(owner, folder)


def mark_quantized_for_peft(model: PreTrainedModel) -> None:
    """`prepare_model_for_kbit_training` knows quantized models from a fixed list of flags.

    This one makes it turn on checkpointing and leave the dtypes alone, and nothing else reads it.
    """
    vars(model)["hqq_quantized"] = True


def serve_command() -> Any:
    """That of `transformers serve`, for typer. Only serving pays for its import."""
    from transformers.cli.serve import Serve

    return Serve


def forget_folder(model: Any) -> None:
    """A model of diffusers would write the folder that it was loaded from into each save."""
    if "_name_or_path" in model.config:
        model.register_to_config(_name_or_path="")


def is_kernelized(module: Any) -> bool:
    """Whether `kernelize` has replaced a function that the module calls."""
    return any("forward" in vars(f) for f in vars(module).get("_kernel_funcs", {}).values())
