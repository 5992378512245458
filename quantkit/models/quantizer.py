"""The plug-in through which transformers' `from_pretrained` opens our checkpoints."""

import re
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from quantkit.checkpoint.manifest import CODES, FORMAT_NAME, FORMAT_VERSION, SCALE, ZERO, Entry
from quantkit.checkpoint.reader import load_weights
from quantkit.errors import QuantkitError
from quantkit.models.architecture import map_keys
from quantkit.models.layers import PackedEmbedding, PackedLayer, as_parameters, pack_layer
from quantkit.models.roles import roles_in
from quantkit.weight import QuantizedWeight


class QuantkitConfig(QuantizationConfigMixin):
    """Only a marker: the shards say what is packed, and how."""

    def __init__(self, format_version: int = FORMAT_VERSION, **_: Any) -> None:
        self.quant_method = FORMAT_NAME  # type: ignore[assignment]
        self.format_version = format_version


class QuantkitQuantizer(HfQuantizer):
    requires_calibration = True  # it opens checkpoints, and quantizes nothing itself

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        """Pack the layers of the model, which is still on the meta device."""
        checkpoint = load_weights(Path(kwargs["checkpoint_files"][0]).parent)
        entries = checkpoint.entries
        checkpoint.refuse([f for e in entries.values() for f in checkpoint.checksum_faults(e)])
        roles = roles_in(model)
        on_disk = {
            target: entries[key]
            for key, (target, _) in map_keys(model, entries).items()
            if target in roles
        }
        packed = {key: entry for key, entry in on_disk.items() if entry.packing}
        by_tie = {roles[key].tie: entry for key, entry in packed.items()}
        for key, role in roles.items():
            entry = on_disk.get(key) or by_tie.get(role.tie)
            if entry is None or entry.packing is None:
                continue
            module = model.get_submodule(key.rpartition(".")[0])
            if isinstance(module, PackedLayer):  # one module under two names
                continue
            if role.obstacle or role.transposed != entry.packing.transposed:
                raise QuantkitError(
                    f"{entry.name} is packed, but {type(model).__name__} cannot run it so "
                    f"({role.obstacle or 'it is transposed'}); quantize again with it kept dense"
                )
            if tuple(model.get_parameter(key).shape) != entry.source.shape:
                raise QuantkitError(
                    f"{entry.name} is {list(entry.source.shape)}, but config.json makes it "
                    f"{list(model.get_parameter(key).shape)}; restore the checkpoint's config"
                )
            pack_layer(module, _placeholder(entry))
        adapt_to_packed_layers(model)
        self._dtypes = {name: parameter.dtype for name, parameter in model.named_parameters()}

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **_: Any) -> None:
        for name, parameter in model.named_parameters():
            # transformers 5.17 leaves a quantized model's renamed tensors in their stored dtype.
            wanted = self._dtypes.get(name, parameter.dtype)
            if parameter.dtype != wanted and not _runs_in_float32(model, name):
                parameter.data = parameter.data.to(wanted)
        for module in model.modules():
            if isinstance(module, PackedEmbedding):
                module.like.data = module.like.to(module.weight.device)
            if isinstance(module, PackedLayer):
                module.packed()  # checks the loaded tensors now, not in the first forward pass

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return False

    @property
    def is_trainable(self) -> bool:
        return True


def _placeholder(entry: Entry) -> QuantizedWeight:
    assert entry.packing is not None
    parts = {
        suffix: torch.empty(spec.shape, dtype=spec.dtype, device="meta")
        for suffix, spec in entry.parts.items()
    }
    scheme = entry.packing.scheme
    return as_parameters(
        QuantizedWeight(parts[CODES], parts[SCALE], parts.get(ZERO), entry.shape, scheme)
    )


def adapt_to_packed_layers(model: nn.Module) -> None:
    """Teach each transformers model within `model` what it cannot know of packed layers."""
    for owner in model.modules():
        if not isinstance(owner, PreTrainedModel):
            continue
        ties = owner.all_tied_weights_keys
        for target, source in list(ties.items()):  # transformers ties `weight` alone
            layer = owner.get_submodule(target.rpartition(".")[0])
            if isinstance(layer, PackedLayer) and target.endswith(".weight"):
                for suffix in (SCALE, ZERO) if layer.scheme.zero_point else (SCALE,):
                    ties[target + suffix] = source + suffix
                # Tying would cut the head's bias to the first dimension of the packed bytes.
                vars(owner)["_adjust_bias"] = _leave_bias
    for path, layer in model.named_modules():
        if isinstance(layer, PackedLayer):
            vars(layer)["_is_hf_initialized"] = True
            if _runs_in_float32(model, path) and not isinstance(layer, PackedEmbedding):
                layer.register_forward_pre_hook(_widen_input)


def _runs_in_float32(model: nn.Module, name: str) -> bool:
    """Some models name layers that overflow float16, such as T5's `wo`."""
    if not isinstance(model, PreTrainedModel):
        return False
    plan = model._get_dtype_plan(model.config.dtype)  # type: ignore[arg-type]
    return any(re.search(pattern.replace("*", ".*"), name) for pattern in plan)


def _widen_input(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].float()


def _leave_bias(*_: object) -> None:
    """Stands in for `PreTrainedModel._adjust_bias`."""


@cache
def register_with_transformers() -> None:
    """Let `from_pretrained` open quantkit checkpoints. Calling it again does nothing."""
    register_quantization_config(FORMAT_NAME)(QuantkitConfig)
    register_quantizer(FORMAT_NAME)(QuantkitQuantizer)
