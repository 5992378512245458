"""A cache of fixed shape and address, which a user's own DynamicCache moves into and out of.

While its contents are here, the user's cache holds no tensors. The first look at one gives them
all back, so that cache behaves as ever, whatever is done with it.
"""

import copy
import weakref
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, cache_utils

from quantkit.compat import raw_stream_getter, tree_flatten
from quantkit.fusion.tape import NotReplayable, replace_leaves
from quantkit.sizes import ceil_div

_UNDERSTOOD_LAYERS = tuple(
    getattr(cache_utils, name, None)
    for name in (
        *("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer", "LinearAttentionLayer"),
        *("LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer"),
    )
)
_NO_WINDOW = 1 << 30
_WINDOW_SLACK = 256  # the fewest steps between two shifts of a sliding window's buffer
_HOST_MEMORY = 4 << 30  # stands for the device's memory where the model is on a CPU
_GROWING = "keys", "values", "cumulative_length"


def check_understood(user_cache: Any) -> None:
    if type(user_cache) is not DynamicCache or user_cache.offloading:
        raise NotReplayable(f"its cache is a {type(user_cache).__name__}, not a plain DynamicCache")
    for layer in user_cache.layers:
        give_back(layer)
        if type(layer) not in _UNDERSTOOD_LAYERS or getattr(layer, "record_past", False):
            raise NotReplayable(f"its cache has a {type(layer).__name__} of its own kind")


def length_of(user_cache: Any) -> int | None:
    """The tokens that it has seen, if any layer keeps keys."""
    return next((layer.get_seq_length() for layer in user_cache.layers if _has_keys(layer)), None)


def _has_keys(layer: Any) -> bool:
    return getattr(layer, "keys", None) is not None and layer.keys.ndim == 4


def _states(layer: Any) -> dict[str, Any]:
    """Its attributes that keep their shape, such as a recurrent state."""
    return {name: value for name, value in vars(layer).items() if name not in _GROWING}


def _tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_flatten(value)[0] if isinstance(leaf, Tensor)]


def _tensors(layer: Any) -> list[Tensor]:
    return _tensors_in(_states(layer))


def signature(user_cache: Any) -> list[Any]:
    """All that a step may depend on, but for the length and the values."""
    layers = [
        (
            type(layer),
            replace_leaves(Tensor, lambda t: (t.shape, t.dtype, t.device), _states(layer)),
            _has_keys(layer)
            and [(t.shape[:2], t.shape[3], t.dtype) for t in (layer.keys, layer.values)],
        )
        for layer in user_cache.layers
    ]
    return [{k: v for k, v in vars(user_cache).items() if k[0] != "_" and k != "layers"}, *layers]


