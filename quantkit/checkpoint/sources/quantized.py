"""Recognise a folder that another tool quantized, and say what to do with it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from quantkit.checkpoint.files import CONFIG
from quantkit.checkpoint.tensor_file import read_json
from quantkit.errors import QuantkitError
from quantkit.schemes import Scheme

CONFIG_KEYS = ("quantization_config", "compression_config")
USE_THE_ORIGINAL = "quantize the original model instead"
LOSS_IS_THERE = (
    "What that format lost stays lost, so the original model would give a better result."
)
GPTQ_WIDTHS = 3, 4, 8
# compressed-tensors' formats that import, and those that `quantize` reads.
_INTEGERS = "pack-quantized"
_PACKED_FORMATS = _INTEGERS, "mxfp4-pack-quantized", "nvfp4-pack-quantized"
_FP8_FORMATS = "float-quantized", "naive-quantized", "mxfp8-quantized"
_FP8_METHODS = "fp8", "fbgemm_fp8", "mxfp8"
_NVFP4_ALGORITHMS = "NVFP4", "W4A16_NVFP4", "MIXED_PRECISION"  # of ModelOpt
_FP8_ALGORITHMS = "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "MXFP8"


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


def _groups(settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Those of compressed-tensors, each with its format."""
    groups = settings.get("config_groups")
    listed = groups.values() if isinstance(groups, dict) and groups else [{}]
    each = (group if isinstance(group, dict) else {} for group in listed)
    return [group | {"format": group.get("format") or settings.get("format")} for group in each]


def _algorithm(settings: Mapping[str, Any]) -> Any:
    inner = settings.get("quantization")
    return (inner if isinstance(inner, dict) else settings).get("quant_algo")


def is_fp8(settings: Mapping[str, Any]) -> bool:
    return not settings.get("transform_config") and (
        settings.get("quant_method") in _FP8_METHODS
        or all(group["format"] in _FP8_FORMATS for group in _groups(settings))
        or _algorithm(settings) in _FP8_ALGORITHMS
    )


def quantize_reads(settings: Mapping[str, Any]) -> bool:
    """Whether `quantize` takes such weights, as the dense values that they stand for."""
    is_4_bit = settings.get("quant_method") == "bitsandbytes" and settings.get("load_in_4bit")
    return is_fp8(settings) or bool(is_4_bit)


def gptq_layout(settings: Mapping[str, Any]) -> Any:
    named = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    return "marlin" if settings.get("is_marlin_format") else named


def importer_of(settings: Mapping[str, Any]) -> str | None:
    """The name of the reader that `convert --to quantkit` has for such weights."""
    if _algorithm(settings) in _NVFP4_ALGORITHMS:
        return "modelopt"
    method = settings.get("quant_method")
    is_known = method in ("gptq", "awq", "compressed-tensors", "mxfp4")
    return str(method) if is_known and not is_fp8(settings) and not _obstacles(settings) else None


def _obstacles(settings: Mapping[str, Any]) -> list[str]:
    """What the config alone says against an import, so that no advice leads to a refusal."""
    found = [key for key in ("transform_config", "rotation", "adapter") if settings.get(key)]
    match settings.get("quant_method"):
        case "gptq":
            layout = gptq_layout(settings)
            found += [f"the format {layout!r}"] * (layout not in ("gptq", "gptq_v2"))
            found += _odd_sizes(settings.get("bits", 4), settings.get("group_size"), GPTQ_WIDTHS)
        case "awq":
            layout = str(settings.get("version") or settings.get("format") or "gemm").lower()
            found += [f"the format {layout!r}"] * (layout != "gemm")
            bits = settings.get("bits", settings.get("w_bit", 4))
            found += _odd_sizes(bits, settings.get("group_size", settings.get("q_group_size")), [4])
        case "compressed-tensors":
            for group in _groups(settings):
                if group["format"] not in (*_PACKED_FORMATS, *_FP8_FORMATS):
                    found.append(f"the format {group['format']!r}")
                elif group["format"] == _INTEGERS and isinstance(own := group.get("weights"), dict):
                    found += [key for key in group if key.endswith("activations") and group[key]]
                    found += _odd_sizes(own.get("num_bits"), own.get("group_size"), Scheme.widths())
        case "bitsandbytes" if settings.get("load_in_8bit"):
            found.append("8 bits")
    return list(dict.fromkeys(found))


def _odd_sizes(bits: Any, group_size: Any, widths: Sequence[int]) -> list[str]:
    is_odd = isinstance(group_size, int) and group_size > 0 and group_size % 32 != 0
    return [f"{bits!r} bits"] * (bits not in widths) + [f"groups of {group_size}"] * is_odd


def refuse_gguf(path: Path) -> None:
    if path.suffix.lower() == ".gguf" and not path.is_dir():
        raise QuantkitError(f"{path} is a GGUF file, so run `quantkit quantize {path} OUTPUT`")


def advice(settings: Mapping[str, Any], location: object) -> str:
    """The next step for a folder with these settings."""
    if not settings:
        return "make one with `quantkit quantize`"
    kind = settings.get("quant_method") or "of an unknown kind"
    if kind == "quantkit":  # an import may have no dense original
        return (
            f"use it as it is, or {USE_THE_ORIGINAL}; if there is none, quantize what "
            f"`quantkit convert {location} OUTPUT --to dense` writes"
        )
    if importer_of(settings):
        step = f"run `quantkit convert {location} OUTPUT --to quantkit`"
    elif quantize_reads(settings):
        step = f"run `quantkit quantize {location} OUTPUT`"
    else:
        step = USE_THE_ORIGINAL
    details = ", ".join(map(str, filter(None, [_algorithm(settings), *_obstacles(settings)])))
    return f"it is {kind}{details and f' with {details}'}, so {step}"
