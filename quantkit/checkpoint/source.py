"""Find a model's files, from a folder, one file or a Hugging Face id, and read their headers."""

import os
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import huggingface_hub

from quantkit.checkpoint.tensor_file import StoredTensor, read_header, read_json
from quantkit.errors import QuantkitError

Location = str | os.PathLike[str]

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_SIDE_FILES = (
    *("*.json", "*.txt", "*.md", "*.model", "*.spm", "*.tiktoken", "*.jinja", "*.py"),
    *("LICEN[CS]E*", "NOTICE*"),
)


@dataclass(frozen=True)
class Source:
    """A dense checkpoint. `config` is empty where there is none."""

    path: Path
    tensors: dict[str, StoredTensor]
    config: dict[str, Any]
    side_files: list[Path]

    @property
    def files(self) -> set[Path]:
        return {self.path, *self.side_files, *(tensor.path for tensor in self.tensors.values())}


def open_source(location: Location) -> Source:
    path = locate(location)
    if path.name == _SINGLE and path.is_file() and path.with_name(CONFIG).is_file():
        path = path.parent  # the whole model, so its config says what the tensors are
    if path.is_dir():
        config = read_json(path / CONFIG) if (path / CONFIG).exists() else {}
        source = Source(path, _read_folder(path), config, side_files(path))
    elif path.suffix in (".bin", ".pt", ".pth", ".gguf"):
        raise QuantkitError(f"{path} is not a safetensors file; save the model as safetensors")
    else:
        source = Source(path, read_header(path)[0], {}, [])
    if not source.tensors:
        raise QuantkitError(f"{path} holds no tensors")
    if source.config.get("quantization_config") or any(
        tensor.spec.dtype.is_floating_point and tensor.spec.dtype.itemsize == 1
        for tensor in source.tensors.values()
    ):
        raise QuantkitError(f"{path} is already quantized; use the original, dense checkpoint")
    return source


def locate(location: Location) -> Path:
    """A local path. What is not one is taken as a Hugging Face id, and downloaded."""
    name = os.fspath(location)
    if name and Path(name).exists():
        return Path(name)
    if not isinstance(location, str) or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name):
        raise QuantkitError(f"there is no file or folder {name!r}")
    folder = _download(name, [*_SIDE_FILES, _SINGLE])
    if (folder / INDEX).exists():
        _download(name, sorted(set(read_weight_map(folder / INDEX).values())))
    return folder


def _download(repo: str, patterns: list[str]) -> Path:
    try:
        folder = huggingface_hub.snapshot_download(
            repo, allow_patterns=patterns, ignore_patterns="*/*"
        )
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise QuantkitError(
            f"{repo} is not a local path, and Hugging Face did not serve it ({cause}); "
            "check the name, or run `hf auth login` if the model is gated"
        ) from None
    return Path(folder)


def side_files(folder: Path) -> list[Path]:
    """Tokenizer, processor, template and licence files: what travels with the weights."""
    return [
        path
        for path in sorted(folder.iterdir())
        if path.is_file()
        and any(fnmatchcase(path.name, pattern) for pattern in _SIDE_FILES)
        and path.name != CONFIG
        and not path.name.endswith(".index.json")
    ]


def is_file_name(name: object) -> bool:
    """Whether an index's `name` stays inside its folder."""
    return (
        isinstance(name, str) and name.isprintable() and name.strip(".") != "" and "/" not in name
    )


def read_weight_map(index: Path) -> dict[str, str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise QuantkitError(f"{index} has no weight_map; fetch it again")
    for name, file in weight_map.items():
        if not is_file_name(file):
            raise QuantkitError(f"{index} puts {name} in {file!r}, which is outside its folder")
    return weight_map


def _read_folder(folder: Path) -> dict[str, StoredTensor]:
    if (folder / _SINGLE).exists():  # transformers prefers it to an index too
        return read_header(folder / _SINGLE)[0]
    if (folder / INDEX).exists():
        return _read_shards(folder / INDEX)
    files = sorted(folder.glob("*.safetensors"))
    if not files:
        raise QuantkitError(f"{folder} has no .safetensors file; save the model as safetensors")
    if len(files) > 1 or re.search(r"-\d+-of-\d+$", files[0].stem):
        raise QuantkitError(f"{folder} has shards but no {INDEX}; fetch it, or name one file")
    return read_header(files[0])[0]


def _read_shards(index: Path) -> dict[str, StoredTensor]:
    weight_map = read_weight_map(index)
    tensors = {}
    for file in sorted(set(weight_map.values())):
        for name, tensor in read_header(index.parent / file)[0].items():
            if weight_map.get(name) != file:
                raise QuantkitError(f"{file} holds {name}, but {index} disagrees; fetch both again")
            tensors[name] = tensor
    for name, file in weight_map.items():
        if name not in tensors:
            raise QuantkitError(f"{index} puts {name} in {file}, which lacks it; fetch both again")
    return tensors
