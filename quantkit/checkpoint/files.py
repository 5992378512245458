"""Which files of a model folder hold its weights, and which travel with them."""

import os
import re
from collections.abc import Collection
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path
from typing import Any

from quantkit.checkpoint.tensor_file import check_fetched, check_tensor_count, parse_json, read_json
from quantkit.errors import QuantkitError

CONFIG = "config.json"
SINGLE = "model.safetensors"
INDEX_SUFFIX = ".index.json"
INDEX = SINGLE + INDEX_SUFFIX
PICKLE = "pytorch_model.bin"
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")
WEIGHT_SUFFIXES = (".safetensors", *PICKLE_SUFFIXES)
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_DOCUMENTS = ("*.md", "README*", "LICEN[CS]E*", "[Ll]icen[cs]e*", "NOTICE*", "COPYING*")
SIDE_FILES = (
    *("*.json", "*.txt", "*.jinja", "*.py", "*.yaml", "*.yml", *_DOCUMENTS),
    *("*.model", "*.model.v[0-9]*", "*.spm", "*.tiktoken", "*.tokenizer", "*.codes", "*.vocab"),
)
_ABOUT_THE_OLD_WEIGHTS = (
    *(CONFIG, ADAPTER_CONFIG, "hf_quant_config.json"),
    *("quantize_config.json", "quant_config.json", "quantization_config.json"),
)
_NOT_WEIGHTS = re.compile(r"\.|adapter_model|training_args|optimizer|scheduler|scaler|rng_state")
_ANY_WEIGHTS = (*WEIGHT_SUFFIXES, ".onnx", ".gguf", ".h5", ".msgpack", ".ot", ".tflite", ".mlmodel")
_MOST_IN_SUBFOLDER = 200  # more is a data set or an environment, not a part of the model
_FIELD_TYPES: dict[str, Any] = {  # of the fields that are read before transformers sees the config
    "architectures": list,
    "auto_map": dict,
    "model_type": str,
    "dtype": str | dict,
    "torch_dtype": str | dict,
}


def read_config(folder: Path) -> dict[str, Any]:
    config = read_json(folder / CONFIG)
    for field, kind in _FIELD_TYPES.items():
        value = config.get(field)
        items = value if isinstance(value, list) else []
        if not isinstance(value, kind | None) or not all(isinstance(item, str) for item in items):
            raise QuantkitError(f"{folder / CONFIG} has {value!r:.80} for {field}; repair it")
    return config


def choose_weights(names: Collection[str], where: object) -> str:
    """The one weights file or index to read, in transformers' own order of preference."""
    names = [name for name in names if "/" not in name]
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
    if ADAPTER_CONFIG in names:
        raise QuantkitError(
            f"{where} holds only an adapter; quantize its base model with --adapter {where}"
        )
    raise QuantkitError(
        f"{where} has no {', '.join(WEIGHT_SUFFIXES)} file; name the folder that holds the weights"
    )


def _has_shards(names: Collection[str], suffixes: tuple[str, ...] = (".safetensors",)) -> bool:
    return any(name.endswith(suffixes) and re.search(r"-\d+-of-\d+\.", name) for name in names)


def weight_files(folder: Path, name: str) -> list[str]:
    """The shards of an index, or else the file itself."""
    is_index = name.endswith(INDEX_SUFFIX)
    return sorted(set(read_weight_map(folder / name).values())) if is_index else [name]


def names_in(folder: Path) -> list[str]:
    """The paths of a folder's files, but for hidden ones. A large subfolder is cut short."""
    names = []
    for path in sorted(folder.iterdir()):
        if not path.is_dir():
            names.append(path.name)
        elif not path.name.startswith("."):
            inside = (Path(place, file) for place, _, files in os.walk(path) for file in files)
            names += [str(p.relative_to(folder)) for p in islice(inside, _MOST_IN_SUBFOLDER + 1)]
    return [name for name in names if not _is_hidden(name)]


def _is_hidden(name: str) -> bool:
    return any(part.startswith(".") or part == "__pycache__" for part in name.split("/"))


def choose_side_files(folder: Path, names: Collection[str]) -> list[str]:
    """Tokenizer, processor, template, code and licence files, and sentence-transformers' modules.

    Any other subfolder that holds weights is taken for another copy of the model.
    """
    inside: dict[str, list[str]] = {}
    for name in sorted(name for name in names if not _is_hidden(name)):
        inside.setdefault(name.partition("/")[0] if "/" in name else "", []).append(name)
    chosen = [
        name
        for name in inside.pop("", [])
        if _matches(name, SIDE_FILES)
        and name not in _ABOUT_THE_OLD_WEIGHTS
        and not name.endswith(INDEX_SUFFIX)
    ]
    modules = _module_folders(folder / "modules.json") if "modules.json" in chosen else set()
    for subfolder, files in inside.items():
        if subfolder in modules:
            chosen += files
        elif len(files) <= _MOST_IN_SUBFOLDER and not any(f.endswith(_ANY_WEIGHTS) for f in files):
            chosen += [name for name in files if _matches(name, SIDE_FILES)]
    return chosen


def _module_folders(path: Path) -> set[str]:
    check_fetched(path)
    modules = parse_json(path.read_bytes(), path, list)
    return {str(m.get("path")).partition("/")[0] for m in modules if isinstance(m, dict)}


def side_files(folder: Path) -> dict[str, Path]:
    """Those that travel with the weights, by their place in the folder."""
    return {name: folder / name for name in choose_side_files(folder, names_in(folder))}


def left_behind(names: Collection[str], taken: Collection[str]) -> list[str]:
    """The other files, with a subfolder of which nothing is taken as one name."""
    entered = {name.partition("/")[0] for name in taken}
    rest = (n for n in {*names} - {*taken, *_ABOUT_THE_OLD_WEIGHTS} if not _is_hidden(n))
    places = ((name, *name.partition("/")[:2]) for name in rest)
    return sorted({name if top in entered else top + slash for name, top, slash in places})


def is_document(name: str) -> bool:
    """Whether it is for people alone, so that editing it changes nothing that loads."""
    return _matches(name, _DOCUMENTS)


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name.rpartition("/")[2], pattern) for pattern in patterns)


def is_file_name(name: object) -> bool:
    """Whether an index's `name` is a file of its own folder."""
    if not isinstance(name, str) or name in ("", ".", "..") or {"/", "\0"} & set(name):
        return False
    try:
        return len(os.fsencode(name)) < 256
    except UnicodeEncodeError:
        return False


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
