"""The plug-in through which transformers' `from_pretrained` opens our checkpoints."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from quantkit.checkpoint import manifest
from quantkit.checkpoint.manifest import CODES, PackedEntry, join_parts
from quantkit.checkpoint.reader import load_weights
from quantkit.errors import QuantkitError
from quantkit.hf.assembly import Assembler, Build, gather_codes, gather_groups
from quantkit.hf.key_mapping import find_routes, renamed_keys
from quantkit.hf.loadable import packed_sources
from quantkit.hf.packing import (
    adapt_to_packed_layers,
    pack_parameter,
    packed_key,
    runs_in_float32,
)
from quantkit.hf.roles import Role, roles_in
from quantkit.nn.layers import ExposedLinear, PackedEmbedding, PackedLayer, as_parameters
from quantkit.weight import QuantizedWeight


class QuantkitConfig(QuantizationConfigMixin):
    """Only a marker: the shards say what is packed, and how."""

    def __init__(self, format_version: int = manifest.FORMAT_VERSION, **_: Any) -> None:
        self.quant_method = manifest.FORMAT_NAME  # type: ignore[assignment]
        self.format_version = format_version


class QuantkitQuantizer(HfQuantizer):
    requires_calibration = True  # it opens checkpoints, and quantizes nothing itself

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        """Pack the layers of the model, which is still on the meta device."""
        checkpoint = load_weights(Path(kwargs["checkpoint_files"][0]).parent)
        entries = checkpoint.entries
        checkpoint.refuse([f for e in entries.values() for f in checkpoint.checksum_faults(e)])
        roles, dense = roles_in(model), model.state_dict()
        shapes = {name: entry.source.shape for name, entry in entries.items()}
        renamed = renamed_keys(model, checkpoint.stored)
        self._claims: dict[str, str] = {}
        self._builds: dict[str, Build] = {}
        stored_as: dict[str, list[PackedEntry]] = {}
        for route in find_routes(model, roles, shapes):
            sources = packed_sources(model, route, entries)
            stored_as |= dict.fromkeys(route.targets, sources)
            if not sources:
                continue
            names = {target: packed_key(target, roles[target]) for target in route.targets}
            # Traced now, since some rules look at the dense model.
            channels = route.channels(model, shapes) if route.converter else None
            for suffix in sources[0].parts:
                first = names[route.targets[0]] + suffix
                self._claims |= {renamed[entry.name + suffix]: first for entry in sources}
                self._builds[first] = partial(_build, sources, suffix, names, channels)
        by_tie = {roles[key].tie: found for key, found in stored_as.items() if found}
        for key, role in roles.items():
            if sources := stored_as.get(key, by_tie.get(role.tie, [])):
                weight = _placeholder(sources, role, dense[key].shape)
                pack_parameter(model, key, role, weight, sources[0])
        adapt_to_packed_layers(model)
        self._expected = {name: (p.shape, p.dtype) for name, p in model.named_parameters()}

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any) -> list[Any]:
        return [Assembler(self._claims, self._builds), *weight_conversions]

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **_: Any) -> None:
        if self._builds:
            raise QuantkitError(f"{min(self._builds)} was never loaded; pass no key_mapping")
        for name, parameter in model.named_parameters():
            # For a quantized model, transformers 5.17 checks no shape and casts no renamed tensor.
            shape, dtype = self._expected.get(name, (parameter.shape, parameter.dtype))
            if parameter.shape != shape and parameter.dtype != torch.int8:  # `settle` checks codes
                raise QuantkitError(
                    f"{name} is {list(parameter.shape)}, but config.json makes it {list(shape)}; "
                    "restore the checkpoint's config"
                )
            if parameter.dtype != dtype and not runs_in_float32(model, name):
                parameter.data = parameter.data.to(dtype)
        for name, module in model.named_modules():
            if isinstance(module, PackedLayer):
                _settle(name, module)

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return False  # transformers' own writer knows no manifest, so saving.py stands in for it

    @property
    def is_trainable(self) -> bool:
        return True


def _build(
    sources: Sequence[PackedEntry],
    suffix: str,
    names: Mapping[str, str],
    channels: Mapping[str, Tensor] | None,
    stored: Mapping[str, Tensor],
) -> dict[str, Tensor]:
    parts = [stored[entry.name + suffix] for entry in sources]
    if channels is None:
        return {name + suffix: parts[0] for name in names.values()}
    if suffix == CODES:
        return {name: gather_codes(parts, sources, channels[key]) for key, name in names.items()}
    return {name + suffix: gather_groups(parts, channels[key]) for key, name in names.items()}


def _placeholder(
    sources: Sequence[PackedEntry], role: Role, dense: Sequence[int]
) -> QuantizedWeight:
    first = sources[0]
    dtype = reduce(torch.promote_types, (entry.packing.scale_dtype for entry in sources))
    packing = replace(first.packing, scale_dtype=dtype, transposed=role.transposed)
    entry = replace(first, source=replace(first.source, shape=tuple(dense)), packing=packing)
    parts = {s: torch.empty(p.shape, dtype=p.dtype, device="meta") for s, p in entry.parts.items()}
    return as_parameters(join_parts(parts, entry.shape, packing.scheme))


def _settle(name: str, layer: PackedLayer) -> None:
    layer.weight_scale.requires_grad_(False)  # the loader makes every float trainable
    if layer.weight_scale.is_meta:  # accelerate brings the weight in for each call
        if isinstance(layer, PackedEmbedding | ExposedLinear):
            raise QuantkitError(f"{name} cannot be offloaded; give it a device in the device_map")
        layer.offloaded = True
    if isinstance(layer, PackedEmbedding):
        layer.like.data = layer.like.to(layer.weight.device)
    layer.settle()  # it also checks the loaded tensors now, not in the first forward pass
