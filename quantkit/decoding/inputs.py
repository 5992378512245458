"""The memory that a step reads its call from: arguments, states, and where the cache lies."""

import copy
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from quantkit.decoding import cache as caches
from quantkit.decoding.attention import TracedLayer
from quantkit.decoding.call import ENCODED, KEEP, Call, Plan, by_token
from quantkit.fusion.tape import NotReplayable

# What pads an encoder's keys and values. Code that ignored the mask would fail the first check.
_PADDING = {"keys": 0, "values": 1000}


class Inputs:
    """`call` is the one that the model's code gets. `load` gives it the values of a real one."""

    def __init__(self, call: Call, plan: Plan, horizon: int) -> None:
        """The call's cache is a `stored_copy`."""
        self._plan, self._horizon = plan, horizon
        # The length and the count of real queries, then each layer's place.
        self.table = call.ids.new_zeros(1 + len(call.cache.layers), 4, dtype=torch.int64)
        self._length, self._loaded = self.table[0, 0], object()
        self._ends: dict[str, int] = {}  # of what the masks hold
        blanks = {name: self._blank(call, name) for name in call.tensors}
        self.call = call.replaced(self._traced_cache(call.cache), blanks)
        if KEEP in call.arguments and plan.tokens > 1:
            self.call.arguments[KEEP] = 0
        # A graph needs these where they lie, so it keeps them, and lends them to a cache.
        tensors = [owner[key] for owner, key in self._own_slots(call.cache)]
        self.states = [t.detach() for t in tensors]
        self._lent: dict[int, weakref.ref[Tensor]] = dict(enumerate(map(weakref.ref, tensors)))
        self._recurrent = caches.recurrent_slots(self.call.cache.layers)
        for (owner, key), state in zip(self._recurrent, self.states, strict=False):
            owner[key] = state
        if call.has_encoder:
            cross = copy.copy(call.given_cache.cross_attention_cache)
            cross.layers = [*map(copy.copy, cross.layers)]
            self.call.given_cache.cross_attention_cache = cross
            for owner, key in _cross_slots(self.call):
                batch, heads, length, size = owner[key].shape
                owner[key] = owner[key].new_empty(batch, heads, plan.source or length, size)
                self.states.append(owner[key])

    def _blank(self, call: Call, name: Any) -> Tensor:
        plan, value = self._plan, call.tensors[name]
        if name in plan.unused:
            return value.clone()
        shape, axis = list(value.shape), int(by_token(name, value) is not value)
        if shape[axis : axis + 1] == [len(call.ids)]:
            shape[axis] = plan.batch
        if name in call.spans():
            shape[1] = self._horizon if name == call.mask_name else plan.source
        elif plan.tokens > call.ids.shape[1]:
            shape[axis + 1] = plan.tokens
        return value.new_zeros(shape)

    def _traced_cache(self, cache: Any) -> Any:
        traced, self.layers = copy.copy(cache), list[TracedLayer]()
        traced.layers = []
        for layer in cache.layers:
            stored = vars(layer).get("stored")
            traced.layers.append(new := caches.copy_as(TracedLayer if stored else None, layer))
            if stored:
                self.layers.append(new)
                new.length, new.place = self._length, self.table[len(self.layers)]
                new.is_whole, new.new = self._plan.is_whole, []
                new.keys, new.values = (
                    t.detach()[stored.index]
                    if new.is_whole
                    else t.new_zeros(1).expand(
                        self._plan.batch, t.shape[2], self._horizon, t.shape[4]
                    )
                    for t in (stored.block.keys, stored.block.values)
                )
                vars(new).pop("cumulative_length", None)  # code that reads it would go stale
        return traced

    def _own_slots(self, cache: Any) -> list[caches.Slot]:
        places = caches.places_of(cache) if self._plan.is_whole else None
        blocks = places[0].store.blocks if places else []
        whole = [(vars(block), side) for block in blocks for side in ("keys", "values")]
        return caches.recurrent_slots(cache.layers) + whole

    @property
    def is_recurrent(self) -> bool:
        return bool(self._recurrent)

    def is_steady(self, call: Call) -> bool:
        """Whether no part of the cache was reset, or told to keep its past, since the dry run."""
        if call.has_encoder and call.given_cache.is_updated != self.call.given_cache.is_updated:
            return False
        pairs = zip(call.cache.layers, self.call.cache.layers, strict=False)
        return not self._recurrent or all(
            not layer.record_past and layer.has_previous_state == own.has_previous_state
            for layer, own in pairs
            if caches.is_recurrent(own)
        )

    def load(self, call: Call, places: list[caches.Stored], length: int) -> None:
        if self.states:
            self._lend_states(call)
        blocks, queries = [], call.ids.shape[:2].numel()
        if places:
            places[0].store.settle(places)
            blocks = [(b.keys.data_ptr(), b.values.data_ptr()) for b in places[0].store.blocks]
            if places[0].block.keys.shape[1] != len(call.ids):
                raise NotReplayable("its cache has another batch size than its tokens")
        if self._loaded == (loaded := (queries, blocks, [*map(weakref.ref, places)])):
            self._length.fill_(length)
        else:
            rows = torch.tensor([(length, queries, 0, 0), *map(_place, places)], device="cpu")
            self.table[: len(rows)].copy_(rows, non_blocking=True)
            self._loaded = loaded
        spans = call.spans()
        for name, value in call.tensors.items():
            target = self.call.tensors[name]
            if name in self._plan.unused:
                continue
            if name in spans:
                if value.shape[1] < self._ends.get(name, 0):
                    target.zero_()
                target, self._ends[name] = target[:, : value.shape[1]], value.shape[1]
            _fill(by_token(name, target), by_token(name, value))

    def _lend_states(self, call: Call) -> None:
        slots = self._own_slots(call.cache) + _cross_slots(call)
        for i, ((owner, key), state) in enumerate(zip(slots, self.states, strict=True)):
            given, lent = owner[key], self._lent[i]() if i in self._lent else None
            if lent is not None and given is lent and given.data_ptr() == state.data_ptr():
                continue
            with caches.lasting_tensors():
                if lent is not None:
                    lent.data = lent.clone()  # the last cache keeps its values
                part = state
                if given.shape != state.shape:
                    part = state[:, :, : call.tensors[ENCODED].shape[1]]
                    if part.shape != given.shape:
                        raise NotReplayable("its cache is not that of its encoder's output")
                owner[key] = part.copy_(given).detach()
                if part is not state:
                    state[:, :, given.shape[2] :] = _PADDING[key]
            self._lent[i] = weakref.ref(owner[key])

    @contextmanager
    def undoing(self) -> Iterator[None]:
        """Unlike keys, recurrent states go wrong if a step runs twice."""
        saved = [(owner[key], owner[key].clone()) for owner, key in self._recurrent]
        try:
            yield
        finally:
            for state, values in saved:
                state.copy_(values)


def signature(call: Call) -> list[Any]:
    """All that a step may depend on in the call's caches."""
    parts = caches.signature(call.cache)
    if call.has_encoder:
        cross = call.given_cache.cross_attention_cache
        parts += *caches.signature(cross), dict(call.given_cache.is_updated)
    return parts


def _cross_slots(call: Call) -> list[caches.Slot]:
    layers = call.given_cache.cross_attention_cache.layers if call.has_encoder else ()
    return [(vars(x), side) for x in layers if caches.has_keys(x) for side in ("keys", "values")]


def _place(stored: caches.Stored) -> tuple[int, ...]:
    block = stored.block
    starts = (
        t.data_ptr() + stored.index * t.stride(0) * t.itemsize for t in (block.keys, block.values)
    )
    return *starts, block.keys.shape[3], block.first


def _fill(target: Tensor, value: Tensor) -> None:
    """Padding repeats the last sequence or token, so it is valid and wakes no further expert."""
    if target.shape == value.shape:
        target.copy_(value)
        return
    axis = int(len(target) == len(value))
    count = value.shape[axis]
    real, padding = target.split_with_sizes([count, target.shape[axis] - count], axis)
    real.copy_(value), padding.copy_(value.narrow(axis, -1, 1))
