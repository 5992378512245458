"""The one way in which an output is written: in a hidden folder beside it, and then published.

A new output appears by one rename. One that exists may be a mount point, the working directory, or
in use by a trainer's other ranks, so it stays where it is: the finished files enter it by one
rename, as a hidden folder, and then take their places. Whoever next opens or writes an output
finishes a publication that was killed on the way.
"""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from quantkit.checkpoint import ownership
from quantkit.checkpoint.files import INDEX, as_path
from quantkit.errors import QuantkitError

_LOCK, _INCOMING = "lock", ".quantkit-incoming"
_NEW, _ENTERING = "new", "entering"  # the finished files, before and after the old ones have left
_PATIENCE_SECONDS = 60  # of a reader that meets a live publication


def check_output(output: Path, inputs: Iterable[Path], overwrite: bool) -> None:
    """Refuse an output whose publication would destroy anything that quantkit did not write."""
    target = as_path(output).resolve()
    for path in map(as_path, inputs):
        if any(place.is_relative_to(target) for place in (path.resolve(), _link_itself(path))):
            raise QuantkitError(f"{output} is or holds the source {path}; choose another output")
    if not _entries(output):
        return
    if not ownership.own_files(target) or ownership.holds_another_model(target):
        raise QuantkitError(
            f"{output} is not empty and holds no output of quantkit, or another model beside one; "
            "--overwrite replaces only what quantkit wrote, so choose another output"
        )
    if not overwrite:
        raise QuantkitError(f"{output} is not empty; pass --overwrite or choose another output")


def check_save(output: Path) -> None:
    """A model is saved among any other files, but it replaces only a checkpoint of ours."""
    target = as_path(output).resolve()
    is_export = _entries(output) and ownership.own_files(target)
    if ownership.holds_another_model(target) or (is_export and not ownership.is_checkpoint(target)):
        raise QuantkitError(
            f"{output} holds a model that quantkit did not write, or an export; "
            "saving there would destroy it, so choose another folder"
        )


def _entries(output: Path) -> list[Path]:
    target = as_path(output).resolve()
    if not target.exists():
        return []
    if not target.is_dir():
        raise QuantkitError(f"{output} is a file; the output must be a folder")
    finish_publishing(target)
    return [path for path in target.iterdir() if path != _work_folder(target)]


def _link_itself(path: Path) -> Path:
    return Path(os.path.normpath(path.parent.resolve() / path.name))


@contextmanager
def staged(
    output: Path, inputs: Iterable[Path] | None, overwrite: bool, nbytes: int, key: str = ""
) -> Iterator[Path]:
    """Yield a folder whose files become those of `output` if the block ends well.

    The folder's parent is free for notes. Without `inputs`, a model in memory is being saved.
    """
    sources, target = None if inputs is None else list(inputs), as_path(output).resolve()

    def check() -> None:
        check_save(output) if sources is None else check_output(output, sources, overwrite)

    check()
    with workspace(output, nbytes, key) as new:
        yield new
        ownership.mark_export(new)
        for path in (*new.rglob("*"), new):
            _sync(path)
        check()  # hours may have passed
        if not target.exists():
            new.rename(target)
        else:
            try:
                new.parent.rename(target / _INCOMING)
                _move_in(target)
            finally:
                _move_in(target)  # an interrupt must not leave half of each model
        _sync(target.parent)


@contextmanager
def staged_file(output: Path, nbytes: int) -> Iterator[Path]:
    """The same for one file."""
    with workspace(output, nbytes) as new:
        yield (file := new / output.name)
        _sync(file)
        file.replace(output)


@contextmanager
def workspace(output: Path, nbytes: int, key: str = "") -> Iterator[Path]:
    """A folder on the output's disk, for one run at a time, cleared of what killed runs left.

    With a `key`, the folder and its parent outlast a kill, an interrupt or a full disk, and the
    next run with that key finds them as they were. Otherwise, and after bad input, they disappear.
    """
    work = _work_folder(as_path(output).resolve())
    # Named by key, so that ranks which outlive a killed run cannot write into another run's files.
    new = work / f"run-{key}" / _NEW
    keep = False
    try:
        with _locked(work, output, 0):
            try:
                keep = bool(key) and new.exists()
                _clear(work, spare=new.parent if keep else None)
                _check_room(output, new, nbytes)
                keep = bool(key)
                try:
                    yield new
                except QuantkitError:
                    keep = False
                    raise
                keep = False
            finally:
                if not keep:
                    _clear(work)
                    shutil.rmtree(work, ignore_errors=True)  # NFS keeps the open lock file
    except OSError as error:
        kept = f"; mend that and run again to resume from {work}, or delete it" if keep else ""
        raise QuantkitError(f"could not write {output}: {error}{kept}") from None


