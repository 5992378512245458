"""A model's call for a few new tokens on a cache, and the sizes of step that could serve it."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import Cache

from quantkit import compat
from quantkit.decoding.cache import is_recurrent, length_of, places_of
from quantkit.fusion.tape import SCALARS, NotReplayable

MASK, KEEP = "attention_mask", "logits_to_keep"
MOST_TOKENS = 16  # the matmul costs about the same for these as for one


def call_module(model: nn.Module, arguments: dict[Any, Any]) -> Any:
    args = [value for name, value in arguments.items() if isinstance(name, int)]
    kwargs = {name: value for name, value in arguments.items() if isinstance(name, str)}
    return compat.MODULE_CALL(model, *args, **kwargs)


class Plan(NamedTuple):
    """Calls with one plan differ only in their tensors' values, and in how much is padding."""

    batch: int
    tokens: int
    is_whole: bool  # the model's own attention reads the cache, which so has a fixed size
    arguments: Hashable


class Call(NamedTuple):
    """Positional arguments go by number."""

    arguments: dict[Any, Any]
    cache: Any
    ids: Tensor  # or embeddings

    @classmethod
    def of(cls, arguments: dict[Any, Any]) -> "Call | None":
        cache = next((value for value in arguments.values() if isinstance(value, Cache)), None)
        names = 0, "input_ids", "inputs_embeds", "decoder_input_ids"
        ids = next((arguments[name] for name in names if arguments.get(name) is not None), None)
        if cache is None or not isinstance(ids, Tensor) or ids.ndim < 2 or not ids.numel():
            return None
        return cls(arguments, cache, ids)

    @property
    def mask(self) -> Tensor | None:
        """The padding mask, which grows with the cache."""
        mask = self.arguments.get(MASK)
        return mask if isinstance(mask, Tensor) and mask.ndim == 2 else None

    def length(self) -> int:
        """The tokens before these. Where no layer keeps keys, only a mask can need to know."""
        length, mask = length_of(self.cache), self.mask
        if mask is None:
            return length or 0
        if length not in (None, before := mask.shape[1] - self.ids.shape[1]):
            raise NotReplayable("its attention mask is not as long as its cache")
        return before

    def continues(self) -> bool:
        """Several tokens are a draft if the last one was just judged, and otherwise a new turn."""
        places = places_of(self.cache) if self.ids.shape[1] > 1 else None
        return not places or places[0].store.cropped_to is not None

    def plans(self, is_fused: bool) -> list[Plan]:
        """In the order of preference. None serves a prompt."""
        (batch, tokens), mask = self.ids.shape[:2], self.mask
        tensors = (t for t in self.arguments.values() if isinstance(t, Tensor) and t is not mask)
        pads = is_fused and not any(map(is_recurrent, getattr(self.cache, "layers", ())))
        pads = pads and all(t.shape[:2] in ((batch, tokens), (1, tokens)) for t in tensors)
        if tokens > 1:
            serves = pads and batch == 1 and tokens <= MOST_TOKENS
            return [Plan(1, MOST_TOKENS, False, self._key(True))] if serves else []
        rounded = batch if batch == 1 or not pads else batch + -batch % (8 if batch <= 8 else 16)
        first = Plan(rounded, 1, False, key := self._key(pads))
        return [first, Plan(batch, 1, True, key)] if is_fused else [first]

    def _key(self, pads: bool) -> Hashable:
        parts, mask = [], self.mask
        for name, value in self.arguments.items():
            if isinstance(value, Tensor):
                shape = (
                    (len(value) == 1, *value.shape[2:]) if pads or value is mask else value.shape
                )
                value = shape, value.dtype, value.device
            elif name == KEEP and self.ids.shape[1] > 1:
                value = 0  # the step computes all, and the last are cut from them
            elif not isinstance(value, SCALARS):
                value = type(value)
            parts.append((name, value))
        return tuple(parts)

    def check_understood(self) -> None:
        for name, value in self.arguments.items():
            if not (isinstance(value, (Tensor, *SCALARS)) or value is self.cache):
                raise NotReplayable(f"its argument {name} is a {type(value).__name__}")
            if isinstance(value, Tensor) and value.device != self.ids.device:
                raise NotReplayable(f"its argument {name} is on another device")
