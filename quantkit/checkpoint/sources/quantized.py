"""Recognise a folder that another tool quantized, and say what to do with it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from quantkit.checkpoint.files import CONFIG
from quantkit.checkpoint.tensor_file import read_json


def quantization_settings(folder: Path) -> dict[str, Any]:
    """From config.json, or from the file of its own that older writers use. Empty if dense."""
    config = read_json(folder / CONFIG) if (folder / CONFIG).is_file() else {}
    found = config.get("quantization_config") or config.get("compression_config")
    for name, method in (("quantize_config.json", "gptq"), ("quant_config.json", "awq")):
        if not found and (folder / name).is_file():
            found = {"quant_method": method} | read_json(folder / name)
    return found if isinstance(found, dict) else {}


def import_advice(settings: Mapping[str, Any], location: object) -> str | None:
    method = settings.get("quant_method")
    if method not in ("gptq", "awq", "compressed-tensors"):
        return None
    return f"it is {method}, so run `quantkit convert {location} OUTPUT --to quantkit`"
