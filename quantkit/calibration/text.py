"""Windows of tokens from a user's text."""

import json
import re
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer

from quantkit.checkpoint.files import CONFIG, Location
from quantkit.checkpoint.side_files import write_side_files
from quantkit.checkpoint.sources.hub import Origin
from quantkit.checkpoint.staging import scratch_folder
from quantkit.checkpoint.tensor_file import read_json
from quantkit.errors import QuantkitError, warn_once
from quantkit.running.runner import BlockRunner

WINDOW = 512
_FEWEST_TO_CALIBRATE = 512
_CHARACTERS_PER_TOKEN = 16  # far above any tokenizer's mean
_CHARACTERS_SAMPLED = 1 << 23  # the start of a file, that calibration spreads its windows over
_CHARACTERS_AT_ONCE = 1 << 17  # a tokenizer takes some 250 bytes for each
_LONGEST_LINE = 1 << 25
_TEXT_SUFFIXES = ".txt", ".md", ".json", ".jsonl", ".ndjson"


def window_length(model: BlockRunner) -> int:
    limit = getattr(model.model.config.get_text_config(), "max_position_embeddings", None)
    if not limit or limit < 0:
        return WINDOW
    return int(
        min(WINDOW, limit if model.weights.skeleton.is_causal else limit - 2)
    )  # RoBERTa starts at 2


def spread(total: int, count: int) -> Tensor:
    """Up to `count` numbers below `total`, evenly spaced."""
    count = min(count, total)
    return torch.arange(count) * total // count


def calibration_windows(
    model: BlockRunner, file: Location, count: int, trusted: bool = False
) -> Tensor:
    """From all over the text, since neighbouring windows say much the same."""
    tokenizer, length = tokenizer_of(model, trusted), window_length(model)
    before = frame(tokenizer)[0]
    rows = _sampled_rows(model, tokenizer, Path(file), count, length - len(before))
    return _framed(rows, before, [])


