"""A model's call for a few tokens, and the sizes of step that could serve it."""

import copy
from collections.abc import Callable, Container, Hashable
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import Cache, DynamicCache, EncoderDecoderCache

from quantkit import compat
from quantkit.decoding.cache import is_recurrent, length_of, places_of
from quantkit.fusion.tape import SCALARS, NotReplayable

KEEP, ENCODED = "logits_to_keep", "encoder_outputs"
_MASK = "attention_mask"
MOST_TOKENS = 16  # the matmul costs about the same for these as for one
LONG = 512  # tokens in a call. With fewer, Python limits the speed even of fused modules.
_BY_TOKEN = {0, "input_ids", _MASK, "token_type_ids", "position_ids"}


def call_module(model: nn.Module, arguments: dict[Any, Any]) -> Any:
    args = [value for name, value in arguments.items() if isinstance(name, int)]
    kwargs = {name: value for name, value in arguments.items() if isinstance(name, str)}
    return compat.MODULE_CALL(model, *args, **kwargs)


class Plan(NamedTuple):
    """Calls with one plan differ only in their tensors' values, and in how much is padding."""

    batch: int
    tokens: int
    arguments: Hashable
    unused: tuple[Any, ...] = ()  # tensors that the code never looks at, so they may have any size
    source: int = 0  # an encoder's tokens, with padding. 0 if they cannot be padded.
    is_whole: bool = False  # the model's own attention reads the cache, which so has a fixed size


