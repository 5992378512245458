"""Fetch from Hugging Face only the files that a job needs."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from glob import escape
from pathlib import Path

import huggingface_hub

from quantkit.checkpoint import files
from quantkit.checkpoint.tensor_file import StoredTensor, parse_spec
from quantkit.errors import QuantkitError

Location = str | os.PathLike[str]


def is_local(location: Location) -> bool:
    """False for what can only be a Hugging Face id."""
    name = os.fspath(location)
    if name and Path(name).exists():
        return True
    is_id = isinstance(location, str) and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name, re.ASCII)
    if not is_id or name.endswith(files.WEIGHT_SUFFIXES):
        raise QuantkitError(f"there is no file or folder {name!r}; check the path")
    return False


def locate(location: Location) -> Path:
    """A local path, downloaded first if need be."""
    if is_local(location):
        return Path(location)
    repo = os.fspath(location)
    return fetch_weights(repo, fetch_side_files(repo))


def fetch_side_files(repo: str) -> Path:
    """The config, the indexes and the tokenizer: enough to refuse a model before its weights."""
    download = partial(huggingface_hub.snapshot_download, repo)
    with _explained(repo):
        folder = Path(download(allow_patterns=list(files.SIDE_FILES), ignore_patterns="*/*"))
        if (folder / "chat_template.jinja").exists():
            download(revision=folder.name, allow_patterns=f"{files.TEMPLATES}/*.jinja")
    return folder


def fetch_weights(repo: str, folder: Path) -> Path:
    """One copy of the weights, from the commit that `folder` holds."""
    names = [_weights_name(repo, folder)]
    if names[0].endswith(files.INDEX_SUFFIX):
        names = sorted(set(files.read_weight_map(folder / names[0]).values()))
    if absent := [escape(name) for name in names if not (folder / name).exists()]:
        with _explained(repo):
            huggingface_hub.snapshot_download(repo, revision=folder.name, allow_patterns=absent)
    return folder


def fetch_headers(repo: str, folder: Path) -> dict[str, StoredTensor] | None:
    """Tensors that cannot be read, from headers alone. None unless the weights are safetensors."""
    if _weights_name(repo, folder) not in (files.SINGLE, files.INDEX):
        return None
    with _explained(repo):
        found = huggingface_hub.get_safetensors_metadata(repo, revision=folder.name)
        return {
            name: StoredTensor(parse_spec(tensor.dtype, tensor.shape), folder / file, 0)
            for file, header in found.files_metadata.items()
            for name, tensor in header.tensors.items()
        }


def _weights_name(repo: str, folder: Path) -> str:
    names = os.listdir(folder)
    if not {files.SINGLE, files.INDEX} & set(names) and not huggingface_hub.is_offline_mode():
        with _explained(repo):
            names = huggingface_hub.list_repo_files(repo, revision=folder.name)
    return files.choose_weights([name for name in names if "/" not in name], repo)


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client lets its HTTP library's own errors through
        cause = str(error).strip().partition("\n")[0]
        raise QuantkitError(
            f"{repo} is not a local path, and Hugging Face did not serve it ({cause}); "
            "check the name, or run `hf auth login` if the model is gated"
        ) from None
