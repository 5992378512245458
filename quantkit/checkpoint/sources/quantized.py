"""Recognise a folder that another tool quantized, and say what to do with it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from quantkit.checkpoint.files import CONFIG
from quantkit.checkpoint.tensor_file import read_json

CONFIG_KEYS = ("quantization_config", "compression_config")


def settings_in(config: Mapping[str, Any]) -> dict[str, Any]:
    """At the top of the config, or in a part of it such as `text_config`."""
    parts = [part for part in (config, *config.values()) if isinstance(part, Mapping)]
    found: object = next((part[key] for part in parts for key in CONFIG_KEYS if part.get(key)), {})
    return found if isinstance(found, dict) else {"quant_method": found}


def quantization_settings(folder: Path) -> dict[str, Any]:
    """From config.json, or from the file of its own that older writers use. Empty if dense."""
    found = settings_in(read_json(folder / CONFIG) if (folder / CONFIG).is_file() else {})
    for name, method in (("quantize_config.json", "gptq"), ("quant_config.json", "awq")):
        if not found and (folder / name).is_file():
            found = {"quant_method": method} | read_json(folder / name)
    return found


def import_advice(settings: Mapping[str, Any], location: object) -> str | None:
    method = settings.get("quant_method")
    if method not in ("gptq", "awq", "compressed-tensors"):
        return None
    return f"it is {method}, so run `quantkit convert {location} OUTPUT --to quantkit`"
