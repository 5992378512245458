"""Open a model from a folder, one file or a Hugging Face id, reading only its headers."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from quantkit.checkpoint import files
from quantkit.checkpoint.files import CONFIG as CONFIG
from quantkit.checkpoint.sources import fp8, hub
from quantkit.checkpoint.sources.hub import Location as Location
from quantkit.checkpoint.sources.pickles import read_pickle
from quantkit.checkpoint.sources.quantized import CONFIG_KEYS
from quantkit.checkpoint.tensor_file import StoredTensor, check_fetched, read_header, read_json
from quantkit.errors import QuantkitError


@dataclass(frozen=True)
class Source:
    """Another tool's checkpoint. `config` is empty where there is none."""

    path: Path
    tensors: dict[str, StoredTensor]
    config: dict[str, Any]
    side_files: list[Path]
    weight_files: set[Path] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)

    @property
    def files(self) -> set[Path]:
        return {self.path, *self.side_files, *self.weight_files}


def open_source(location: Location, *, headers_only: bool = False) -> Source:
    """With `headers_only`, weights are not downloaded, so the tensors may not be read."""
    source = open_stored(location, fp8.check_config, headers_only)
    tensors, notes = fp8.as_dense(source.tensors, source.config, source.path)
    return replace(source, tensors=tensors, config=plain_config(source.config), notes=notes)


def plain_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Without what describes the source's weights, or would send transformers to their file."""
    return {k: v for k, v in config.items() if k not in (*CONFIG_KEYS, "transformers_weights")}


def open_stored(
    location: Location,
    check_config: Callable[[Mapping[str, Any], Path], object],
    headers_only: bool = False,
) -> Source:
    """The tensors as they lie in their files. The config is checked before any weights download."""
    repo = None if hub.is_local(location) else os.fspath(location)
    path = hub.fetch_side_files(repo) if repo else Path(location)
    is_folder = path.is_dir()
    folder = path if is_folder else path.parent
    is_whole_model = is_folder or path.name in (files.SINGLE, files.INDEX, files.PICKLE)
    has_config = is_whole_model and os.path.lexists(folder / CONFIG)  # a dead link is reported
    config = read_json(folder / CONFIG) if has_config else {}
    check_config(config, path)
    side_files = files.side_files(folder) if is_folder or config else []
    for side_file in side_files:
        check_fetched(side_file)
        if side_file.name.endswith("config.json"):
            read_json(side_file)
    stored = hub.fetch_headers(repo, folder) if repo and headers_only else None
    if stored is None:
        if repo:
            hub.fetch_weights(repo, folder)
        name = files.choose_weights(os.listdir(folder), folder) if is_folder else path.name
        stored = _read_weights(folder / name)
    if not stored:
        raise QuantkitError(f"{path} holds no tensors; name the model's weights")
    weight_files = {tensor.path for tensor in stored.values()}
    return Source(folder if config else path, stored, config, side_files, weight_files)


def _read_weights(path: Path) -> dict[str, StoredTensor]:
    if not path.name.endswith(files.INDEX_SUFFIX):
        return _read_file(path)
    weight_map = files.read_weight_map(path)
    tensors = {}
    for file in sorted(set(weight_map.values())):
        for name, tensor in _read_file(path.parent / file).items():
            if weight_map.get(name) != file:
                raise QuantkitError(f"{file} holds {name}, but {path} disagrees; fetch both again")
            tensors[name] = tensor
    for name, file in weight_map.items():
        if name not in tensors:
            raise QuantkitError(f"{path} puts {name} in {file}, which lacks it; fetch both again")
    return tensors


def _read_file(path: Path) -> dict[str, StoredTensor]:
    if path.suffix == ".gguf":
        raise QuantkitError(f"{path} is a GGUF file; use the model's safetensors or .bin weights")
    return read_pickle(path) if path.suffix in files.PICKLE_SUFFIXES else read_header(path)[0]
