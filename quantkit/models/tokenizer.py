"""Load a model's tokenizer from its side files, however they were saved."""

import textwrap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers

from quantkit.checkpoint.files import CONFIG
from quantkit.checkpoint.side_files import write_side_files
from quantkit.checkpoint.sources.hub import Origin
from quantkit.checkpoint.staging import scratch_folder
from quantkit.checkpoint.tensor_file import read_json
from quantkit.errors import QuantkitError

_PROCESSORS_TEMPLATE = "chat_template.json"  # tokenizers do not look there


@contextmanager
def readable_copy(folder: Path, side_files: Mapping[str, Path] | None = None) -> Iterator[Path]:
    """A model's small files as plain UTF-8, since transformers reads no byte order mark.

    `side_files` stand in for the folder's own, as an adapter's tokenizer does.
    """
    with scratch_folder() as copy:
        config = read_json(folder / CONFIG) if (folder / CONFIG).is_file() else {}
        write_side_files(copy, config, side_files or Origin(folder).side_files())
        yield copy


def load_tokenizer(
    folder: Path, purpose: str, trusted: bool = False, side_files: Mapping[str, Path] | None = None
) -> Any:
    try:
        with readable_copy(folder, side_files) as copy:
            tokenizer = transformers.AutoTokenizer.from_pretrained(copy, trust_remote_code=trusted)
            if not tokenizer.chat_template and (copy / _PROCESSORS_TEMPLATE).exists():
                tokenizer.chat_template = read_json(copy / _PROCESSORS_TEMPLATE)["chat_template"]
    except Exception as error:  # each kind of tokenizer fails in its own way
        cause = textwrap.shorten(str(error), 200)
    else:
        # Without its files, a tokenizer may load all the same, and know only special tokens.
        if len(tokenizer) > len(set(tokenizer.all_special_ids)) + 1:
            return tokenizer
        cause = "it has no vocabulary"
    raise QuantkitError(
        f"{purpose} needs the tokenizer in {folder}, which does not load ({cause}); add its files"
    )
