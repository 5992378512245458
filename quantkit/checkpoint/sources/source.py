"""Open a model from a folder, one file or a Hugging Face id, reading only its headers."""

import os
import re
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from quantkit.checkpoint import files
from quantkit.checkpoint.files import CONFIG, Location
from quantkit.checkpoint.side_files import left_behind, without_local_paths
from quantkit.checkpoint.sources import bitsandbytes, fp8, gguf, hub
from quantkit.checkpoint.sources.pickles import read_pickle
from quantkit.checkpoint.sources.quantized import (
    CONFIG_KEYS,
    advice,
    is_fp8,
    quantize_reads,
    refuse_gguf,
    settings_in,
)
from quantkit.checkpoint.staging import scratch_folder
from quantkit.checkpoint.tensor_file import StoredTensor, read_header, read_json
from quantkit.errors import QuantkitError
from quantkit.weight import FLOAT_DTYPES

_OF_A_QUANTIZER = re.compile(
    r"[._](qweight|W_q|packed|blocks|scales|codes|absmax|SCB|zero_point)$|weight_(\w+_)?scale"
)


@dataclass(frozen=True)
class Source:
    """Another tool's checkpoint. `config` is empty where there is none."""

    path: Path
    tensors: dict[str, StoredTensor]
    config: dict[str, Any]
    side_files: dict[str, Path]
    weight_files: set[Path] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)
    repo: str = ""  # its Hugging Face id, if it came from there
    is_merged: bool = False  # with an adapter
    scratch: object = None  # any files that were made for it last as long as this does

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tensor.spec.shape for name, tensor in self.tensors.items()}

    @property
    def files(self) -> set[Path]:
        return {self.path, *self.side_files.values(), *self.weight_files}


def open_source(
    location: Location,
    revision: str | None = None,
    subfolder: str | None = None,
    *,
    headers_only: bool = False,
    include: Iterable[str] = (),
) -> Source:
    """With `headers_only`, weights are not downloaded, so the tensors may not be read."""
    if not subfolder and gguf.is_gguf(path := files.as_path(location)):
        return _open_gguf(path)
    source = open_stored(location, _check_readable, headers_only, revision, subfolder, include)
    tensors, notes = bitsandbytes.as_dense(source.tensors, source.config)
    tensors, said = fp8.as_dense(tensors, source.config, source.path)
    config = without_local_paths(plain_config(source.config))
    return replace(source, tensors=tensors, config=config, notes=[*source.notes, *notes, *said])


def _open_gguf(path: Path) -> Source:
    stack = ExitStack()
    folder = stack.enter_context(scratch_folder())
    weakref.finalize(stack, stack.pop_all().close)
    notes = gguf.write_dense(path, folder)
    return replace(open_source(folder), weight_files={path}, notes=notes, scratch=stack)


def check_unpacked(config: Mapping[str, Any], origin: hub.Origin) -> None:
    """Refuse by the config alone, which needs no download of weights."""
    if (settings := settings_in(config)) and not is_fp8(settings):
        step = advice(settings, origin.argument)
        raise QuantkitError(f"{origin.repo or origin.path} is already quantized; {step}")


def _check_readable(config: Mapping[str, Any], origin: hub.Origin, name: str) -> None:
    """A trainer that merged into a quantized model may leave its config beside dense weights."""
    settings = settings_in(config)
    if not settings or quantize_reads(settings):
        return
    if settings.get("transform_config") or (origin.repo and ".safetensors" not in name):
        check_unpacked(config, origin)
    stored = origin.fetch_headers(name) if origin.repo else read_weights(origin.folder / name)[0]
    for key, tensor in stored.items():
        is_codes = tensor.spec.dtype not in FLOAT_DTYPES and key.endswith(("weight", "_proj"))
        if is_codes or _OF_A_QUANTIZER.search(key):
            check_unpacked(config, origin)


def plain_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Without what describes the source's weights, or would send transformers to their file."""
    return {
        key: plain_config(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in (*CONFIG_KEYS, "transformers_weights")
    }


def open_stored(
    location: Location,
    check_config: Callable[[Mapping[str, Any], hub.Origin, str], object],
    headers_only: bool = False,
    revision: str | None = None,
    subfolder: str | None = None,
    include: Iterable[str] = (),
) -> Source:
    """The tensors as they lie in their files. The config is checked before any weights download."""
    origin = hub.Origin(location, revision, subfolder)
    path, folder, is_folder = origin.path, origin.folder, origin.path.is_dir()
    origin.fetch(files.OF_THE_OLD_WEIGHTS)
    is_whole_model = is_folder or path.name in (files.SINGLE, files.INDEX, files.PICKLE)
    has_config = is_whole_model and os.path.lexists(folder / CONFIG)  # a dead link is reported
    config = files.read_config(folder) if has_config else {}
    name = origin.weights() if is_folder else path.name
    check_config(config, origin, name)
    is_alone = not is_folder and not config  # a bare file, whose neighbours mean nothing
    side_files = origin.side_files(include) if include or not is_alone else {}
    if generation := side_files.get("generation_config.json"):
        files.check_settings(read_json(generation), generation)
    adapter = [] if is_alone else origin.adapter()
    hides_shapes = settings_in(config).get("quant_method") == "bitsandbytes"  # within its tensors
    if origin.repo and headers_only and ".safetensors" in name and not hides_shapes:
        stored, notes = origin.fetch_headers(name), list[str]()
    else:
        origin.fetch_weights(name)
        stored, notes = read_weights(folder / name)
    if not stored:
        raise QuantkitError(f"{path} holds no tensors; name the model's weights")
    weight_files = {tensor.path for tensor in stored.values()}
    taken = {name, *side_files, *adapter, *(file.name for file in weight_files)}
    notes += [] if is_alone else left_behind(origin.names(), taken)
    path = folder if config else path
    return Source(path, stored, config, side_files, weight_files, notes, origin.repo)


def read_weights(path: Path) -> tuple[dict[str, StoredTensor], list[str]]:
    """The tensors of a file or an index, and notes for the user."""
    refuse_gguf(path)
    if path.suffix in files.PICKLE_SUFFIXES:
        return read_pickle(path)
    if not files.is_index(path.name):
        return read_header(path)[0], []
    weight_map = files.read_weight_map(path)
    tensors, notes = {}, []
    for file in sorted(set(weight_map.values())):
        if files.is_index(file):
            raise QuantkitError(f"{path} lists the index {file} as a shard; fetch it again")
        found, said = read_weights(path.parent / file)
        notes += said
        for name, tensor in found.items():
            if weight_map.get(name) != file:
                raise QuantkitError(f"{file} holds {name}, but {path} disagrees; fetch both again")
            tensors[name] = tensor
    for name, file in weight_map.items():
        if name not in tensors:
            raise QuantkitError(f"{path} puts {name} in {file}, which lacks it; fetch both again")
    return tensors, notes
