"""Read what PEFT saved: a LoRA's settings, and its tensors by the module that they change."""

import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any, NoReturn

from quantkit.checkpoint.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from quantkit.checkpoint.sources.source import read_weights
from quantkit.checkpoint.tensor_file import StoredTensor, read_json
from quantkit.errors import QuantkitError

INITS_THAT_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal")
# Settings that are applied here, or that the tensors show, or that only steer training.
_UNDERSTOOD = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    *("modules_to_save", "fan_in_fan_out", "init_lora_weights", "task_type", "auto_mapping"),
    *("peft_version", "base_model_name_or_path", "revision", "inference_mode", "lora_dropout"),
    *("megatron_core", "qalora_group_size", "eva_config", "runtime_config", "ensure_weight_tying"),
    *("target_parameters", "trainable_token_indices", "unsloth_fixed"),
}
_PART = re.compile(
    r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(\.default)?(\.weight)?"
)
_OF_TRAINERS = re.compile(r"\b_(orig_mod|(checkpoint|fsdp)_wrapped_module)\.")
_WRAPPERS = re.compile(r"\.(token_adapter|base_layer|modules_to_save)(?=\.)")
_TOKENS = ".token_adapter.trainable_tokens_delta"


class Adapter:
    """`factors` and `tokens` go by module, and `replaced`, which were trained whole, by key."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.settings = self._read_settings()
        file = next((folder / name for name in ADAPTER_WEIGHTS if (folder / name).exists()), None)
        if not (stored := read_weights(file or folder / ADAPTER_WEIGHTS[0])[0]):
            self.refuse("it holds no tensors", "save it again")
        self.files = {folder / ADAPTER_CONFIG, *(tensor.path for tensor in stored.values())}
        self.factors: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
        self.tokens: dict[str, StoredTensor] = {}
        self.replaced: dict[str, StoredTensor] = {}
        for key, tensor in stored.items():
            key = (
                _OF_TRAINERS.sub("", key).removeprefix("module.").removeprefix("base_model.model.")
            )
            if match := _PART.fullmatch(key):
                self.factors[match[1]][match[2]] = tensor
            elif key.endswith(_TOKENS):
                self.tokens[key.removesuffix(_TOKENS)] = tensor
            elif ".original_module." not in key:  # which the trained copy beside it replaces
                self.replaced[_WRAPPERS.sub("", key)] = tensor

    def _read_settings(self) -> dict[str, Any]:
        if not (path := self.folder / ADAPTER_CONFIG).is_file():
            raise QuantkitError(f"{path} is missing; name the folder that PEFT saved")
        settings = read_json(path)
        if (kind := settings.get("peft_type")) != "LORA":
            self.refuse(f"it is of the kind {kind}, not LoRA")
        if (start := settings.get("init_lora_weights")) not in INITS_THAT_KEEP_THE_BASE:
            self.refuse(
                f"it began with {start}, which changes the base weights as PiSSA does",
                "save it as plain LoRA, with PEFT's path_initial_model_for_weight_conversion",
            )
        if unknown := [key for key, value in settings.items() if value and key not in _UNDERSTOOD]:
            self.refuse(f"it sets {unknown[0]}")
        patterns = settings.get("alpha_pattern") or {}
        alphas = patterns.values() if isinstance(patterns, dict) else [None]
        if not all(isinstance(a, int | float) for a in (settings.get("lora_alpha"), *alphas)):
            self.refuse("its lora_alpha or alpha_pattern is not a number", "repair it")
        return settings

    def scale(self, name: str, rank: int) -> float:
        """The first pattern that matches the end of the name wins, as in PEFT."""
        patterns = (self.settings.get("alpha_pattern") or {}).items()
        matching = (alpha for end, alpha in patterns if re.fullmatch(rf"(.*\.)?({end})", name))
        alpha = float(next(matching, self.settings["lora_alpha"]))
        return alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)

    def targets_parameter(self, key: str) -> bool:
        return any(
            f".{key}".endswith(f".{t}") for t in self.settings.get("target_parameters") or ()
        )

    def token_ids(self, module: str) -> Any:
        """One list may serve the input embedding, or each module may have its own."""
        ids = self.settings.get("trainable_token_indices")
        if isinstance(ids, dict):
            own = (each for end, each in ids.items() if module.endswith(end))
            return next(own, next(iter(ids.values()), None))  # a tied head has the embedding's
        return ids

    @property
    def heeds_transposition(self) -> bool:
        """Before 0.20, PEFT's releases disagreed on which axis of a stack holds the inputs."""
        version = re.findall(r"\d+", str(self.settings.get("peft_version")))
        return [*map(int, version[:2])] >= [0, 20]

    def refuse(
        self, why: str, remedy: str = "merge it with PEFT's merge_and_unload, and quantize that"
    ) -> NoReturn:
        raise QuantkitError(f"the adapter in {self.folder} cannot be used: {why}; {remedy}")
