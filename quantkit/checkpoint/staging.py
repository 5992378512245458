"""Build an output folder beside its final place, and publish it by rename."""

import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from quantkit.checkpoint.files import SINGLE
from quantkit.checkpoint.ownership import keep_users_files, mark_export, own_files
from quantkit.checkpoint.sources.hub import as_path
from quantkit.errors import QuantkitError

_LOCK = "lock"


def check_output(output: Path, inputs: Iterable[Path], overwrite: bool) -> None:
    """Refuse an output whose publication would destroy anything that quantkit did not write."""
    target = as_path(output).resolve()
    for path in map(as_path, inputs):
        if any(place.is_relative_to(target) for place in (path.resolve(), _link_itself(path))):
            raise QuantkitError(f"{output} is or holds the source {path}; choose another output")
    if Path.cwd().is_relative_to(target):
        raise QuantkitError(f"{output} is or holds the working directory; name a new folder")
    if not target.exists():
        return
    if not target.is_dir():
        raise QuantkitError(f"{output} is a file; the output must be a folder")
    if target.is_mount():
        raise QuantkitError(
            f"{output} is a mount point, which cannot be replaced; name a subfolder"
        )
    if not any(target.iterdir()):
        return
    if not own_files(target) or (target / SINGLE).exists():
        raise QuantkitError(
            f"{output} is not empty and holds no output of quantkit, or another model beside one; "
            "--overwrite replaces only what quantkit wrote, so choose another output"
        )
    if not overwrite:
        raise QuantkitError(f"{output} is not empty; pass --overwrite or choose another output")


def _link_itself(path: Path) -> Path:
    return Path(os.path.normpath(path.parent.resolve() / path.name))


@contextmanager
def staged(
    output: Path, inputs: Iterable[Path], overwrite: bool, nbytes: int, key: str = ""
) -> Iterator[Path]:
    """Yield a folder that becomes `output` if the block ends well. Its parent is free for notes.

    With a `key`, both outlast a kill, an interrupt or a full disk, and the next run with that key
    finds them as they were. Otherwise, and after bad input, they disappear.
    """
    inputs = list(inputs)
    check_output(output, inputs, overwrite)
    target = as_path(output).resolve()
    work = target.with_name(f".{target.name}.partial")
    # Named by key, so that ranks which outlive a killed run cannot write into another run's files.
    new, old = work / f"run-{key}" / "new", work / "old"
    keep = False
    try:
        with _locked(work, output):
            try:
                _restore(old, target)
                keep = bool(key) and new.exists()
                check_output(output, inputs, overwrite)
                _clear(work, spare=new.parent if keep else None)
                _check_room(output, new, nbytes)
                keep = bool(key)
                try:
                    yield new
                except QuantkitError:
                    keep = False
                    raise
                mark_export(new)
                for path in (*new.rglob("*"), new):
                    _sync(path)
                check_output(output, inputs, overwrite)  # hours may have passed
                if target.exists():
                    target.rename(old)
                new.rename(target)
                keep = False
                _sync(target.parent)
            finally:
                _restore(old, target)
                if not keep:
                    _clear(work)
                    shutil.rmtree(work, ignore_errors=True)  # NFS keeps the open lock file
    except OSError as error:
        kept = f"; mend that and run again to resume from {work}, or delete it" if keep else ""
        raise QuantkitError(f"could not write {output}: {error}{kept}") from None


def _restore(old: Path, target: Path) -> None:
    """Undo a publication that stopped between its two renames, or finish one that passed both."""
    if old.exists() and target.exists():
        keep_users_files(old, target)
    elif old.exists():
        old.rename(target)


def _clear(work: Path, spare: Path | None = None) -> None:
    for leftover in sorted(work.iterdir(), reverse=True):
        if leftover.is_dir() and leftover != spare:
            # Renamed first, so that a half-deleted folder is never restored or resumed.
            shutil.rmtree(leftover.rename(work / "trash"))


def _check_room(output: Path, new: Path, nbytes: int) -> None:
    new.mkdir(parents=True, exist_ok=True)
    needed = nbytes - sum(512 * path.stat().st_blocks for path in new.iterdir())
    if (free := shutil.disk_usage(new).free) < needed:
        raise QuantkitError(f"{output} needs {needed:,} bytes and its disk has {free:,}; make room")


@contextmanager
def _locked(work: Path, output: Path) -> Iterator[None]:
    """The kernel drops the lock with its process, so a killed run never blocks the next."""
    work.mkdir(parents=True, exist_ok=True)
    with (work / _LOCK).open("a") as lock:  # NFS locks only what is open for writing
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # A run that was just ending may have deleted the file that we locked.
            is_ours = os.path.samestat(os.fstat(lock.fileno()), (work / _LOCK).stat())
        except (BlockingIOError, FileNotFoundError):
            is_ours = False
        if not is_ours:
            raise QuantkitError(f"another run is writing {output}; wait for it to end")
        yield


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
