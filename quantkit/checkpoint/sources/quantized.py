"""Recognise a folder that another tool quantized, and say what to do with it."""

from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from quantkit.checkpoint.files import CONFIG
from quantkit.checkpoint.tensor_file import read_json
from quantkit.errors import QuantkitError

CONFIG_KEYS = ("quantization_config", "compression_config")
USE_THE_ORIGINAL = "quantize the original model instead"
LOSS_IS_THERE = (
    "What that format lost stays lost, so the original model would give a better result."
)
# compressed-tensors' formats that import, and those that `quantize` reads.
_PACKED_FORMATS = "pack-quantized", "mxfp4-pack-quantized", "nvfp4-pack-quantized"
_FP8_FORMATS = "float-quantized", "naive-quantized", "mxfp8-quantized"
_FP8_METHODS = "fp8", "fbgemm_fp8", "mxfp8"
_NVFP4_ALGORITHMS = "NVFP4", "W4A16_NVFP4", "MIXED_PRECISION"  # of ModelOpt
_FP8_ALGORITHMS = "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "MXFP8"


def library(name: str) -> Any:
    """Another format's own package, which is one of our extras too."""
    try:
        return import_module(name)
    except ImportError:
        raise QuantkitError(
            f"this format needs the {name} package; install quantkit's extra, [{name}]"
        ) from None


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
    if not found and (path := folder / "hf_quant_config.json").is_file():
        found = {"quant_method": "modelopt"} | read_json(path)
    return found


def _formats_in(settings: Mapping[str, Any]) -> list[Any]:
    """That of each of compressed-tensors' groups."""
    groups = settings.get("config_groups")
    each = groups.values() if isinstance(groups, dict) and groups else [{}]
    return [(isinstance(g, dict) and g.get("format")) or settings.get("format") for g in each]


def _algorithm(settings: Mapping[str, Any]) -> Any:
    inner = settings.get("quantization")
    return (inner if isinstance(inner, dict) else settings).get("quant_algo")


def is_fp8(settings: Mapping[str, Any]) -> bool:
    return not settings.get("transform_config") and (
        settings.get("quant_method") in _FP8_METHODS
        or all(kind in _FP8_FORMATS for kind in _formats_in(settings))
        or _algorithm(settings) in _FP8_ALGORITHMS
    )


def quantize_reads(settings: Mapping[str, Any]) -> bool:
    """Whether `quantize` takes such weights, as the dense values that they stand for."""
    is_4_bit = settings.get("quant_method") == "bitsandbytes" and settings.get("load_in_4bit")
    return is_fp8(settings) or bool(is_4_bit)


def importer_of(settings: Mapping[str, Any]) -> str | None:
    """The name of the reader that `convert --to quantkit` has for such weights."""
    method = settings.get("quant_method")
    if _algorithm(settings) in _NVFP4_ALGORITHMS:
        return "modelopt"
    if method == "compressed-tensors":
        packed = [kind for kind in _formats_in(settings) if kind not in _FP8_FORMATS]
        imports = packed and all(kind in _PACKED_FORMATS for kind in packed)
        return "compressed-tensors" if imports and not settings.get("transform_config") else None
    return str(method) if method in ("gptq", "awq", "mxfp4") else None


def _describe(settings: Mapping[str, Any]) -> str:
    details = [_algorithm(settings), *_formats_in(settings)]
    details += ["transform_config"] * bool(settings.get("transform_config"))
    details += ["8 bits"] * bool(settings.get("load_in_8bit"))
    listed = ", ".join(dict.fromkeys(str(detail) for detail in details if detail))
    return f"{settings.get('quant_method') or 'of an unknown kind'}{listed and f' ({listed})'}"


def advice(settings: Mapping[str, Any], location: object) -> str:
    """The next step for a folder with these settings. None of the steps leads to another."""
    if not settings:
        return "make one with `quantkit quantize`"
    if settings.get("quant_method") == "quantkit":
        step = f"use it as it is, or {USE_THE_ORIGINAL}"
    elif importer_of(settings):
        step = f"run `quantkit convert {location} OUTPUT --to quantkit`"
    elif quantize_reads(settings):
        step = f"run `quantkit quantize {location} OUTPUT`"
    else:
        step = USE_THE_ORIGINAL
    return f"it is {_describe(settings)}, so {step}"
