"""Layers for a DynamicCache whose keys and values lie in a store with room to grow.

A step reads the store's addresses and capacity on the device, so one step serves every cache. The
first look at a layer's keys or values moves them out of the store. From then on the layer behaves
as transformers' own, whatever is done with it.
"""

import copy
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, cache_utils

from quantkit.fusion.guard import foreign_code
from quantkit.fusion.tape import NotReplayable, replace_leaves

UNDERSTOOD_LAYERS = [
    getattr(cache_utils, name)
    for name in (
        *("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer", "LinearAttentionLayer"),
        *("LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer"),
    )
    if hasattr(cache_utils, name)
]
_NO_WINDOW = 1 << 30
_LEAST_ROOM = 320  # tokens. A store that is full is copied, and gets a quarter more.
_GROWING = {"keys", "values", "cumulative_length", "stored", "length", "place"}
Slot = tuple[dict[Any, Any], Any]  # where a tensor is kept, and under which key


@contextmanager
def lasting_tensors() -> Iterator[None]:
    """Those made in inference mode could not be changed by a later call outside it."""
    with torch.inference_mode(False), torch.no_grad():
        yield


class Block:
    """Layers of one shape: [layers, batch, heads, capacity, size], from the token `first` on."""

    def __init__(self, keys: Tensor, values: Tensor, first: int) -> None:
        self.keys, self.values, self.first = keys, values, first

    def part(self, start: int, end: int) -> list[Tensor]:
        return [t[:, :, :, start - self.first : end - self.first] for t in (self.keys, self.values)]


class Stored:
    """A layer's place in a store. It has the tokens from `start` to `length`."""

    def __init__(self, store: "Store", block: Block, index: int, start: int, length: int) -> None:
        self.store, self.block, self.index = store, block, index
        self.start, self.length = start, length
        self.order: Tensor | None = None  # of beams, which the next step applies to all layers


def _leaving_the_store(name: str) -> Any:
    return property(
        lambda layer: layer.leave_store()[name],
        lambda layer, value: layer.leave_store().update({name: value}),
    )


class StoredLayer:
    """Goes in front of a layer's own class."""

    keys, values = _leaving_the_store("keys"), _leaving_the_store("values")
    stored: Stored | None = None

    def leave_store(self) -> dict[str, Any]:
        if self.stored:
            keys, values = (tensor.clone() for tensor in contents(self))
            vars(self).update(keys=keys, values=values)
            del self.stored
        return vars(self)

    def set_length(self, stored: Stored, length: int, forgets: bool) -> None:
        stored.length, state = length, vars(self)
        if "cumulative_length" in state:  # it has a window
            state["cumulative_length"] = length
            if forgets or not state.get("record_past"):
                stored.start = max(stored.start, length - window_of(self) + 1)

    def get_seq_length(self) -> Any:
        return self.stored.length if self.stored else super().get_seq_length()  # type: ignore[misc]

    def crop(self, tokens_to_remove: int) -> None:
        if (stored := self.stored) and not is_recurrent(self):
            length = stored.length + int(tokens_to_remove)
            if 0 < length <= stored.length and stored.start <= max(length - window_of(self) + 1, 0):
                stored.store.cropped_to = length
                return self.set_length(stored, length, forgets=True)
        self.leave_store()
        super().crop(tokens_to_remove)  # type: ignore[misc]

    def reorder_cache(self, beam_idx: Tensor) -> None:
        stored = self.stored
        is_simple = stored and stored.order is None and len(beam_idx) == stored.block.keys.shape[1]
        if stored and is_simple and not is_recurrent(self):
            stored.order = stored.store.on_host(beam_idx)
        else:
            super().reorder_cache(beam_idx)  # type: ignore[misc]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Copies are plain layers."""
        return object.__new__, (own_class(self),), self.leave_store()


def own_class(layer: Any) -> Any:
    return type(layer).__bases__[1] if isinstance(layer, StoredLayer) else type(layer)


@cache
def _subclass(mixin: type, original: type) -> type:
    return type(mixin.__name__, (mixin, original), {})


def copy_as(mixin: type | None, layer: Any) -> Any:
    """A layer like this one, without keys and values, and with recurrent states of its own."""
    twin: Any = object.__new__(_subclass(mixin, own_class(layer)) if mixin else own_class(layer))
    dropped = ("keys", "values", "stored") if mixin else ()
    state = {name: value for name, value in vars(layer).items() if name not in dropped}
    vars(twin).update(replace_leaves(Tensor, torch.clone, state) if is_recurrent(layer) else state)
    return twin


def window_of(layer: Any) -> int:
    return int(min(getattr(layer, "sliding_window", _NO_WINDOW), _NO_WINDOW))


def is_recurrent(layer: Any) -> bool:
    return "recurrent_states" in vars(layer)


def contents(layer: Any) -> list[Tensor]:
    """Its keys and values, wherever they lie. Empty if it has none."""
    if stored := vars(layer).get("stored"):
        parts = [t[stored.index] for t in stored.block.part(stored.start, stored.length)]
        return parts if stored.order is None else [t[stored.order] for t in parts]
    return [layer.keys, layer.values] if has_keys(layer) else []


def has_keys(layer: Any) -> bool:
    state = vars(layer)
    return "stored" in state or getattr(state.get("keys"), "ndim", 0) == 4


