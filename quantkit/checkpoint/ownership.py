"""Which files of an output folder quantkit wrote, so that `--overwrite` replaces those alone."""

import filecmp
import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path

from quantkit.checkpoint.files import CONFIG, INDEX, is_document
from quantkit.checkpoint.manifest import FORMAT_NAME, file_checksum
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
        for name in sorted(_walk(folder))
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
    return dict.fromkeys([*found, INDEX, CONFIG], "") if found else {}


def keep_users_files(old: Path, new: Path) -> None:
    """Move over whatever was added to `old` or edited there. A second call finishes the first."""
    own = own_files(old)
    for name in list(_walk(old)):
        path, target = old / name, new / name
        if name in own and path.is_file() and own[name] in ("", own[name] and file_checksum(path)):
            continue
        if path.is_file() and target.is_file():
            if filecmp.cmp(path, target, shallow=False):
                continue
            if is_document(name):
                warn(f"{target} is yours, and was kept; check that it still describes the model")
                path.replace(target)
                continue
        if any(parent.is_file() for parent in target.parents):
            target = new / name.replace("/", "-")
        if os.path.lexists(target):
            spare = (Path(f"{target}.old{number or ''}") for number in count())
            target = next(free for free in spare if not os.path.lexists(free))
            warn(f"the new output has a {name} of its own, so yours is now {target}")
        target.parent.mkdir(parents=True, exist_ok=True)
        path.rename(target)


def _walk(folder: Path, prefix: str = "") -> Iterator[str]:
    """Files, links and empty folders."""
    for path in folder.iterdir():
        if path.is_dir() and not path.is_symlink() and any(path.iterdir()):
            yield from _walk(path, f"{prefix}{path.name}/")
        else:
            yield prefix + path.name
