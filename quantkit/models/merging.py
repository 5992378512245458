"""Merge a PEFT LoRA adapter into a source's tensors as they are read."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

from quantkit.checkpoint.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from quantkit.checkpoint.sources.source import Source, read_weights
from quantkit.checkpoint.tensor_file import DerivedTensor, StoredTensor, read_json
from quantkit.errors import QuantkitError
from quantkit.models.roles import Role
from quantkit.models.skeleton import Skeleton
from quantkit.weight import FLOAT_DTYPES

INITS_THAT_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal")
# Settings that are applied here, or that the tensors show, or that only steer training.
_UNDERSTOOD = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    *("modules_to_save", "fan_in_fan_out", "init_lora_weights", "task_type", "auto_mapping"),
    *("peft_version", "base_model_name_or_path", "revision", "inference_mode", "lora_dropout"),
    *("megatron_core", "qalora_group_size", "eva_config", "runtime_config", "ensure_weight_tying"),
}
_PART = re.compile(r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(\.weight)?")
_ELEMENTS_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class MergedTensor(DerivedTensor):
    """`base + left @ right`. With DoRA's `magnitudes`, each output channel is scaled to its own."""

    base: StoredTensor
    left: StoredTensor
    right: StoredTensor
    scale: float
    is_transposed: bool  # the product is [N, K] and the base [K, N]
    magnitudes: StoredTensor | None

    def window(self, rows: range, columns: range) -> Tensor:
        pieces = []
        for some in self._split(rows, len(columns)):
            merged = self._sum(some, columns)
            if self.magnitudes and self.is_transposed:
                merged *= self._gains[columns.start : columns.stop]
            elif self.magnitudes:
                merged *= self._gains[some.start : some.stop, None]
            pieces.append(merged.to(self.spec.dtype))
        return torch.cat(pieces)

    def _split(self, rows: range, width: int) -> list[range]:
        step = max(1, _ELEMENTS_AT_ONCE // width)
        return [rows[start : start + step] for start in range(0, len(rows), step)]

    def _sum(self, rows: range, columns: range) -> Tensor:
        """In float64, so that the rounded result does not depend on the window."""

        def part(tensor: StoredTensor, down: range, across: range) -> Tensor:
            width = tensor.spec.shape[1]
            first = down.start * width + across.start
            return tensor.read(first, len(across), len(down), width).double()

        rank = range(self.right.spec.shape[0])
        if self.is_transposed:
            left, right = part(self.right, rank, rows).t(), part(self.left, columns, rank).t()
        else:
            left, right = part(self.left, rows, rank), part(self.right, rank, columns)
        return part(self.base, rows, columns).addmm_(left, right, alpha=self.scale)

    @cached_property
    def _gains(self) -> Tensor:
        assert self.magnitudes
        rows, columns = map(range, self.spec.shape)
        squares = (self._sum(some, columns).square() for some in self._split(rows, len(columns)))
        sums = [square.sum(0 if self.is_transposed else 1) for square in squares]
        norms = (torch.stack(sums).sum(0) if self.is_transposed else torch.cat(sums)).sqrt()
        return self.magnitudes.whole().flatten().double() / norms


def merge_adapter(
    source: Source, skeleton: Skeleton | None, folder: Path
) -> tuple[Source, Skeleton | None]:
    """The skeleton changes where the adapter undoes a tie."""
    settings = _settings(folder)
    file = next((folder / name for name in ADAPTER_WEIGHTS if (folder / name).exists()), None)
    stored = read_weights(file or folder / ADAPTER_WEIGHTS[0])[0]
    if not stored:
        _refuse(folder, "it holds no tensors", "save it again")
    pairs: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    replaced = {}
    for key, tensor in stored.items():
        key = key.removeprefix("base_model.model.")
        if match := _PART.fullmatch(key):
            pairs[match[1]][match[2]] = tensor
        else:  # a bias, or a module that was trained whole
            replaced[key.replace(".base_layer.", ".")] = tensor
    changed = [*replaced, *(f"{module}.weight" for module in pairs)]
    source, skeleton, places = _places(source, skeleton, changed, folder)
    tensors = dict(source.tensors)
    for target, tensor in replaced.items():
        key, _ = places[target]
        _check_fit(key, tensors[key].spec.shape, tensor.spec.shape, folder)
        tensors[key] = tensor
    for module, parts in pairs.items():
        key, transposed = places[f"{module}.weight"]
        is_table = parts.keys() == {"embedding_A", "embedding_B"}
        if not is_table and parts.keys() - {"magnitude_vector"} != {"A", "B"}:
            _refuse(folder, f"{module} has the parts {', '.join(sorted(parts))}")
        right, left = (parts["embedding_" * is_table + name] for name in "AB")
        base, is_transposed = tensors[key], transposed or is_table
        if base.spec.dtype not in FLOAT_DTYPES or {len(t.spec.shape) for t in (left, right)} != {2}:
            _refuse(folder, f"{module} is no linear layer")
        (n, rank), k = left.spec.shape, right.spec.shape[1]
        _check_fit(key, base.spec.shape, (k, n) if is_transposed else (n, k), folder)
        magnitudes = parts.get("magnitude_vector")
        if not rank or rank != right.spec.shape[0] or (magnitudes and magnitudes.spec.numel != n):
            _refuse(folder, f"the parts of {module} do not fit each other", "save it again")
        scale = _alpha(settings, module) / (math.sqrt(rank) if settings.get("use_rslora") else rank)
        tensors[key] = MergedTensor(
            base.spec, base.path, 0, base, left, right, scale, is_transposed, magnitudes
        )
    used = {folder / ADAPTER_CONFIG, *(tensor.path for tensor in stored.values())}
    note = f"The adapter in {folder} was merged into {len(set(changed))} tensors."
    merged = replace(
        source,
        tensors=tensors,
        weight_files=source.weight_files | used,
        notes=[*source.notes, note],
        is_merged=True,
    )
    return merged, skeleton


def _settings(folder: Path) -> dict[str, Any]:
    if not (folder / ADAPTER_CONFIG).is_file():
        raise QuantkitError(f"{folder} has no {ADAPTER_CONFIG}; name the folder that PEFT saved")
    settings = read_json(folder / ADAPTER_CONFIG)
    if (kind := settings.get("peft_type")) != "LORA":
        _refuse(folder, f"it is of the kind {kind}, not LoRA")
    if (start := settings.get("init_lora_weights")) not in INITS_THAT_KEEP_THE_BASE:
        _refuse(
            folder,
            f"it began with {start}, which changes the base weights as PiSSA does",
            "save it as plain LoRA, with PEFT's path_initial_model_for_weight_conversion",
        )
    if unknown := [name for name, value in settings.items() if value and name not in _UNDERSTOOD]:
        _refuse(folder, f"it sets {unknown[0]}")
    patterns = settings.get("alpha_pattern") or {}
    alphas = [
        settings.get("lora_alpha"),
        *(patterns.values() if type(patterns) is dict else [None]),
    ]
    if not all(isinstance(alpha, int | float) for alpha in alphas):
        _refuse(folder, "its lora_alpha or alpha_pattern is not a number", "repair it")
    return settings


def _alpha(settings: Mapping[str, Any], module: str) -> float:
    """The first pattern that matches the end of the module's name wins, as in PEFT."""
    patterns = (settings.get("alpha_pattern") or {}).items()
    matching = (alpha for name, alpha in patterns if re.fullmatch(rf"(.*\.)?({name})", module))
    return float(next(matching, settings["lora_alpha"]))


def _places(
    source: Source, skeleton: Skeleton | None, targets: list[str], folder: Path
) -> tuple[Source, Skeleton | None, dict[str, tuple[str, bool]]]:
    """The source key of each parameter, and whether it is [K, N]. Changed ties are undone."""
    places = {key: (key, False) for key in source.tensors}
    if skeleton:
        roles, model = skeleton.roles, skeleton.model
        for route in skeleton.routes(source.shapes):
            target, key = route.targets[0], next(iter(route.sources))
            if not route.converter and route.transposed == roles[target].transposed:
                places[target] = key, route.transposed
        for target in targets:  # the adapter may have been trained with or without a head
            name = model.base_model_prefix + "."
            for other in (name + target, target.removeprefix(name)):
                if target not in roles and other in places:
                    places[target] = places[other]
        if tied := _tied_to(targets, roles):
            config = source.config | {"tie_word_embeddings": False}
            skeleton = Skeleton.of_class(type(model), config)
            if _tied_to(targets, skeleton.roles):
                _refuse(folder, f"it changes {tied[0]}, which is tied to another weight")
            tensors = dict(source.tensors)
            stored = {roles[key].tie: places[key][0] for key in tied if key in places}
            for key in tied:
                if key not in places and roles[key].tie in stored:
                    tensors[key], places[key] = tensors[stored[roles[key].tie]], (key, False)
            source = replace(source, config=config, tensors=tensors)
        if rearranged := [key for key in targets if key in roles and key not in places]:
            _refuse(folder, f"it changes {rearranged[0]}, which the source does not store as such")
    elif read_json(folder / ADAPTER_CONFIG).get("fan_in_fan_out"):
        places = {key: (key, True) for key in places}
    if strangers := [target for target in targets if target not in places]:
        raise QuantkitError(
            f"the adapter in {folder} changes {strangers[0]}, which {source.path} does not have; "
            "name the base model that it was trained on"
        )
    return source, skeleton, places


def _tied_to(targets: list[str], roles: Mapping[str, Role]) -> list[str]:
    """Every member of each tie that holds one of the targets."""
    shared = {role.tie for key, role in roles.items() if role.tie != key}
    ties = shared & {roles[target].tie for target in targets if target in roles}
    return [key for key, role in roles.items() if role.tie in ties]


def _check_fit(key: str, base: tuple[int, ...], adapted: tuple[int, ...], folder: Path) -> None:
    if base != adapted:
        raise QuantkitError(
            f"{key} is {list(base)}, but the adapter in {folder} is for {list(adapted)}; "
            "name the base model that it was trained on"
        )


def _refuse(
    folder: Path, why: str, remedy: str = "merge it with PEFT's merge_and_unload, and quantize that"
) -> NoReturn:
    raise QuantkitError(f"the adapter in {folder} cannot be merged: {why}; {remedy}")
