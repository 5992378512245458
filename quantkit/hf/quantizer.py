"""The plug-in through which transformers' `from_pretrained` opens our checkpoints."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.quantizers.base import HfQuantizer

from quantkit.checkpoint.manifest import CODES, Entry, PackedEntry, join_parts
from quantkit.checkpoint.reader import load_weights
from quantkit.checkpoint.tensor_file import TensorSpec
from quantkit.errors import QuantkitError
from quantkit.hf.assembly import Assembler, Build, assemble
from quantkit.hf.packing import (
    adapt_to_packed_layers,
    pack_parameter,
    packed_key,
    runs_in_float32,
)
from quantkit.hf.provenance import LOADED_FROM, Provenance
from quantkit.models.key_mapping import find_routes, match_keys, renamed_keys
from quantkit.models.loadable import packed_sources
from quantkit.models.roles import Role, roles_in
from quantkit.nn.layers import PackedEmbedding, PackedLayer, as_parameters
from quantkit.weight import QuantizedWeight


class QuantkitQuantizer(HfQuantizer):
    """A subclass, which knows the methods, says how a dense source is packed."""

    @abstractmethod
    def plan_dense(self, model: PreTrainedModel, files: list[Path]) -> dict[str, Entry]: ...

    @abstractmethod
    def pack(self, entry: PackedEntry) -> dict[str, Tensor]:
        """The entry's stored tensors on the CPU, by key."""

    def keys_of_another_head(
        self, model: PreTrainedModel, specs: Mapping[str, TensorSpec]
    ) -> dict[str, str]:
        """The keys of a classifier for another number of labels, and their parameters."""
        labels, state = getattr(model.config, "num_labels", None), model.state_dict()
        return {
            key: match.target
            for key, match in match_keys(model, specs).items()
            if not match.target.startswith(f"{model.base_model_prefix}.")
            and model.base_model is not model
            and match.target in state
            and state[match.target].shape[:1] == (labels,) != specs[key].shape[:1]
        }

    def _open(self, model: PreTrainedModel, files: list[Path]) -> dict[str, Entry]:
        checkpoint = load_weights(files[0].parent)
        entries = checkpoint.entries
        checkpoint.check_whole()
        self.new_head = self.keys_of_another_head(model, {k: e.source for k, e in entries.items()})
        return {key: entry for key, entry in entries.items() if key not in self.new_head}

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        """Pack the layers of the model, which is still on the meta device."""
        if not (files := [Path(file) for file in kwargs["checkpoint_files"] or ()]):
            raise QuantkitError("quantkit reads weights from files; use quantize_model on others")
        places = kwargs["device_map"] or {}
        gpus = [0] if isinstance(places, str) and torch.cuda.is_available() else []
        gpus += [] if isinstance(places, str) else [p for p in places.values() if _is_gpu(p)]
        self.device = torch.device(gpus[0] if gpus else "cpu")  # where a dense source is rounded
        entries = self._open(model, files) if self.pre_quantized else self.plan_dense(model, files)
        roles, dense = roles_in(model), model.state_dict()
        shapes = {name: entry.source.shape for name, entry in entries.items()}
        keys = [entry.name + suffix for entry in entries.values() for suffix in entry.parts]
        renamed = renamed_keys(model, [*keys, *self.new_head])
        # Claimed and then dropped, a parameter counts as missing, and transformers initializes it.
        self._claims = {renamed[key]: target for key, target in self.new_head.items()}
        self._builds: dict[str, Build] = dict.fromkeys(self.new_head.values(), lambda _: {})
        stored_as: dict[str, list[PackedEntry]] = {}
        for route in find_routes(model, roles, shapes):
            sources = packed_sources(model, route, entries)
            stored_as |= dict.fromkeys(route.targets, sources)
            if not sources:
                continue
            names = {target: packed_key(target, roles[target]) for target in route.targets}
            # Traced now, since some rules look at the dense model.
            channels = route.channels(model, shapes) if route.converter else None
            for suffix in sources[0].parts if self.pre_quantized else [CODES]:
                first = names[route.targets[0]] + suffix
                self._claims |= {renamed[entry.name + suffix]: first for entry in sources}
                self._builds[first] = partial(self._build, sources, names, channels)
        by_tie = {roles[key].tie: found for key, found in stored_as.items() if found}
        for key, role in roles.items():
            if sources := stored_as.get(key, by_tie.get(role.tie, [])):
                weight = _placeholder(sources, role, dense[key].shape)
                pack_parameter(model, key, role, weight, sources[0])
        vars(model)[LOADED_FROM] = Provenance(files[0].parent.resolve(), entries)
        adapt_to_packed_layers(model)
        self._expected = {name: (p.shape, p.dtype) for name, p in model.named_parameters()}

    def _build(
        self,
        sources: Sequence[PackedEntry],
        names: Mapping[str, str],
        channels: Mapping[str, Tensor] | None,
        stored: Mapping[str, Tensor],
    ) -> dict[str, Tensor]:
        if not self.pre_quantized:
            stored = {key: part for entry in sources for key, part in self.pack(entry).items()}
        made = assemble(sources, list(names), channels, stored)
        return {names[key] + s: part for key, parts in made.items() for s, part in parts.items()}

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any) -> list[Any]:
        return [Assembler(self._claims, self._builds, not self.pre_quantized), *weight_conversions]

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **_: Any) -> None:
        if self._builds:
            raise QuantkitError(f"{min(self._builds)} was never loaded; pass no key_mapping")
        for name, parameter in model.named_parameters():
            # For a quantized model, transformers 5.17 checks no shape and casts no renamed tensor.
            shape, dtype = self._expected.get(name, (parameter.shape, parameter.dtype))
            if parameter.shape != shape:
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


def _is_gpu(place: object) -> bool:
    return isinstance(place, int) or str(place).startswith("cuda")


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
    for name_of_part, part in layer.named_parameters(recurse=False):
        if name_of_part.endswith("_scale"):
            part.requires_grad = False  # the loader makes every float trainable
    if layer.weight_scale.is_meta:  # accelerate brings the weight in for each call
        if isinstance(layer, PackedEmbedding) or layer.read_directly:
            raise QuantkitError(f"{name} cannot be offloaded; give it a device in the device_map")
        layer.offloaded = True
    elif "like" in layer._parameters:
        layer.like.data = layer.like.to(layer.weight_scale.device)
    layer.packed()  # it checks the loaded tensors now, not in the first forward pass