class Span:
    """The run of positions that some layers' buffers hold. Only a window's ever moves."""

    def __init__(self, window: int, capacity: int, slot: Tensor) -> None:
        self.window, self.slot = window, slot
        self.slots = min(capacity, 8 * ceil_div(window + max(window // 4, _WINDOW_SLACK), 8))
        self.first = 0
        self.first_on_device = slot.new_zeros(()) if self.slots < capacity else 0


class StaticLayer:
    """Goes in front of a layer's own class. Lengths are tensors, so that no step depends on one."""

    is_compileable = True  # transformers then builds every mask, without looking at values
    keys: Tensor
    values: Tensor
    span: Span
    length: Tensor

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.keys.index_copy_(2, self.span.slot, keys)
        self.values.index_copy_(2, self.span.slot, values)
        return self.keys, self.values

    def get_seq_length(self) -> Tensor:
        return self.length

    def get_mask_sizes(self, query_length: int) -> tuple[int, Tensor | int]:
        return self.span.slots, self.span.first_on_device


class StaticCache:
    """`for_model` is what the model gets in place of the user's cache."""

    def __init__(self, user_cache: Any, capacity: int, device: torch.device, lock: Any) -> None:
        self.signature, self.capacity, self.length = signature(user_cache), capacity, 0
        self.for_model, self._lock = copy.copy(user_cache), lock
        self._borrowers: list[weakref.ref[Any]] = []
        self.is_read_whole = False  # then unused slots must be zero, as 0 * NaN is NaN
        self._stream: Any = None  # that of the last use
        windows = {self._window(layer) for layer in user_cache.layers if _has_keys(layer)}
        self.counters = torch.zeros(1 + len(windows), dtype=torch.int64, device=device)
        slots = torch.split(self.counters[1:], 1)
        self._spans = {w: Span(w, capacity, slots[i]) for i, w in enumerate(sorted(windows))}
        self.for_model.layers = [self._static_copy_of(layer) for layer in user_cache.layers]

    def _window(self, layer: Any) -> int:
        return int(min(getattr(layer, "sliding_window", _NO_WINDOW), _NO_WINDOW))

    def _static_copy_of(self, layer: Any) -> Any:
        static = copy.copy(layer)
        vars(static).update(replace_leaves(Tensor, torch.clone, _states(layer)))
        if _has_keys(layer):
            static.__class__ = _with_mixin(StaticLayer, layer.__class__)
            static.span, static.length = self._spans[self._window(layer)], self.counters[0]
            static.keys, static.values = (
                t.new_zeros(*t.shape[:2], static.span.slots, t.shape[3])
                for t in (layer.keys, layer.values)
            )
        return static

    @property
    def attention_layers(self) -> list[StaticLayer]:
        return [layer for layer in self.for_model.layers if isinstance(layer, StaticLayer)]

    @property
    def states(self) -> list[Tensor]:
        """Counters and recurrent states: unlike keys, these go wrong if a step runs twice."""
        return [self.counters, *(t for layer in self.for_model.layers for t in _tensors(layer))]

    def structure(self) -> list[Any]:
        """The identity of each tensor. A replay cannot repeat code that replaces one."""
        return [
            replace_leaves(Tensor, id, dict(vars(part)))
            for part in (self.for_model, *self.for_model.layers)
        ]

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.states, *(t for a in self.attention_layers for t in (a.keys, a.values))]

    @property
    def share_of_memory(self) -> float:
        total: int = _HOST_MEMORY
        if self.counters.is_cuda:
            total = torch.cuda.get_device_properties(self.counters.device).total_memory
        return sum(tensor.nbytes for tensor in self.tensors) / total

    @cached_property
    def has_recurrent_state(self) -> bool:
        return any(hasattr(layer, "recurrent_states") for layer in self.for_model.layers)

    def follow_current_stream(self) -> None:
        """Each thread may have a stream of its own."""
        if self.counters.is_cuda:
            index = self.counters.get_device()
            if not self._stream or self._stream.cuda_stream != raw_stream_getter()(index):
                last, self._stream = self._stream, torch.cuda.current_stream(index)
                self._stream.wait_stream(last or self._stream)

    def has_room(self) -> bool:
        return all(self.length - span.first < span.slots for span in self._spans.values())

    def holds(self, user_cache: Any) -> bool:
        layers = user_cache.layers
        return 0 < len(layers) == len(self._borrowers) and all(
            borrower() is layer for borrower, layer in zip(self._borrowers, layers, strict=True)
        )

    def copy_from(self, user_cache: Any, length: int) -> None:
        self.give_back()
        self.length = length
        for span in self._spans.values():
            span.first = min(max(length - span.window + 1, 0), self.capacity - span.slots)
            if isinstance(span.first_on_device, Tensor):
                span.first_on_device.fill_(span.first)
        counts = [length, *(length - span.first for span in self._spans.values())]
        self.counters.copy_(torch.tensor(counts), non_blocking=True)
        for layer, static in zip(user_cache.layers, self.for_model.layers, strict=True):
            if isinstance(static, StaticLayer):
                kept = self._kept(static)
                if (
                    layer.get_seq_length() != length
                    or layer.keys.shape[2] != kept.stop - kept.start
                ):
                    raise NotReplayable("the layers of its cache differ in length")
                for source, target in ((layer.keys, static.keys), (layer.values, static.values)):
                    (target.zero_() if self.is_read_whole else target)[:, :, kept] = source
            for source, target in zip(_tensors(layer), _tensors(static), strict=False):
                target.copy_(source)

    def _kept(self, static: StaticLayer) -> slice:
        """The slots that the user's layer would hold."""
        first = max(self.length - static.span.window + 1, 0)
        return slice(first - static.span.first, self.length - static.span.first)

    def lend_to(self, user_cache: Any) -> None:
        """Take that cache's tensors away. Until `give_back`, its contents are the ones here."""
        for layer in user_cache.layers:
            names = [n for n, v in vars(layer).items() if n in _GROWING or _tensors_in(v)]
            for name in names:
                delattr(layer, name)
            vars(layer)["_lent"] = self, names
            layer.__class__ = _with_mixin(_LentLayer, layer.__class__)
        self._borrowers = [weakref.ref(layer) for layer in user_cache.layers]

    def give_back(self) -> None:
        with self._lock, torch.inference_mode(False), torch.no_grad():
            borrowers, self._borrowers = self._borrowers, []
            self.follow_current_stream()
            for borrower, static in zip(borrowers, self.for_model.layers, strict=False):
                if (layer := borrower()) is not None:
                    self._restore(layer, static)

    def _restore(self, layer: Any, static: Any) -> None:
        names = vars(layer).pop("_lent")[1]
        object.__setattr__(layer, "__class__", type(layer).__bases__[0])
        values = {name: getattr(static, name) for name in names}
        if isinstance(static, StaticLayer):
            values |= {name: values[name][:, :, self._kept(static)] for name in ("keys", "values")}
            values |= {"cumulative_length": self.length} if "cumulative_length" in values else {}
        vars(layer).update(replace_leaves(Tensor, torch.clone, values))


class _LentLayer:
    """Goes in front of a user's layer while a StaticCache has its tensors."""

    _lent: tuple[StaticCache, list[str]]

    def get_seq_length(self) -> Any:
        if "keys" in self._lent[1] and vars(self).get("is_initialized"):
            return self._lent[0].length
        return give_back(self).get_seq_length()

    def __getattr__(self, name: str) -> Any:
        if name not in self._lent[1]:
            raise AttributeError(name)
        return getattr(give_back(self), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(give_back(self), name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return give_back(self).__reduce_ex__(protocol)


def give_back(layer: Any) -> Any:
    if lent := vars(layer).get("_lent"):
        lent[0].give_back()
    return layer


@cache
def _with_mixin(mixin: Any, original: Any) -> Any:
    """Python swaps an object's class only for one whose first base is the same."""
    own = {
        name: value
        for name, value in vars(mixin).items()
        if name not in ("__dict__", "__weakref__")
    }
    return type(original.__name__, (original, mixin), own)
