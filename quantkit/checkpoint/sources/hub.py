"""Find a model on disk, or fetch from Hugging Face only the files that a job needs."""

import os
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
from huggingface_hub import errors

from quantkit.checkpoint import files, side_files
from quantkit.checkpoint.files import Location, as_path
from quantkit.checkpoint.staging import finish_publishing
from quantkit.checkpoint.tensor_file import StoredTensor, parse_spec
from quantkit.errors import QuantkitError, warn

_DOWNLOADS_AT_ONCE = 8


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
    """A local path, or a repository at one commit whose files come to `folder` as they are needed.

    Making one fetches only the config: enough to refuse a model before its weights. A mirror may
    serve no list of files, and the cache has none. There, each file is asked for by its name.
    `client` has options of `hf_hub_download`, such as `token`.
    """

    def __init__(
        self,
        location: Location,
        revision: str | None = None,
        subfolder: str | None = None,
        **client: Any,
    ) -> None:
        inside = PurePosixPath(subfolder or "")
        if not files.is_inside(str(inside)) and inside.parts:
            raise QuantkitError(
                f"the subfolder {subfolder!r} lies outside the model; name one in it"
            )
        self.repo = "" if is_local(location) else os.fspath(location)
        self._prefix = "".join(f"{part}/" for part in inside.parts)
        self._revision, self._client = revision, client
        self._listed: list[str] | None = None
        self._absence: Exception | None = None
        if not self.repo and revision not in (None, "main"):
            raise QuantkitError(f"{location} is on disk, so it has no revision {revision!r}")
        path = self._open_repository() if self.repo else as_path(location) / inside
        if path is None or not path.exists():
            where = f" in the subfolder {subfolder!r}" if subfolder else ""
            raise QuantkitError(f"{location} has no model{where}")
        self.path, self.folder = path, path if path.is_dir() else path.parent
        # For advice. The snapshot may lack the weights, and `convert` takes an id only on its own.
        self.argument = self.repo or str(path)
        if self.repo and (subfolder or revision not in (None, "main")):
            self.argument = f"$(hf download {self.repo} --revision {revision or 'main'} --quiet)"
            self.argument += f"/{inside}" if subfolder else ""
        if not self.repo:
            finish_publishing(self.folder)

    def _open_repository(self) -> Path | None:
        unreachable: Exception | None = None
        try:
            if not self._client.get("local_files_only"):
                token = self._client.get("token")
                listed = huggingface_hub.list_repo_files(
                    self.repo, revision=self._revision, token=token
                )
                ours = (name for name in listed if name.startswith(self._prefix))
                self._listed = files.visible(name.removeprefix(self._prefix) for name in ours)
        except errors.HfHubHTTPError:
            pass  # the first download tells why, unless only the list is not served
        except Exception as error:  # the client lets its HTTP library's own errors through
            self._client |= {"local_files_only": True}
            unreachable = None if huggingface_hub.is_offline_mode() else error
        first = [files.CONFIG, files.ADAPTER_CONFIG, files.PIPELINE]
        first += [files.SINGLE, files.INDEX, files.PICKLE]
        if self._listed is not None:  # any file tells where the snapshot lies: take a small one
            first = sorted(self._listed, key=lambda n: (n not in first[:2], n != files.CARD))[:1]
        for name in first:
            if found := self._download(name):
                if unreachable:
                    warn(f"{self.repo} is out of reach, so its cached files are used")
                if self._listed is not None:
                    self._revision = found.parents[(self._prefix + name).count("/")].name
                return found.parents[name.count("/")]
        if cause := unreachable or self._absence:
            with self._explained():
                raise cause
        return None

    def _download(self, name: str) -> Path | None:
        """None if the repository has no such file."""
        with self._explained():
            try:
                file, revision = self._prefix + name, self._revision
                return Path(
                    huggingface_hub.hf_hub_download(
                        self.repo, file, revision=revision, **self._client
                    )
                )
            except errors.EntryNotFoundError as error:
                cause = error.__cause__ if isinstance(error, FileNotFoundError) else error
                status = getattr(getattr(cause, "response", None), "status_code", None)
                is_absent = status in (403, 404) or self._client.get("local_files_only")
                if not is_absent or self._listed is not None:
                    raise
                self._absence = self._absence or error
                return None

    def within(self, subfolder: str) -> "Origin":
        if not self.repo:
            return Origin(self.folder, None, subfolder)
        return Origin(self.repo, self._revision, self._prefix + subfolder, **self._client)

    def names(self) -> list[str]:
        """The model's files as far as they are known, fetched or not."""
        return files.names_in(self.folder) if self._listed is None else self._listed

    def fetch(self, names: Iterable[str]) -> list[str]:
        """Those of the files that exist, which are then on disk."""
        names = [name for name in names if files.is_inside(name)]
        if self._listed is not None:
            names = [name for name in names if name in self._listed]
        if self.repo:
            with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
                list(pool.map(self._download, (n for n in names if not (self.path / n).exists())))
        paths = {name: self.folder / name for name in names}
        return [n for n, path in paths.items() if os.path.lexists(path) and not path.is_dir()]

    def side_files(self, include: Iterable[str] = ()) -> dict[str, Path]:
        """Those that travel with the weights, by their place in the folder."""
        names = self.names()
        chosen = side_files.choose_side_files(self.folder, names, self.fetch)
        chosen += side_files.included(include, names, self.fetch)
        return {name: self.folder / name for name in sorted(chosen)}

    def weights(self) -> str:
        """The name of the weights file or of their index. An index is fetched."""
        if self.repo and self._listed is None:
            usual = files.INDEX, files.SINGLE, files.PICKLE + files.INDEX_SUFFIX, files.PICKLE
            of_diffusers = files.DIFFUSERS_SINGLE + files.INDEX_SUFFIX, files.DIFFUSERS_SINGLE
            any(self.fetch([name]) for name in (*usual, *of_diffusers))
        name = files.choose_weights(self.names(), self.repo or self.folder)
        self.fetch([name] if files.is_index(name) else [])
        return name

    def adapter(self) -> list[str]:
        """The files of an adapter that lies in the folder, fetched."""
        config = self.fetch([files.ADAPTER_CONFIG])
        weights = (found for name in files.ADAPTER_WEIGHTS if (found := self.fetch([name])))
        return config and config + next(weights, [])

    def fetch_weights(self, name: str) -> None:
        """A weights file, or the shards of an index."""
        if self.repo:
            self.fetch(files.weight_files(self.path, name))

    def fetch_headers(self, name: str) -> dict[str, StoredTensor]:
        """The tensors of safetensors files, which cannot be read since they are not fetched."""
        tensors = {}
        for file in files.weight_files(self.path, name):
            with self._explained():
                header = huggingface_hub.HfApi().parse_safetensors_file_metadata(
                    self.repo, self._prefix + file, revision=self._revision
                )
                for key, tensor in header.tensors.items():
                    spec = parse_spec(tensor.dtype, tensor.shape)
                    tensors[key] = StoredTensor(spec, self.path / file, 0)
        return tensors

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except errors.RevisionNotFoundError:
            raise QuantkitError(
                f"{self.repo} has no revision {self._revision!r}; "
                "name one of its branches, tags or commits"
            ) from None
        except errors.GatedRepoError:
            raise QuantkitError(
                f"{self.repo} is gated; ask for access on its page, and run `hf auth login`"
            ) from None
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            is_unknown = isinstance(
                error, errors.RepositoryNotFoundError | errors.EntryNotFoundError
            )
            if is_unknown and self._listed is None:
                at = f" at the revision {self._revision!r}" if self._revision else ""
                raise QuantkitError(
                    f"{self.repo} is not a local path, and Hugging Face did not serve it{at} "
                    f"({cause}); check the name, or run `hf auth login` if the model is private"
                ) from None
            raise QuantkitError(f"could not download {self.repo}: {cause}") from None


def locate(
    location: Location, revision: str | None = None, subfolder: str | None = None, **client: Any
) -> Path:
    """A local path, with the whole model downloaded first if need be."""
    origin = Origin(location, revision, subfolder, **client)
    if origin.repo and not origin.fetch([files.CONFIG]) and origin.fetch([files.PIPELINE]):
        origin.fetch(name for name in origin.names() if "/" in name)  # its components
    elif origin.repo:
        origin.side_files()
        with (
            suppress(files.NoWeightsError) if origin.adapter() else nullcontext()
        ):  # it may be alone
            origin.fetch_weights(origin.weights())
        origin.fetch(files.listed_in_index(origin.path))
    return origin.path