def passages(
    model: BlockRunner, file: Location, count: int, cuts: Iterable[int], trusted: bool
) -> list[Tensor]:
    """For an encoder: batches of texts, each made by cutting two windows into `cuts` parts."""
    tokenizer = tokenizer_of(model, trusted)
    before, after = frame(tokenizer)
    length = min(window_length(model), tokenizer.model_max_length) - len(before + after)
    rows, batches = _sampled_rows(model, tokenizer, Path(file), count, length), []
    for pair, parts in zip(torch.split(rows, 2), cuts, strict=False):
        width = min(max(length // parts, 16), rows.shape[1])
        batches.append(_framed(pair.unfold(1, width, width).flatten(0, 1), before, after))
    return batches


def read_windows(model: BlockRunner, file: Location, count: int) -> Tensor:
    """The first `count` windows of a file, or as many as it fills, or one short window."""
    tokenizer, length = tokenizer_of(model), window_length(model)
    before, needed = frame(tokenizer)[0], count * length * _CHARACTERS_PER_TOKEN
    text = _read(Path(file), tokenizer, needed, needed // 4)
    return _framed(_rows(model, tokenizer, text, file, length - len(before))[:count], before, [])


def frame(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The tokens that the tokenizer puts before and after a text. Gemma is lost without its BOS."""
    bare, whole = (tokenizer("a", add_special_tokens=add)["input_ids"] for add in (False, True))
    start = next((n for n in range(len(whole)) if whole[n : n + len(bare)] == bare), None)
    if start is None or not bare:
        return whole[:1] if whole[:1] == [tokenizer.bos_token_id] else [], []
    return whole[:start], whole[start + len(bare) :]


def _framed(rows: Tensor, before: list[int], after: list[int]) -> Tensor:
    start, end = (rows.new_tensor(ids).expand(len(rows), -1) for ids in (before, after))
    return torch.cat([start, rows, end], 1)


def _sampled_rows(
    model: BlockRunner, tokenizer: Any, path: Path, count: int, length: int
) -> Tensor:
    excerpt = length * _CHARACTERS_PER_TOKEN
    text = _read(path, tokenizer, max(_CHARACTERS_SAMPLED, count * excerpt), count * length * 2)
    if len(text) > count * excerpt:
        starts = spread(len(text), count).tolist()
        text = "\n".join(text[start : start + excerpt] for start in starts)
    rows = _rows(model, tokenizer, text, path, length)
    if rows.numel() + len(rows) * (window_length(model) - length) < _FEWEST_TO_CALIBRATE:
        raise QuantkitError(
            f"{path} has under {_FEWEST_TO_CALIBRATE} tokens, too few to calibrate on; "
            "add text, or leave --calibration out and a language model writes its own"
        )
    if len(rows) < count:
        warn_once(
            f"{path} fills {len(rows)} of {count} windows of {window_length(model)} tokens; "
            "more text would give a more accurate result"
        )
    return rows[spread(len(rows), count)]


def _rows(model: BlockRunner, tokenizer: Any, text: str, file: Location, length: int) -> Tensor:
    ids: list[int] = []
    # Pieces end before white space, so that no word or special token is cut.
    limit = _CHARACTERS_AT_ONCE
    for piece in re.finditer(rf".{{1,{limit}}}(?:(?<=\S)(?=\s)|\Z)|.{{{limit}}}", text, re.DOTALL):
        ids += tokenizer(piece[0], add_special_tokens=False, verbose=False)["input_ids"]
    if len(ids) < 2:
        raise QuantkitError(f"{file} holds no text to speak of; name a file with more")
    if max(ids) >= model.vocabulary:
        raise QuantkitError(
            f"the tokenizer gives token {max(ids)}, but the model has only {model.vocabulary}; "
            "use the tokenizer that belongs to these weights"
        )
    length = min(length, len(ids))
    return torch.tensor(ids[: len(ids) // length * length]).view(-1, length)


def _read(path: Path, tokenizer: Any, most: int, enough: int) -> str:
    """Up to `most` characters of a file or folder. A fault past `enough` only ends them."""
    found = (p for p in sorted(path.rglob("[!.]*")) if p.suffix.lower() in _TEXT_SUFFIXES)
    parts, size = [], 0
    try:
        for file in found if path.is_dir() else [path]:
            for document in documents(file, tokenizer, most - size):
                parts.append(document[: most - size])
                if (size := size + len(document)) >= most:
                    return "".join(parts)
            parts += ["\n\n"] * path.is_dir()
    except QuantkitError as error:
        if size < enough:
            raise
        warn_once(f"only the text before this fault is used: {error}")
    return "".join(parts)


@contextmanager
def readable_copy(folder: Path) -> Iterator[Path]:
    """A model's small files as plain UTF-8, since transformers reads no byte order mark."""
    with scratch_folder() as copy:
        config = read_json(folder / CONFIG) if (folder / CONFIG).is_file() else {}
        write_side_files(copy, config, Origin(folder).side_files())
        yield copy


def tokenizer_of(model: BlockRunner, trusted: bool = False) -> Any:
    return load_tokenizer(model.weights.folder, model.weights.purpose, trusted)


def load_tokenizer(folder: Path, purpose: str, trust_remote_code: bool = False) -> Any:
    try:
        with readable_copy(folder) as copy:
            tokenizer = AutoTokenizer.from_pretrained(copy, trust_remote_code=trust_remote_code)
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


def documents(path: Path, tokenizer: Any, most_characters: int) -> Iterator[str]:
    """The records of JSON Lines, or plain text by its lines. None is over `most_characters`."""
    with path.open(encoding="utf-8-sig") as file:
        lines = iter(partial(file.readline, _LONGEST_LINE), "")
        try:
            if "\0" in (head := file.read(4096)):
                raise QuantkitError(
                    f"{path} holds NUL bytes, so it is not UTF-8 text; save it as such"
                )
            file.seek(0)
            is_json = path.suffix.lower() in _TEXT_SUFFIXES[2:] or re.match(r'\s*\{ *"', head)
            for document in _records(path, lines, tokenizer) if is_json else lines:
                yield document[:most_characters]
        except UnicodeError:
            raise QuantkitError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def _records(path: Path, lines: Iterable[str], tokenizer: Any) -> Iterator[str]:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        where = f"line {number} of {path}"
        if len(line) == _LONGEST_LINE:
            raise QuantkitError(f"{where} has over {_LONGEST_LINE:,} characters; split it up")
        try:
            record = json.loads(line.lstrip("\ufeff"))  # joined files keep their marks
        except (ValueError, RecursionError):
            raise QuantkitError(f"{where} is not JSON; write one whole object per line") from None
        match record:
            case {"messages": [_, *_] as messages}:
                document = _chat(messages, tokenizer, where)
            case {"text": str(words)} if words.strip():
                document = words + (tokenizer.eos_token or "\n\n")
            case {"text": str() | None}:
                continue
            case _:
                raise QuantkitError(
                    f'{where} needs to be an object with a string "text" or a list of "messages"'
                )
        yield document.encode(errors="replace").decode()  # JSON can spell half a character


def _chat(messages: list[Any], tokenizer: Any, where: str) -> str:
    if not all(isinstance(m, dict) and "role" in m for m in messages) or not any(
        m.get("content") for m in messages
    ):
        raise QuantkitError(f'each message in {where} needs a "role" and its "content"')
    if not tokenizer.chat_template:
        raise QuantkitError(f'{where} is a chat, but the model has no chat template; use "text"')
    try:
        return str(tokenizer.apply_chat_template(messages, tokenize=False))
    except Exception as error:  # a template may raise anything
        raise QuantkitError(f"the model's chat template rejects {where} ({error})") from None
