"""The text that ships with the package, all of it model-written.

Its files each hold one kind of text, so windows at even steps take a share of every kind. What is
held back is never calibrated on.
"""

from collections.abc import Iterator
from pathlib import Path

from quantkit.calibration.corpus import Corpus
from quantkit.calibration.records import Record
from quantkit.errors import QuantkitError
from quantkit.running.weights import Weights

CALIBRATION = Path(__file__).with_name("texts") / "calibration"
HELD_BACK = CALIBRATION.with_name("held-back.jsonl")
_SAMPLE_CHARACTERS = 2000
_MOST_UNKNOWN = 0.1  # of the sample's tokens
_FEWEST_DISTINCT = 20


class BuiltInCorpus(Corpus):
    def describe(self, tokens: int) -> str:
        return f"Read {tokens:,} tokens of the built-in text."

    def _texts_of(self, record: Record) -> Iterator[str]:
        """A chat is plain text for a model that has no template, or whose template rejects it."""
        try:
            yield from super()._texts_of(record)
        except QuantkitError:
            turns = (turn for chat in record.parsed() for turn in chat["messages"])
            yield "".join(f"{t['role']}: {t['content']}\n\n" for t in turns if t["content"])


def obstacle(weights: Weights) -> str:
    """Why the model cannot read this text, as one for proteins cannot. Empty if it can."""
    try:
        tokenizer = weights.tokenizer
    except QuantkitError:
        return "the model has no tokenizer that loads"
    sample = "".join(BuiltInCorpus(HELD_BACK, tokenizer).start(_SAMPLE_CHARACTERS))
    ids = tokenizer(sample, add_special_tokens=False, verbose=False)["input_ids"]
    unknown = ids.count(tokenizer.unk_token_id)
    if len({*ids}) < _FEWEST_DISTINCT or unknown > _MOST_UNKNOWN * len(ids):
        return "the model's tokenizer does not know the words of the built-in text"
    if max(ids) >= weights.vocabulary:
        return "the tokenizer has more tokens than the model"
    return ""
