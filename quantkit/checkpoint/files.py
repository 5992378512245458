"""Which files of a model folder hold its weights, and which travel with them."""

import re
from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import Path

from quantkit.checkpoint.tensor_file import check_tensor_count, read_json
from quantkit.errors import QuantkitError

CONFIG = "config.json"
SINGLE = "model.safetensors"
INDEX_SUFFIX = ".index.json"
INDEX = SINGLE + INDEX_SUFFIX
PICKLE = "pytorch_model.bin"
PICKLE_SUFFIXES = (".bin", ".pt", ".pth")
WEIGHT_SUFFIXES = (".safetensors", *PICKLE_SUFFIXES)
TEMPLATES = "additional_chat_templates"  # the one subfolder that tokenizers save
SIDE_FILES = (
    *("*.json", "*.txt", "*.md", "*.jinja", "*.py"),
    *("*.model", "*.model.v[0-9]*", "*.spm", "*.tiktoken", "*.tokenizer", "*.codes", "*.vocab"),
    *("LICEN[CS]E*", "[Ll]icen[cs]e*", "NOTICE*", "COPYING*"),
)
_ABOUT_THE_OLD_WEIGHTS = (
    *(CONFIG, "adapter_config.json", "hf_quant_config.json"),
    *("quantize_config.json", "quant_config.json", "quantization_config.json"),
)
_NOT_WEIGHTS = re.compile(r"\.|adapter_model|training_args|optimizer|scheduler|scaler|rng_state")


def choose_weights(names: Collection[str], where: object) -> str:
    """The one weights file or index to read, in transformers' own order of preference."""
    for name in (SINGLE, INDEX, PICKLE, PICKLE + INDEX_SUFFIX):
        if name in names and not (name.startswith(PICKLE) and _has_shards(names)):
            return name
    usable = sorted(name for name in names if not _NOT_WEIGHTS.match(name))
    for suffixes in ((".safetensors",), PICKLE_SUFFIXES):
        indexes = tuple(suffix + INDEX_SUFFIX for suffix in suffixes)
        found = [n for n in usable if n.endswith(indexes)]
        found = found or [n for n in usable if n.endswith(suffixes)]
        found = [n for n in found if not n.startswith("consolidated")] or found
        if _has_shards(found, suffixes):
            raise QuantkitError(f"{where} has shards such as {found[0]} but no index; fetch it")
        if len(found) > 1:
            raise QuantkitError(f"{where} holds both {found[0]} and {found[1]}; name one file")
        if found:
            return found[0]
    if "adapter_config.json" in names:
        raise QuantkitError(f"{where} holds only an adapter; merge it into its base model first")
    raise QuantkitError(
        f"{where} has no {', '.join(WEIGHT_SUFFIXES)} file; name the folder that holds the weights"
    )


def _has_shards(names: Collection[str], suffixes: tuple[str, ...] = (".safetensors",)) -> bool:
    return any(name.endswith(suffixes) and re.search(r"-\d+-of-\d+\.", name) for name in names)


def side_files(folder: Path) -> list[Path]:
    """Tokenizer, processor, template and licence files."""
    return [
        path
        for path in sorted([*folder.iterdir(), *folder.glob(f"{TEMPLATES}/*.jinja")])
        if any(fnmatchcase(path.name, pattern) for pattern in SIDE_FILES)
        and not path.is_dir()
        and path.name not in _ABOUT_THE_OLD_WEIGHTS
        and not path.name.endswith(INDEX_SUFFIX)
        and not path.name.startswith(".")
    ]


def side_name(path: Path) -> str:
    """A side file's place within a checkpoint."""
    return f"{TEMPLATES}/{path.name}" if path.parent.name == TEMPLATES else path.name


def is_file_name(name: object) -> bool:
    """Whether an index's `name` stays inside its folder."""
    return (
        isinstance(name, str)
        and name.isprintable()
        and name.strip(".") != ""
        and len(name.encode()) < 256
        and not {"/", "\\"} & set(name)
    )


def read_weight_map(index: Path) -> dict[str, str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise QuantkitError(f"{index} has no weight_map; fetch it again")
    check_tensor_count(len(weight_map), index)
    for name, file in weight_map.items():
        if not is_file_name(file):
            raise QuantkitError(
                f"{index} puts {name} in {file!r}, which is outside its folder; repair the index"
            )
    return weight_map
