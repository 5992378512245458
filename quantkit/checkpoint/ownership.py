"""Which files of an output folder quantkit wrote, so that a new output replaces those alone."""

import filecmp
import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path

from quantkit.checkpoint.files import (
    CONFIG,
    INDEX,
    SINGLE,
    NoWeightsError,
    choose_weights,
    read_weight_map,
)
from quantkit.checkpoint.manifest import FORMAT_NAME, file_checksum
from quantkit.checkpoint.side_files import is_document
from quantkit.checkpoint.tensor_file import read_json, write_json
from quantkit.errors import QuantkitError, warn

# An export's list of files is in its index, which any tool that saves a model there replaces.
_EXPORT, _NO_INDEX = "quantkit_export", ".quantkit.json"
_WEIGHTS = ".safetensors", ".gguf"  # too large to checksum again


def is_checkpoint(folder: Path) -> bool:
    """Any one mark will do, so that damage to the others is reported as damage."""
    return (
        _holds(folder / CONFIG, b'"quant_method": "quantkit"')
        or _holds(folder / INDEX, b'"quantkit": {')
        or bool(_shards(folder))
    )


def _holds(path: Path, mark: bytes) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return mark in file.read(1 << 20)


def _shards(folder: Path) -> list[str]:
    return [p.name for p in folder.glob("model-*.safetensors") if _holds(p, b'"quantkit":"{')]


def mark_export(folder: Path) -> None:
    """List the files of a finished folder, unless it is a checkpoint, which lists its own."""
    if is_checkpoint(folder):
        return
    record = folder / (INDEX if (folder / INDEX).exists() else _NO_INDEX)
    contents = read_json(record) if record.exists() else {}
    files = {
        name: "" if name.endswith(_WEIGHTS) or name == INDEX else file_checksum(folder / name)
        for name in sorted(walk(folder))
    }
    contents.setdefault("metadata", {})[_EXPORT] = {"files": files}
    write_json(record, contents)


def own_files(folder: Path) -> dict[str, str]:
    """What quantkit wrote there, with the checksum of each file that a user may have edited."""
    for record in (INDEX, _NO_INDEX):
        with suppress(QuantkitError):
            metadata = read_json(folder / record).get("metadata")
            match isinstance(metadata, dict) and (
                metadata.get(FORMAT_NAME) or metadata.get(_EXPORT)
            ):
                case {"files": dict(files), "shards": dict(shards)}:
                    return files | dict.fromkeys([*shards, *_shards(folder), record], "")
                case {"files": dict(files)}:
                    return files | {record: ""}
    found = _shards(folder)  # of a checkpoint whose index is damaged
    with suppress(QuantkitError):
        if {*read_weight_map(folder / INDEX).values()} - {*found}:
            return {}  # the index is of another model, which was saved over ours
    return dict.fromkeys([*found, INDEX, CONFIG], "") if found else {}


def adopt(folder: Path, name: str) -> None:
    """Count a file of a checkpoint as unedited, once quantkit itself has rewritten it."""
    index = read_json(folder / INDEX)
    index["metadata"][FORMAT_NAME]["files"][name] = file_checksum(folder / name)
    write_json(draft := folder / f".{INDEX}", index)
    draft.replace(folder / INDEX)


def holds_another_model(folder: Path) -> bool:
    """Whether a checkpoint there would hide another tool's weights, or take their config."""
    own = own_files(folder)
    if any((folder / name).exists() and name not in own for name in (SINGLE, INDEX)):
        return True
    if own or not (folder / CONFIG).exists():
        return False
    try:
        return bool(choose_weights([path.name for path in folder.iterdir()], folder))
    except QuantkitError as error:
        return not isinstance(error, NoWeightsError)


def replaceable_files(folder: Path) -> list[Path]:
    """Those that quantkit wrote and nobody edited: the weights first, and their list last."""
    own = own_files(folder)
    paths = {name: folder / name for name in walk(folder) if name in own}
    unedited = [
        path
        for name, path in paths.items()
        if path.is_file() and (not own[name] or own[name] == file_checksum(path))
    ]
    return sorted(unedited, key=lambda p: (p.name in (INDEX, _NO_INDEX), p.suffix not in _WEIGHTS))


def make_way(folder: Path, name: str, new: Path) -> bool:
    """Move aside whatever of the user's stands in a new file's place. False if theirs stays."""
    target = folder / name
    if target.is_file() and filecmp.cmp(target, new, shallow=False):
        return True
    if target.is_file() and is_document(name):
        warn(f"{target} is yours, and was kept; check that it still describes the model")
        return False
    for part in [*Path(name).parents[-2::-1], Path(name)]:
        path = folder / part
        is_folder = path != target and path.is_dir() and not path.is_symlink()
        if os.path.lexists(path) and not is_folder:
            spares = (Path(f"{path}.old{number or ''}") for number in count())
            spare = path.rename(next(free for free in spares if not os.path.lexists(free)))
            warn(f"the new output has a {part} of its own, so yours is now {spare}")
    target.parent.mkdir(parents=True, exist_ok=True)
    return True


def walk(folder: Path) -> Iterator[str]:
    """Files, and links to files. No link to a folder is followed."""
    for place, _, names in os.walk(folder):
        yield from (Path(place, name).relative_to(folder).as_posix() for name in names)