def _work_folder(target: Path) -> Path:
    """Beside the output, unless nothing could be renamed from there into it."""
    is_apart = target.is_dir() and (
        os.path.ismount(target) or not os.access(target.parent, os.W_OK)
    )
    return (target if is_apart else target.parent) / f".{target.name}.partial"


def finish_publishing(folder: Path) -> None:
    if (folder / _INCOMING).is_dir():
        work = _work_folder(folder.resolve())
        with _locked(work, folder, _PATIENCE_SECONDS):
            _move_in(folder.resolve())
            if [path.name for path in work.iterdir()] == [_LOCK]:
                shutil.rmtree(work, ignore_errors=True)


def _move_in(target: Path) -> None:
    """It may be stopped anywhere and called again. The index is the last to leave and to enter,
    and the old weights leave first, so no reader can take a mix of two models for one."""
    incoming = target / _INCOMING
    new, entering = incoming / _NEW, incoming / _ENTERING
    if any(path.is_symlink() for path in (incoming, new, entering)):
        raise QuantkitError(f"{incoming} holds a link, so quantkit did not write it; delete it")
    if new.is_dir():
        trash = Path(tempfile.mkdtemp(dir=incoming))  # deleting takes far longer than renaming
        for number, path in enumerate(ownership.replaceable_files(target)):
            path.rename(trash / str(number))
            for parent in path.relative_to(target).parents[:-1]:
                with suppress(OSError):
                    (target / parent).rmdir()
        new.rename(entering)
    if entering.is_dir():
        for name in sorted(ownership.walk(entering), key=lambda name: name == INDEX):
            if ownership.make_way(target, name, entering / name):
                (entering / name).replace(target / name)
        _sync(target)
    shutil.rmtree(incoming, ignore_errors=True)


def _clear(work: Path, spare: Path | None = None) -> None:
    for leftover in sorted(work.iterdir(), reverse=True):
        if leftover.is_dir() and leftover != spare:
            # Renamed first, so that a half-deleted folder is never resumed.
            shutil.rmtree(leftover.rename(work / "trash"))


def _check_room(output: Path, new: Path, nbytes: int) -> None:
    new.mkdir(parents=True, exist_ok=True)
    # Shards start as holes, so only their blocks count. Windows does not tell those.
    needed = nbytes - sum(512 * getattr(path.stat(), "st_blocks", 0) for path in new.iterdir())
    if (free := shutil.disk_usage(new).free) < needed:
        raise QuantkitError(f"{output} needs {needed:,} bytes and its disk has {free:,}; make room")


@contextmanager
def _locked(work: Path, output: Path, patience: float) -> Iterator[None]:
    """The system drops the lock with its process, so a killed run never blocks the next."""
    try:
        held = FileLock(work / _LOCK).acquire(patience)
    except Timeout:
        raise QuantkitError(f"another run is writing {output}; wait for it to end") from None
    with held:
        yield


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder. Those that killed runs left are deleted first, as they may be large."""
    for lock in Path(tempfile.gettempdir()).glob(f"quantkit-scratch-*/{_LOCK}"):
        with suppress(OSError), FileLock(lock).acquire(0):
            if (lock.parent / _NEW).exists():  # else its maker is about to take the lock
                shutil.rmtree(lock.parent)
    with (
        tempfile.TemporaryDirectory(prefix="quantkit-scratch-", ignore_cleanup_errors=True) as name,
        FileLock(Path(name, _LOCK)),
    ):
        (folder := Path(name, _NEW)).mkdir()
        yield folder


def _sync(path: Path) -> None:
    if os.name == "posix" or path.is_file():  # Windows opens no folder
        descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