class Call(NamedTuple):
    """Positional arguments go by number."""

    arguments: dict[Any, Any]
    tensors: dict[Any, Tensor]  # those among the arguments, and an encoder's output
    given_cache: Any
    cache: Any  # its part that grows, which is all of it but for an encoder-decoder
    ids: Tensor  # or embeddings
    is_encoding: bool = False  # a whole text, for a model without a cache. It has an empty one.

    @classmethod
    def of(cls, arguments: dict[Any, Any], is_encoder: bool = False) -> "Call | None":
        given = next((value for value in arguments.values() if isinstance(value, Cache)), None)
        tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
        cache, names = given, [0, "input_ids", "inputs_embeds", "decoder_input_ids"]
        if type(given) is EncoderDecoderCache and isinstance(arguments.get(ENCODED), dict):
            cache, names = given.self_attention_cache, names[-1:]
            if [*arguments[ENCODED]] == ["last_hidden_state"]:
                tensors[ENCODED] = arguments[ENCODED]["last_hidden_state"]
        ids = next((tensors[name] for name in names if name in tensors), None)
        if ids is None or ids.ndim < 2 or not ids.numel():
            return None
        if cache is None and is_encoder and ids.numel() < LONG and not ids.is_floating_point():
            return cls(arguments, tensors, empty := DynamicCache(), empty, ids, True)
        return None if cache is None else cls(arguments, tensors, given, cache, ids)

    def replaced(self, cache: Any, tensors: dict[Any, Tensor]) -> "Call":
        """The same call with another growing cache, and other tensors."""
        given, arguments = cache, self.arguments | tensors
        if self.has_encoder:
            given = copy.copy(self.given_cache)
            given.self_attention_cache, given.is_updated = cache, dict(given.is_updated)
        if ENCODED in tensors:
            arguments[ENCODED] = type(self.arguments[ENCODED])(last_hidden_state=tensors[ENCODED])
        arguments |= {name: given for name, v in arguments.items() if v is self.given_cache}
        return Call(arguments, self.tensors | tensors, given, cache, *self[4:])

    @property
    def has_encoder(self) -> bool:
        return self.cache is not self.given_cache

    @property
    def mask_name(self) -> str:
        return f"decoder_{_MASK}" if self.has_encoder else _MASK

    @property
    def mask(self) -> Tensor | None:
        """The padding mask, which grows with the cache."""
        mask = self.tensors.get(self.mask_name)
        return mask if mask is not None and mask.ndim == 2 else None

    def spans(self) -> list[str]:
        """The tensors whose second axis runs over a whole text: this one, or the encoder's."""
        own = [] if self.mask is None else [self.mask_name]
        mask, encoded = self.tensors.get(_MASK), self.tensors.get(ENCODED)
        is_masked = mask is not None and encoded is not None and mask.shape == encoded.shape[:2]
        return [*own, _MASK, ENCODED] if is_masked and self.has_encoder else own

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

    def plans(self, is_fused: bool, context_length: Callable[[], int]) -> list[Plan]:
        """In the order of preference. None serves a prompt."""
        if self.is_encoding:
            return self._encoding_plans(context_length()) if is_fused else []
        (batch, tokens), spans = self.ids.shape[:2], self.spans()
        rows = (batch, tokens), (1, tokens)
        others = [
            name
            for name, t in self.tensors.items()
            if name not in spans and by_token(name, t).shape[:2] not in rows
        ]
        has_states = self.has_encoder or any(map(is_recurrent, getattr(self.cache, "layers", ())))
        pads = is_fused and not has_states
        # `generate` hands on what described the prompt, such as its pictures' sizes.
        unused = tuple(name for name in others if name != ENCODED and self.tensors[name].ndim > 1)
        plans = self._plans(is_fused, pads and len(unused) == len(others), unused)
        return plans + self._plans(is_fused, False, ()) if unused else plans

    def _plans(self, is_fused: bool, pads: bool, unused: tuple[Any, ...]) -> list[Plan]:
        (batch, tokens), spans = self.ids.shape[:2], self.spans()
        if tokens > 1:
            serves = pads and batch == 1 and tokens <= MOST_TOKENS
            return [Plan(1, MOST_TOKENS, self._key(True, spans, unused), unused)] if serves else []
        source = _padded_source(self.tensors[ENCODED].shape[1]) if ENCODED in spans else 0
        rounded = batch if batch == 1 or not pads else batch + -batch % (8 if batch <= 8 else 16)
        first = Plan(rounded, 1, self._key(pads, spans, unused), unused, source)
        if not is_fused:
            return [] if self.has_encoder else [first]
        return [first, first._replace(batch=batch, is_whole=True)]

    def _encoding_plans(self, context_length: int) -> list[Plan]:
        """With some padding always, so that a first check shows whether the mask hides it."""
        batch, tokens = self.ids.shape[:2]
        width, shapes = max(64, 1 << tokens.bit_length()), {t.shape for t in self.tensors.values()}
        pads = self.mask is not None and _BY_TOKEN.issuperset(self.tensors) and len(shapes) == 1
        pads = pads and batch * width <= 2 * LONG and width + 2 <= context_length  # RoBERTa's 2
        exact = Plan(batch, tokens, self._key(False))
        return [Plan(batch, width, self._key(True)), exact] if pads else [exact]

    def _key(self, pads: bool, spans: Container[Any] = (), unused: Container[Any] = ()) -> Hashable:
        parts: list[Any] = []
        for name, value in (self.arguments | self.tensors).items():
            if isinstance(value, Tensor) and name not in unused:
                sizes = by_token(name, value).shape
                shape = (sizes[0] == 1, *sizes[2:]) if pads or name in spans else sizes
                value = shape, value.dtype, value.device
            elif name == KEEP and self.ids.shape[1] > 1:
                value = 0  # the step computes all, and the last are cut from them
            elif not isinstance(value, SCALARS):
                value = type(value)
            parts.append((name, value))
        return tuple(parts)

    def check_understood(self) -> None:
        for name, value in (self.arguments | self.tensors).items():
            if not (isinstance(value, (Tensor, *SCALARS)) or value is self.given_cache):
                raise NotReplayable(f"its argument {name} is a {type(value).__name__}")
            if isinstance(value, Tensor) and value.device != self.ids.device:
                raise NotReplayable(f"its argument {name} is on another device")


def by_token(name: Any, tensor: Tensor) -> Tensor:
    """A view that starts with batch and tokens. Positions in a picture have their axes first."""
    return tensor.movedim(0, 2) if name == "position_ids" and tensor.ndim == 3 else tensor


def _padded_source(length: int) -> int:
    """128, 512 and so on, since each needs a trace. Some padding is always left."""
    return 128 << 2 * ((length // 128).bit_length() + 1 >> 1)