def recurrent_slots(layers: list[Any]) -> list[Slot]:
    states = [vars(layer) for layer in layers if is_recurrent(layer)]
    owners = [o for state in states for o in (state, *state.values()) if type(o) is dict]
    return [(o, k) for o in owners for k, v in o.items() if type(v) is Tensor and k not in _GROWING]


def signature(user_cache: Any) -> list[Any]:
    """All that a step may depend on, but for the length, the batch and the values."""
    if type(user_cache) is not DynamicCache or user_cache.offloading:
        raise NotReplayable(f"its cache is a {type(user_cache).__name__}, not a plain DynamicCache")
    parts = [{k: v for k, v in vars(user_cache).items() if k[0] != "_" and k != "layers"}]
    for layer in user_cache.layers:
        state = {k: v for k, v in vars(layer).items() if k not in _GROWING}
        is_recording = state.pop("record_past", False) and is_recurrent(layer)
        if own_class(layer) not in UNDERSTOOD_LAYERS or is_recording:
            raise NotReplayable(f"its cache has a {own_class(layer).__name__} of its own kind")
        parts.append(replace_leaves(Tensor, lambda t: (t.shape, t.dtype, t.device), state))
        parts[-1]["kind"] = own_class(layer), _shape_of(layer) if has_keys(layer) else None
    # A step runs none of the layers' methods, so it would miss a patch of one.
    classes = {base for layer in user_cache.layers for base in own_class(layer).__mro__}
    patches = [f for cls in classes for f in vars(cls).values() if isinstance(f, FunctionType)]
    patches += [f for part in parts for f in part.values() if callable(f) and f not in classes]
    if name := foreign_code(f for f in patches if not isinstance(f, type)):
        raise NotReplayable(f"{name} must run at each step")
    return parts


def _shape_of(layer: Any) -> tuple[Any, ...]:
    stored = vars(layer).get("stored")
    tensors = (stored.block.keys, stored.block.values) if stored else contents(layer)
    return window_of(layer), *((t.shape[-3], t.shape[-1], t.dtype, t.device) for t in tensors)


class Store:
    """The keys and values of one cache."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.cropped_to: int | None = None  # since the last step
        self._shared: Tensor | None = None  # how many first tokens each two sequences have alike
        self._order: tuple[Tensor, Tensor] | None = None

    def on_host(self, order: Tensor) -> Tensor:
        """Each layer gets the same order, which is read once."""
        if not self._order or self._order[0] is not order:
            self._order = order, order.to("cpu", torch.int64, copy=True)
        return self._order[1]

    def settle(self, places: list[Stored]) -> None:
        """Reorder beams. They have most of their text in common, which stays where it is."""
        order, length = places[0].order, places[0].length
        if self._shared is not None and self.cropped_to is not None:
            self._shared = self._shared.clamp(max=self.cropped_to)
        self.cropped_to = self._order = None
        if order is None:
            return
        shared = order.new_zeros(len(order), len(order)) if self._shared is None else self._shared
        shared = shared.clone().fill_diagonal_(length)
        start, self._shared = int(shared.gather(1, order[:, None]).min()), shared[order][:, order]
        for block in self.blocks if start < length else ():
            for part in block.part(max(start, block.first), length):
                part.copy_(part[:, order.to(part.device, non_blocking=True)])
        for place in places:
            place.order = None


def places_of(user_cache: Any) -> list[Stored] | None:
    """Those of its layers with keys, if all are alike in one store, and in its order."""
    places = [
        vars(layer).get("stored") for layer in getattr(user_cache, "layers", ()) if has_keys(layer)
    ]
    if not all(places) or len({(p.store, p.length, id(p.order)) for p in places}) > 1:
        return None
    return places


def length_of(user_cache: Any) -> int | None:
    """The tokens that it has seen, if any layer keeps keys."""
    lengths = {layer.get_seq_length() for layer in user_cache.layers if has_keys(layer)}
    if len(lengths) > 1:
        raise NotReplayable("the layers of its cache differ in length")
    return lengths.pop() if lengths else None


@lasting_tensors()
def stored_copy(user_cache: Any, whole: int | None) -> Any:
    """A copy in a new store. With `whole`, that has just so many slots, from the first token on."""
    twin, store, length = copy.copy(user_cache), Store(), length_of(user_cache) or 0
    twin.layers = [copy_as(StoredLayer if has_keys(x) else None, x) for x in user_cache.layers]
    groups = defaultdict(list)
    for layer, new in zip(user_cache.layers, twin.layers, strict=True):
        if parts := contents(layer):
            groups[_shape_of(layer), parts[0].shape].append((new, parts))
    for ((window, *_), (batch, _, count, _)), members in groups.items():
        if not min(length, window - 1) <= count <= length:
            raise NotReplayable("the layers of its cache differ in length")
        capacity, start = whole or count + max(count // 4, _LEAST_ROOM), length - count
        make = Tensor.new_zeros if whole else Tensor.new_empty  # 0 * NaN would be NaN
        keys, values = (
            make(t, (len(members), batch, t.shape[1], capacity, t.shape[3])) for t in members[0][1]
        )
        store.blocks.append(block := Block(keys, values, 0 if whole else start))
        for side, target in enumerate(block.part(start, length)):
            for index, (new, parts) in enumerate(members):
                target[index] = parts[side]
                new.stored = Stored(store, block, index, start, length)
    return twin
