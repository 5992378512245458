"""Results that wait on disk, under a checksum, and may outlast a killed run."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch

from quantkit.checkpoint.manifest import new_checksum
from quantkit.running.ranks import Ranks

T = TypeVar("T")
_DIGEST_BYTES = 8


def save(value: object, path: Path) -> None:
    """Through a buffer, since torch reports a full disk as a RuntimeError without a cause."""
    torch.save(value, buffer := io.BytesIO())
    with (partial := path.with_suffix(".partial")).open("wb") as file:
        file.writelines([new_checksum(buffer.getbuffer()).digest(), buffer.getbuffer()])
    partial.replace(path)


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


class Store:
    """Rank 0's files, as all ranks see them."""

    def __init__(self, folder: Path, ranks: Ranks) -> None:
        self.folder, self.ranks, self.is_mine = folder, ranks, ranks.rank == 0

    def path(self, name: str) -> Path:
        return self.folder / f"{name}.pt"

    def has(self, name: str) -> bool:
        return self.ranks.gather(self.is_mine and _read(self.path(name)) is not None)[0]

    def load(self, name: str) -> Any:
        return self.ranks.gather(load(self.path(name)) if self.is_mine else None)[0]

    def save(self, name: str, value: object) -> None:
        if self.is_mine:
            save(value, self.path(name))

    def remember(self, name: str, make: Callable[[], T]) -> T:
        """What an earlier run made, or else a new one."""
        if self.has(name):
            found: T = self.load(name)
            return found
        self.save(name, made := make())
        return made
