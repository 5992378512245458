"""Windows of tokens from a user's text."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quantkit.calibration.corpus import Corpus
from quantkit.errors import QuantkitError, warn_once
from quantkit.running.runner import BlockRunner

WINDOW = 512
_FEWEST_TO_CALIBRATE = 512
_CHARACTERS_PER_TOKEN = 16  # far above any tokenizer's mean
_CHARACTERS_SAMPLED = 1 << 23  # of a longer text, from which the windows are then taken
_CHARACTERS_AT_ONCE = 1 << 17  # a tokenizer takes some 250 bytes for each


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


def corpus_of(model: BlockRunner, path: Path, count: int) -> Corpus:
    return Corpus(path, model.weights.tokenizer, enough=2 * count * window_length(model))


def calibration_windows(model: BlockRunner, corpus: Corpus, count: int) -> Tensor:
    """From all over the text, since neighbouring windows say much the same."""
    before = frame(model.weights.tokenizer)[0]
    rows = _sampled_rows(model, corpus, count, window_length(model) - len(before))
    return _framed(rows, before, [])


def passages(model: BlockRunner, corpus: Corpus, count: int, cuts: Iterable[int]) -> list[Tensor]:
    """For an encoder: batches of texts, each made by cutting two windows into `cuts` parts."""
    before, after = frame(tokenizer := model.weights.tokenizer)
    length = min(window_length(model), tokenizer.model_max_length) - len(before + after)
    rows, batches = _sampled_rows(model, corpus, count, length), []
    for pair, parts in zip(torch.split(rows, 2), cuts, strict=False):
        width = min(max(length // parts, 16), rows.shape[1])
        batches.append(_framed(pair.unfold(1, width, width).flatten(0, 1), before, after))
    return batches


def read_windows(model: BlockRunner, corpus: Corpus, count: int) -> Tensor:
    """The first `count` windows of a text, or as many as it fills, or one short window."""
    before, length = frame(model.weights.tokenizer)[0], window_length(model)
    text = "".join(corpus.start(count * length * _CHARACTERS_PER_TOKEN))
    return _framed(_rows(model, text, corpus.path, length - len(before))[:count], before, [])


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


def _sampled_rows(model: BlockRunner, corpus: Corpus, count: int, length: int) -> Tensor:
    excerpt, path = length * _CHARACTERS_PER_TOKEN, corpus.path
    text = "".join(corpus.sample(max(_CHARACTERS_SAMPLED, count * excerpt)))
    if len(text) > count * excerpt:
        starts = spread(len(text), count).tolist()
        text = "\n".join(text[start : start + excerpt] for start in starts)
    rows = _rows(model, text, path, length)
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


def _rows(model: BlockRunner, text: str, file: Path, length: int) -> Tensor:
    tokenizer = model.weights.tokenizer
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
