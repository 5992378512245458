"""Check all that a model loads but its tensors' values: configs, tokenizer and other side files."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from quantkit.checkpoint import files
from quantkit.checkpoint.files import CONFIG
from quantkit.checkpoint.manifest import file_checksum
from quantkit.checkpoint.reader import Checkpoint
from quantkit.checkpoint.side_files import is_document, is_of_tokenizer, without_local_paths
from quantkit.checkpoint.sources.hub import Origin
from quantkit.checkpoint.sources.source import plain_config
from quantkit.checkpoint.tensor_file import read_json
from quantkit.errors import QuantkitError
from quantkit.models.opening import SourceModel
from quantkit.models.skeleton import Skeleton
from quantkit.models.tokenizer import load_tokenizer
from quantkit.verification.sentences import SENTENCES

# Tokenizers, processors and sentence-transformers each save their files after the model's.
_SAVED_APART: list[Callable[[str], object]] = [
    is_of_tokenizer,
    re.compile(r"\w*processor_config\.json").fullmatch,
    re.compile(r"modules\.json").fullmatch,
]
_ALSO_LOADED = re.compile(r"(adapter|generation)_config\.json|custom_generate/.*")
_GENERATION = "generation_config.json"
_SAYS_NOTHING = {"transformers_version", "architectures", "torch_dtype"}


def side_file_faults(checkpoint: Checkpoint) -> tuple[list[str], list[str]]:
    """Faults, and notes. A tokenizer or processor may be saved beside a model that had none."""
    faults, notes, listed = [], [], checkpoint.file_checksums
    for name, expected in listed.items():
        if is_document(name) or name.endswith(".md"):
            continue
        if not (path := checkpoint.folder / name).is_file():
            faults.append(f"{name} is missing")
        elif file_checksum(path) != expected:
            faults.append(f"{name} has changed since the checkpoint was written")
    for name in files.names_in(checkpoint.folder) if listed else ():
        kind = next((test for test in _SAVED_APART if test(name)), None)
        if name in listed or re.search(r"\.old\d*$", name):
            continue
        if _ALSO_LOADED.fullmatch(name) or (kind and any(map(kind, listed))):
            faults.append(f"{name} was added since, and changes what loads; move it away")
        elif kind:
            notes.append(f"{name} was saved apart from the weights, and has no checksum.")
    return faults, notes


def check_adapter_is_named(checkpoint: Checkpoint, source: SourceModel) -> None:
    if checkpoint.config().get("quantization_config", {}).get("merged") and not source.is_merged:
        raise QuantkitError(
            f"an adapter was merged into {checkpoint.folder}; name it with --adapter"
        )


def source_faults(
    checkpoint: Checkpoint, skeleton: Skeleton | None, source: SourceModel
) -> tuple[list[str], list[str]]:
    """Where the two differ in meaning, however each was saved; and what could not be compared."""
    ours, theirs = Origin(checkpoint.folder).side_files(), source.side_files
    config = without_local_paths(plain_config(checkpoint.config()))
    faults = list(_config_faults(config, skeleton, source))
    differing = [
        name
        for name in sorted(ours.keys() | theirs.keys())
        if name not in ours.keys() & theirs.keys()
        or file_checksum(ours[name]) != file_checksum(theirs[name])
    ]
    for name in differing:
        if name in ours and name in theirs and not is_document(name):
            faults += [] if is_of_tokenizer(name) else _file_faults(name, ours, theirs)
    if _GENERATION in theirs.keys() - ours.keys() and skeleton and skeleton.model.can_generate():
        faults.append(f"{_GENERATION} of the source is not in the checkpoint")
    changed = [name for name in differing if is_of_tokenizer(name)]
    if not all(any(map(is_of_tokenizer, side)) for side in (ours, theirs)):
        return faults, ["the tokenizer, which only one of the two has"] if changed else []
    if changed and not all(_same_json(ours.get(name), theirs.get(name)) for name in changed):
        faults += _tokenizer_faults(checkpoint.folder, source, changed[0])
    return faults, []


def _config_faults(
    ours: dict[str, Any], skeleton: Skeleton | None, source: SourceModel
) -> Iterator[str]:
    if not (theirs := source.config) or not any(_differences(ours, theirs)):
        return
    if skeleton and source.skeleton:  # saving fills in defaults, and renames older fields
        unnamed = {} if theirs.get("dtype") or theirs.get("torch_dtype") else {"dtype": None}
        ours, theirs = (
            each.model.config.to_dict() | unnamed for each in (skeleton, source.skeleton)
        )
    for key, one, other in _differences(ours, theirs):
        yield f"{CONFIG} has {one!r:.60} for {key}, but the source has {other!r:.60}"


def _differences(
    ours: Mapping[str, Any], theirs: Mapping[str, Any], prefix: str = ""
) -> Iterator[tuple[str, Any, Any]]:
    for key in sorted(ours.keys() | theirs.keys(), key=str):
        one, other = ours.get(key), theirs.get(key)
        if key in _SAYS_NOTHING or str(key).startswith("_") or (key == "dtype" and not other):
            continue
        if isinstance(one, dict) and isinstance(other, dict):
            yield from _differences(one, other, f"{prefix}{key}.")
        elif one != other and repr(one) != repr(other):  # NaN equals NaN
            yield f"{prefix}{key}", one, other


def _file_faults(name: str, ours: Mapping[str, Path], theirs: Mapping[str, Path]) -> list[str]:
    if not name.endswith("config.json"):
        return [] if _same_json(ours[name], theirs[name]) else [f"{name} differs from the source's"]
    # Saving adds and drops fields that hold their default, so only those in both compare. A
    # generation config has no defaults: a field that it lost, such as an end token, is a fault.
    return [
        f"{name} has {one!r:.60} for {key}, but the source has {other!r:.60}"
        for key, one, other in _differences(read_json(ours[name]), read_json(theirs[name]))
        if other is not None and (one is not None or name == _GENERATION)
        if not key.endswith(("_type", "_class"))
    ]


def _same_json(one: Path | None, other: Path | None) -> bool:
    with suppress(ValueError, RecursionError):
        if one and other:
            both = [json.loads(path.read_bytes()) for path in (one, other)]
            first, second = (without_local_paths(v) if isinstance(v, dict) else v for v in both)
            return bool(first == second)
    return False


def _tokenizer_faults(ours: Path, theirs: SourceModel, file: str) -> list[str]:
    try:
        both = [
            load_tokenizer(ours, "verify"),
            load_tokenizer(theirs.path, "verify", False, theirs.side_files),
        ]
    except QuantkitError:
        return [f"{file} of the tokenizer differs from the source's"]
    words = " ".join(sorted(both[1].get_vocab())[:: len(both[1]) // 1000 + 1])
    text = "\n".join([*SENTENCES, words, "Ünï  1234 漢字\t🙂"])
    traits = {
        "vocabulary": [tokenizer.get_vocab() for tokenizer in both],
        "special tokens": [(t.bos_token_id, t.eos_token_id, t.pad_token_id) for t in both],
        "chat template": [tokenizer.chat_template for tokenizer in both],
        "way of splitting text": [tokenizer.encode(text, verbose=False) for tokenizer in both],
    }
    return [
        f"the tokenizer differs from the source's in its {trait}; see {file}"
        for trait, (one, other) in traits.items()
        if one != other
    ]
