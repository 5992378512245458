"""The names in a model's folder, and which of its files hold the weights."""

import os
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from quantkit.checkpoint.tensor_file import check_tensor_count, read_json
from quantkit.errors import QuantkitError

Location = str | os.PathLike[str]

CARD = "README.md"
CONFIG = "config.json"
SINGLE = "model.safetensors"
INDEX_SUFFIX = ".index.json"
INDEX = SINGLE + INDEX_SUFFIX
PIPELINE = "model_index.json"
DIFFUSERS_CLASS = "_class_name"  # a field of the config
DIFFUSERS_SINGLE = f"diffusion_pytorch_{SINGLE}"
PICKLE = "pytorch_model.bin"
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")
WEIGHT_SUFFIXES = (".safetensors", *PICKLE_SUFFIXES)
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
OF_THE_OLD_WEIGHTS = (
    *(CONFIG, ADAPTER_CONFIG, "hf_quant_config.json"),
    *("quantize_config.json", "quant_config.json", "quantization_config.json"),
)
_NOT_WEIGHTS = re.compile(r"\.|adapter_model|training_args|optimizer|scheduler|scaler|rng_state")
_WEIGHTS = re.compile(
    r"(model|pytorch_model|adapter_model|consolidated)([-.].*)?\.(safetensors|bin)"
)
_INDEX_OF_VARIANT = re.compile(r"\.index\.\w+\.json$")  # as in model.safetensors.index.fp16.json
_MOST_IN_SUBFOLDER = 200  # more is a data set or an environment, not a part of the model
MOST_LAYERS = 4096  # in one list, of blocks or of experts
_COUNT = re.compile(r"(^|_)(n|num|encoder|decoder)_(\w+_)?(layers?|blocks|experts)$|^depth$")
_NOT_TEXT = re.compile(
    r"\w+_token_id|temperature|top_[kp]|min_p|\w+_penalty|(max|min)_(length|new_tokens)|num_beams"
    r"|do_sample|use_cache|tie_word_embeddings|no_repeat_ngram_size|suppress_tokens"
)
_FIELD_TYPES: dict[str, Any] = {  # of the fields that are read before transformers sees the config
    "architectures": list,
    "auto_map": dict,
    "model_type": str,
    "dtype": str | dict,
    "torch_dtype": str | dict,
}


class NoWeightsError(QuantkitError):
    """The folder holds no model, as opposed to one that cannot be read."""


def as_path(location: Location) -> Path:
    return Path(os.path.expanduser(location))


def read_config(folder: Path) -> dict[str, Any]:
    config = read_json(folder / CONFIG)
    for field, kind in _FIELD_TYPES.items():
        value = config.get(field)
        items = value if isinstance(value, list) else []
        if not isinstance(value, kind | None) or not all(isinstance(item, str) for item in items):
            raise QuantkitError(f"{folder / CONFIG} has {value!r:.80} for {field}; repair it")
    check_settings(config, folder / CONFIG)
    return config


def check_settings(settings: Mapping[str, Any], path: Path) -> None:
    """Refuse what would fail much later, be misread, or take hours to build."""
    for field, value in settings.items():
        if isinstance(value, dict):
            check_settings(value, path)
        items = value if isinstance(value, list) else [value]
        if _NOT_TEXT.fullmatch(field) and any(isinstance(item, str) for item in items):
            raise QuantkitError(
                f"{path} has the text {value!r:.60} for {field}; write it without quotes"
            )
        if isinstance(value, int) and _COUNT.search(field) and value > MOST_LAYERS:
            raise QuantkitError(
                f"{path} has {value:,} for {field}, over the limit of {MOST_LAYERS:,}; repair it"
            )


def with_setting(config: dict[str, Any], name: str, value: object) -> dict[str, Any]:
    """A multimodal config may hold it at the top, in its text model's part, or in both."""
    if not (text := config.get("text_config")):
        return config | {name: value}
    outer = {name: value} if name in config or isinstance(value, bool) else {}
    return config | outer | {"text_config": text | {name: value}}


