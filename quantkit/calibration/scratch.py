"""Results that wait on disk, under a checksum, and may outlast a killed run."""

import io
from pathlib import Path
from typing import Any

import torch

from quantkit.checkpoint.manifest import new_checksum

_DIGEST_BYTES = 8


def save(value: object, path: Path) -> None:
    """Through a buffer, since torch reports a full disk as a RuntimeError without a cause."""
    torch.save(value, buffer := io.BytesIO())
    with (partial := path.with_suffix(".partial")).open("wb") as file:
        file.writelines([new_checksum(buffer.getbuffer()).digest(), buffer.getbuffer()])
    partial.replace(path)


def is_sound(path: Path) -> bool:
    return _read(path) is not None


def load(path: Path) -> Any:
    if (data := _read(path)) is None:
        raise OSError(f"{path} was damaged or removed during the run")
    return torch.load(io.BytesIO(data), weights_only=True)


def _read(path: Path) -> bytes | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        digest, data = file.read(_DIGEST_BYTES), file.read()
    return data if new_checksum(data).digest() == digest else None
