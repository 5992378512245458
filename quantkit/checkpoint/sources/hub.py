"""Find a model on disk, or fetch from Hugging Face only the files that a job needs."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from glob import escape
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
from huggingface_hub.errors import LocalEntryNotFoundError, RevisionNotFoundError

from quantkit.checkpoint import files
from quantkit.checkpoint.tensor_file import StoredTensor, parse_spec
from quantkit.errors import QuantkitError, warn

Location = str | os.PathLike[str]


def as_path(location: Location) -> Path:
    return Path(os.path.expanduser(location))


def is_local(location: Location) -> bool:
    """False for what can only be a Hugging Face id."""
    name = os.fspath(location)
    if name and as_path(name).exists():
        return True
    is_id = isinstance(location, str) and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name, re.ASCII)
    if not is_id or name.endswith(files.WEIGHT_SUFFIXES):
        raise QuantkitError(f"there is no file or folder {name!r}; check the path")
    return False


class Origin:
    """A local path, or a repository at one commit whose files come to `path` as they are needed.

    Making one fetches only the small files: enough to refuse a model before its weights.
    `client` has options of `snapshot_download`, such as `token`.
    """

    def __init__(
        self,
        location: Location,
        revision: str | None = None,
        subfolder: str | None = None,
        **client: Any,
    ) -> None:
        inside = PurePosixPath(subfolder or "")
        if inside.is_absolute() or ".." in inside.parts:
            raise QuantkitError(
                f"the subfolder {subfolder!r} lies outside the model; name one in it"
            )
        self.repo = "" if is_local(location) else os.fspath(location)
        self._prefix = "".join(f"{part}/" for part in inside.parts)
        self._commit, self._listed, self._client = "", list[str](), client
        if not self.repo and revision not in (None, "main"):
            raise QuantkitError(f"{location} is on disk, so it has no revision {revision!r}")
        self.path = (self._fetch_small_files(revision) if self.repo else as_path(location)) / inside
        if subfolder and not self.path.exists():
            raise QuantkitError(f"{location} has no model in the subfolder {subfolder!r}")

    def _fetch_small_files(self, revision: str | None) -> Path:
        prefix = escape(self._prefix)
        patterns = [prefix + pattern for pattern in files.SIDE_FILES]
        with _explained(self.repo, revision):
            try:
                root = self._download(revision, patterns, ignore_patterns=f"{prefix}*/*")
            except LocalEntryNotFoundError as error:
                # Offline, the client refuses a snapshot that lacks a file of the patterns, and
                # transformers fetches no licence or model card.
                try:
                    root = self._download(revision, [], local_files_only=True)
                except LocalEntryNotFoundError:
                    raise error from None
                if not (huggingface_hub.is_offline_mode() or self._client.get("local_files_only")):
                    warn(f"not all of {self.repo} could be fetched, so its cached files are used")
            else:
                self._list(Path(root).name)
        self._commit = Path(root).name
        return Path(root)

    def _download(self, revision: str | None, patterns: list[str], **options: Any) -> str:
        options |= {"revision": revision, "allow_patterns": patterns}
        return str(huggingface_hub.snapshot_download(self.repo, **self._client | options))

    def _list(self, commit: str) -> None:
        if not self._client.get("local_files_only"):
            with suppress(Exception):  # out of reach, so what the cache holds will have to do
                token = self._client.get("token")
                listed = huggingface_hub.list_repo_files(self.repo, revision=commit, token=token)
                inside = (name for name in listed if name.startswith(self._prefix))
                self._listed = [name.removeprefix(self._prefix) for name in inside]

    def names(self, folder: Path) -> list[str]:
        """The model's files, fetched or not."""
        return self._listed or files.names_in(folder)

    def fetch(self, names: Iterable[str]) -> None:
        absent = [escape(self._prefix + name) for name in names if not (self.path / name).exists()]
        if self.repo and absent:
            with _explained(self.repo):
                self._download(self._commit, absent)

    def fetch_weights(self, name: str) -> None:
        """A weights file, or the shards of an index."""
        if self.repo:
            self.fetch(files.weight_files(self.path, name))

    def fetch_headers(self, name: str) -> dict[str, StoredTensor]:
        """The tensors of safetensors files, which cannot be read since they are not fetched."""
        tensors = {}
        for file in files.weight_files(self.path, name):
            with _explained(self.repo):
                header = huggingface_hub.HfApi().parse_safetensors_file_metadata(
                    self.repo, self._prefix + file, revision=self._commit
                )
                for key, tensor in header.tensors.items():
                    spec = parse_spec(tensor.dtype, tensor.shape)
                    tensors[key] = StoredTensor(spec, self.path / file, 0)
        return tensors


def locate(
    location: Location, revision: str | None = None, subfolder: str | None = None, **client: Any
) -> Path:
    """A local path, with the whole model downloaded first if need be."""
    origin = Origin(location, revision, subfolder, **client)
    if origin.repo:
        names = origin.names(origin.path)
        origin.fetch(files.choose_side_files(origin.path, names))
        adapter = [name for name in files.ADAPTER_WEIGHTS if name in names][:1]
        origin.fetch(adapter)
        with suppress(QuantkitError) if adapter else nullcontext():  # an adapter may stand alone
            origin.fetch_weights(files.choose_weights(names, location))
    return origin.path


@contextmanager
def _explained(repo: str, revision: str | None = None) -> Iterator[None]:
    try:
        yield
    except RevisionNotFoundError:
        raise QuantkitError(
            f"{repo} has no revision {revision!r}; name one of its branches, tags or commits"
        ) from None
    except Exception as error:  # the client lets its HTTP library's own errors through
        cause = str(error).strip().partition("\n")[0]
        at = f" at the revision {revision!r}" if revision else ""
        raise QuantkitError(
            f"{repo} is not a local path, and Hugging Face did not serve it{at} ({cause}); "
            "check the name, or run `hf auth login` if the model is gated"
        ) from None