def choose_weights(names: Collection[str], where: object) -> str:
    """The one weights file or index to read, in transformers' own order of preference."""
    names = [name for name in names if "/" not in name]
    of_diffusers = DIFFUSERS_SINGLE, DIFFUSERS_SINGLE + INDEX_SUFFIX
    for name in (SINGLE, INDEX, *of_diffusers, PICKLE, PICKLE + INDEX_SUFFIX):
        if name in names and not (name.startswith(PICKLE) and _has_shards(names)):
            return name
    usable = sorted(name for name in names if not _NOT_WEIGHTS.match(name))
    for suffixes in ((".safetensors",), PICKLE_SUFFIXES):
        indexes = tuple(suffix + INDEX_SUFFIX for suffix in suffixes)
        found = [n for n in usable if n.endswith(indexes)]
        found = found or [n for n in usable if _INDEX_OF_VARIANT.sub("", n).endswith(suffixes)]
        found = [n for n in found if is_index(n)] or found
        found = [n for n in found if not n.startswith("consolidated")] or found
        if _has_shards(found, suffixes):
            raise QuantkitError(f"{where} has shards such as {found[0]} but no index; fetch it")
        if len(found) > 1:
            raise QuantkitError(f"{where} holds both {found[0]} and {found[1]}; name one file")
        if found:
            return found[0]
    if found := [name for name in usable if name.endswith(".gguf")]:
        raise NoWeightsError(
            f"{where} holds GGUF files; give `quantkit quantize` one on disk, such as {found[0]}"
        )
    if ADAPTER_CONFIG in names:
        raise NoWeightsError(
            f"{where} holds only an adapter; quantize its base model with --adapter {where}"
        )
    raise NoWeightsError(
        f"{where} has no {', '.join(WEIGHT_SUFFIXES)} file; name the folder that holds the weights"
    )


def _has_shards(names: Collection[str], suffixes: tuple[str, ...] = (".safetensors",)) -> bool:
    return any(name.endswith(suffixes) and re.search(r"-\d+-of-\d+\.", name) for name in names)


def is_index(name: str) -> bool:
    return name.endswith(INDEX_SUFFIX) or bool(_INDEX_OF_VARIANT.search(name))


def weight_files(folder: Path, name: str) -> list[str]:
    """The shards of an index, or else the file itself."""
    return sorted(set(read_weight_map(folder / name).values())) if is_index(name) else [name]


def names_in(folder: Path) -> list[str]:
    """The paths of a folder's files, but for hidden ones. A large subfolder is cut short."""
    names = []
    for path in sorted(folder.iterdir()):
        if not path.is_dir():
            names.append(path.name)
        elif not path.name.startswith("."):
            inside = (Path(place, file) for place, _, files in os.walk(path) for file in files)
            found = islice(inside, _MOST_IN_SUBFOLDER)
            names += [file.relative_to(folder).as_posix() for file in found]
    return visible(names)


def visible(names: Iterable[str]) -> list[str]:
    return [name for name in names if not re.search(r"(^|/)(\.|__pycache__/)", name)]


def is_about_the_weights(name: str) -> bool:
    """Whether an output has a file of its own in this one's place, or is better without it."""
    is_own_index = is_index(name) and "/" not in name
    return is_own_index or name in OF_THE_OLD_WEIGHTS or bool(_WEIGHTS.fullmatch(name))


def is_inside(name: str) -> bool:
    """Whether a relative path stays within its folder."""
    return all(map(is_file_name, name.split("/")))


def listed_in_index(folder: Path) -> list[str]:
    """The side files that a checkpoint of ours was written with."""
    with suppress(QuantkitError):
        match read_json(folder / INDEX):
            case {"metadata": {"quantkit": {"files": dict(names)}}}:
                return list(filter(is_inside, names))
    return []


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
