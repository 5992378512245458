"""The progress bar of every long job."""

from collections.abc import Iterable
from typing import NoReturn

from tqdm import tqdm

from quantkit.checkpoint.manifest import Entry


def progress_bar(action: str, entries: Iterable[Entry], shown: bool) -> "tqdm[NoReturn]":
    """On stderr, counting bytes of the dense source."""
    total = sum(entry.source.nbytes for entry in entries)
    return tqdm(desc=action, total=total, unit="B", unit_scale=True, disable=not shown)
