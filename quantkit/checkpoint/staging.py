"""Build an output folder beside its final place, and publish it by rename."""

import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from quantkit.checkpoint.source import INDEX
from quantkit.errors import QuantkitError


def check_output(output: Path, inputs: Iterable[Path], overwrite: bool) -> None:
    """Refuse an output whose publication would destroy anything but an earlier checkpoint."""
    target = output.resolve()
    for path in inputs:
        if path.resolve().is_relative_to(target):
            raise QuantkitError(f"{output} is or holds the source {path}; choose another output")
    if Path.cwd().is_relative_to(target):
        raise QuantkitError(f"{output} is or holds the working directory; name a new folder")
    if not target.exists():
        return
    if not target.is_dir():
        raise QuantkitError(f"{output} is a file; the output must be a folder")
    contents = list(target.iterdir())
    if contents and (target / INDEX not in contents or any(path.is_dir() for path in contents)):
        raise QuantkitError(
            f"{output} is not empty, and --overwrite replaces only a folder that holds a "
            "checkpoint and no subfolders; choose another output"
        )
    if contents and not overwrite:
        raise QuantkitError(f"{output} is not empty; pass --overwrite or choose another output")


@contextmanager
def staged(output: Path, inputs: Iterable[Path], overwrite: bool, nbytes: int) -> Iterator[Path]:
    """Yield an empty folder that becomes `output` if the block ends well, and else disappears."""
    inputs = list(inputs)
    check_output(output, inputs, overwrite)
    target = output.resolve()
    work = target.with_name(f".{target.name}.partial")
    new, old = work / "new", work / "old"
    try:
        with _locked(work, output):
            if old.exists() and not target.exists():  # a run was killed between its two renames
                old.rename(target)
            try:
                for leftover in work.iterdir():
                    shutil.rmtree(leftover)
                if (free := shutil.disk_usage(work).free) < nbytes:
                    raise QuantkitError(
                        f"{output} needs {nbytes:,} bytes and its disk has {free:,}; make room"
                    )
                new.mkdir()
                yield new
                for path in (*new.iterdir(), new):
                    _sync(path)
                check_output(output, inputs, overwrite)  # hours may have passed
                if target.exists():
                    target.rename(old)
                new.rename(target)
                _sync(target.parent)
            finally:
                if old.exists() and not target.exists():
                    old.rename(target)
                shutil.rmtree(work)
    except OSError as error:
        raise QuantkitError(f"could not write {output}: {error}") from None


@contextmanager
def _locked(work: Path, output: Path) -> Iterator[None]:
    """The kernel drops the lock with its process, so a killed run never blocks the next."""
    work.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(work, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise QuantkitError(f"another run is writing {output}; wait for it to end") from None
        yield
    finally:
        os.close(descriptor)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
