"""Guess the next tokens, so that the model can check them all in one step."""

import inspect
from abc import ABC, abstractmethod
from itertools import cycle, islice
from typing import Any

import torch
from transformers import DynamicCache

from quantkit.decoding.call import MOST_TOKENS
from quantkit.decoding.decoder import context_length
from quantkit.decoding.loop import can_forget
from quantkit.errors import QuantkitError

_MATCH = 3  # tokens that must have stood together before
_MOST_CREDIT = 4.0  # in steps, so that a good stretch does not pay for a long bad one


class Drafter(ABC):
    """It drafts while that pays. Costs are estimates, since a clock would make replies differ."""

    def __init__(self, on_gpu: bool, token_cost: float) -> None:
        """`token_cost` is that of guessing a token, in steps of the model."""
        self.drafted = self.accepted = 0
        self.is_active = False
        # A GPU checks any draft for a fraction of a step more. A CPU pays for each token.
        self._check_cost = 0.3 if on_gpu else 1.0
        self._token_cost = token_cost if on_gpu else token_cost + 0.3
        self._size = 4 if self._token_cost else MOST_TOKENS - 1
        self._credit, self._pause, self._resume_at = _MOST_CREDIT / 2, 8, 0
        self._last: list[int] = []
        self._start = 0  # of the last draft

    @abstractmethod
    def guess(self, text: list[int], count: int) -> list[int]: ...

    def could_guess(self, text: list[int]) -> bool:
        return True

    def propose(self, text: list[int], most: int) -> list[int]:
        self.judge(text)
        self.is_active = len(text) >= self._resume_at and self.could_guess(text)
        if self.is_active and most > 0:
            self._last, self._start = self.guess(text, min(self._size, most)), len(text)
        return list(self._last)

    def judge(self, text: list[int]) -> None:
        """Settle the account of the last draft."""
        draft, self._last = self._last, []
        if not draft:
            return
        right = _common_length(draft, text[self._start :])
        self.drafted, self.accepted = self.drafted + len(draft), self.accepted + right
        gain = right - self._check_cost - self._token_cost * len(draft)
        self._credit = min(self._credit + gain, _MOST_CREDIT)
        if self._credit < 0:
            self._credit, self._resume_at, self._pause = 0, len(text) + self._pause, 2 * self._pause
        elif self._credit == _MOST_CREDIT:
            self._pause = 8
        if self._token_cost:
            wanted = self._size + 2 if right == len(draft) else max(self._size - 1, 2)
            self._size = min(wanted, MOST_TOKENS - 1)


class Lookup(Drafter):
    """What followed the last few tokens when they last stood in the text."""

    def __init__(self, on_gpu: bool) -> None:
        super().__init__(on_gpu, 0)
        self._ends: dict[tuple[int, ...], int] = {}
        self._indexed = _MATCH

    def could_guess(self, text: list[int]) -> bool:
        for end in range(self._indexed, len(text)):
            self._ends[tuple(text[end - _MATCH : end])] = end
        self._indexed = max(self._indexed, len(text))
        return tuple(text[-_MATCH:]) in self._ends

    def guess(self, text: list[int], count: int) -> list[int]:
        start = self._ends[tuple(text[-_MATCH:])]
        return list(islice(cycle(text[start : start + count]), count))


class SmallModel(Drafter):
    """The greedy tokens of another model with the same vocabulary."""

    def __init__(self, draft: Any, model: Any) -> None:
        sizes = [sum(p.nbytes for p in each.parameters()) for each in (draft, model)]
        super().__init__(model.device.type == "cuda", sizes[0] / sizes[1])
        if draft.config.is_encoder_decoder or not can_forget(DynamicCache(config=draft.config)):
            raise QuantkitError(
                f"a {type(draft).__name__} cannot draft, as it cannot forget a token"
            )
        self._model, self._cache, self._cached = draft, DynamicCache(), list[int]()
        self._vocabulary = min(m.get_input_embeddings().num_embeddings for m in (draft, model))
        self._checked = 0

    def could_guess(self, text: list[int]) -> bool:
        if max(text[self._checked :], default=0) >= self._vocabulary:
            return False
        self._checked = len(text)
        return not 0 < context_length(self._model) < len(text) + MOST_TOKENS

    def guess(self, text: list[int], count: int) -> list[int]:
        kept = _common_length(self._cached, text[:-1])
        if self._cached:
            self._cache.crop(kept - len(self._cached))
        ids, guesses = torch.tensor([text[kept:]], device=self._model.device), []
        takes = inspect.signature(self._model.forward).parameters
        inputs: dict[str, Any] = {"cache" if "cache" in takes else "past_key_values": self._cache}
        inputs |= {"logits_to_keep": 1} if "logits_to_keep" in takes else {}
        for _ in range(count):
            logits = self._model(input_ids=ids, use_cache=True, **inputs).logits
            guesses.append(ids := logits[:, -1:, : self._vocabulary].argmax(-1))
        draft: list[int] = torch.cat(guesses, 1)[0].tolist()
        self._cached = text + draft[:-1]
        return draft


def _common_length(a: list[int], b: list[int]) -> int:
    pairs = enumerate(zip(a, b, strict=False))
    return next((i for i, (x, y) in pairs if x != y), min(len(a), len(b)))
