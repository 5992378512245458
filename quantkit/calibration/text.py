"""Windows of tokens from a user's text."""

import re
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quantkit.calibration import built_in
from quantkit.calibration.built_in import BuiltInCorpus
from quantkit.calibration.corpus import Corpus
from quantkit.errors import QuantkitError, warn_once
from quantkit.running.runner import BlockRunner

WINDOW = 512
CALIBRATION_WINDOW = 256  # shorter ones are more varied, and their attention costs less
HELD_BACK = 8  # windows, or files
_FEWEST_TO_CALIBRATE = 512
_CHARACTERS_PER_TOKEN = 16  # far above any tokenizer's mean
_CHARACTERS_SAMPLED = 1 << 23  # of a longer text, from which the windows are then taken
_CHARACTERS_READ_WHOLE = 1 << 19
_CHARACTERS_AT_ONCE = 1 << 17  # a tokenizer takes some 250 bytes for each


def window_length(model: BlockRunner, most: int = WINDOW) -> int:
    limit = getattr(model.model.config.get_text_config(), "max_position_embeddings", None)
    if not limit or limit < 0:
        return most
    return int(min(most, limit - 2 * (not model.weights.skeleton.is_causal)))  # RoBERTa starts at 2


def spread(total: int, count: int) -> Tensor:
    """Up to `count` numbers below `total`, evenly spaced."""
    count = min(count, total)
    return torch.arange(count) * total // count


def corpus_of(model: BlockRunner, path: Path, count: int) -> Corpus:
    return Corpus(path, model.weights.tokenizer, enough=2 * count * window_length(model))


def split_off(total: int, count: int, held: int) -> tuple[Tensor, Tensor]:
    """Up to `count` numbers below `total`, and up to `held` of the others, both evenly spaced."""
    chosen, numbers = spread(total, count), torch.arange(total)
    others = numbers[~torch.isin(numbers, chosen)]
    return chosen, others[spread(len(others), held)]


def sample_rows(
    model: BlockRunner, corpus: Corpus, count: int, held: int = 0
) -> tuple[Tensor, Tensor]:
    """Rows for `count` windows, from all over the text, since neighbours say much the same.

    The second result has up to `held` of the rows that are left.
    """
    before, after = frame(tokenizer := model.weights.tokenizer)
    whole = window_length(model, CALIBRATION_WINDOW)
    length = whole - len(before)
    if not model.weights.skeleton.is_causal:
        length = min(whole, tokenizer.model_max_length) - len(before + after)
    excerpt, path = length * _CHARACTERS_PER_TOKEN, corpus.path
    text = "".join(corpus.sample(max(_CHARACTERS_SAMPLED, count * excerpt)))
    if len(text) > max(count * excerpt, _CHARACTERS_READ_WHOLE):
        starts = spread(len(text), count).tolist()
        text = "\n".join(text[start : start + excerpt] for start in starts)
    rows = _rows(model, text, path, length)
    if rows.numel() + len(rows) * (whole - length) < _FEWEST_TO_CALIBRATE:
        raise QuantkitError(
            f"{path} has under {_FEWEST_TO_CALIBRATE} tokens, too few to calibrate on; "
            "add text, or leave --calibration out to use the built-in text"
        )
    if len(rows) < count and not isinstance(corpus, BuiltInCorpus):
        warn_once(
            f"{path} fills {len(rows)} of {count} windows of {whole} tokens; "
            "more text would give a more accurate result"
        )
    chosen, others = split_off(len(rows), count, held)
    return rows[chosen], rows[others]


def held_back_rows(model: BlockRunner) -> Tensor:
    """Of the built-in text."""
    return sample_rows(
        model, BuiltInCorpus(built_in.HELD_BACK, model.weights.tokenizer), HELD_BACK
    )[0]


def windows(model: BlockRunner, rows: Tensor) -> Tensor:
    """For a causal language model."""
    return _framed(rows, frame(model.weights.tokenizer)[0], [])


def passages(model: BlockRunner, rows: Tensor) -> list[Tensor]:
    """An encoder's real inputs are mostly far shorter than it allows, so these batches vary."""
    before, after = frame(model.weights.tokenizer)
    batches = []
    for some, parts in zip(torch.split(rows, 2), cycle([8, 2, 1])):
        width = min(max(rows.shape[1] // parts, 16), rows.shape[1])
        batches.append(_framed(some.unfold(1, width, width).flatten(0, 1), before, after))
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
