"""One decode step: traced from a model's own code, fused, checked, and kept as a CUDA graph.

On a CPU it is not fused, and is kept as a Replay.
"""

import copy
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quantkit import compat
from quantkit.decoding import cache as caches
from quantkit.decoding.attention import CachedAttention, TracedLayer
from quantkit.decoding.attention_hook import attention_through
from quantkit.decoding.call import KEEP, MASK, Call, Plan, call_module
from quantkit.fusion.matmuls import put_weights_side_by_side
from quantkit.fusion.program import Program
from quantkit.fusion.replay import Replay
from quantkit.fusion.script import Script
from quantkit.fusion.tape import SCALARS, NotReplayable, Tape, replace_leaves


class Step:
    """It serves texts of up to `horizon` tokens, which is the width of the model's masks."""

    program: Program

    def __init__(self, call: Call, plan: Plan, horizon: int, is_fused: bool) -> None:
        """The call's cache is a `stored_copy`."""
        self.plan, self.horizon, self.is_fused = plan, horizon, is_fused
        self.signature, self._device = caches.signature(call.cache), call.ids.device
        self.trusted = weakref.WeakSet[Any]()  # the caches in whose reply a dry run has passed
        self.lost: list[bool] = []  # shared with callbacks, which must not refer to the step
        self._graph: torch.cuda.CUDAGraph | None = None
        self._stream: Any = None  # that of the last use
        # A graph changes these where they lie, so it keeps them, and lends them to a cache.
        tensors = [owner[key] for owner, key in self._slots(call.cache)]
        self.states, self._lent = [t.detach() for t in tensors], [*map(weakref.ref, tensors)]
        self._loaded: object = None
        self._make_cache(call.cache)
        self._arguments = dict(call.arguments)
        for name, value in call.arguments.items():
            if value is call.cache:
                self._arguments[name] = self._cache
            elif name == KEEP and plan.tokens > 1:
                self._arguments[name] = 0
            elif isinstance(value, Tensor):
                shape = list(value.shape)
                if shape[:1] == [len(call.ids)] and plan.batch > len(call.ids):
                    shape[0] = plan.batch
                if value is call.mask or plan.tokens > 1:
                    shape[1] = horizon if value is call.mask else plan.tokens
                self._arguments[name] = value.new_zeros(shape)
        self._mask_end = 0

    def _slots(self, cache: Any) -> list[caches.Slot]:
        places = caches.places_of(cache) if self.plan.is_whole else None
        blocks = places[0].store.blocks if places else []
        whole = [(vars(block), side) for block in blocks for side in ("keys", "values")]
        return caches.recurrent_slots(cache.layers) + whole

    def _make_cache(self, cache: Any) -> None:
        """The one that the model's code gets."""
        self._cache, self.layers = copy.copy(cache), list[TracedLayer]()
        self._cache.layers = []
        # The length and the count of real queries, then each layer's place.
        self._table = torch.zeros(1 + len(cache.layers), 4, dtype=torch.int64, device=self._device)
        self._length = self._table[0, 0]
        for layer in cache.layers:
            stored = vars(layer).get("stored")
            self._cache.layers.append(new := caches.copy_as(TracedLayer if stored else None, layer))
            if stored:
                self.layers.append(new)
                new.length, new.place = self._length, self._table[len(self.layers)]
                new.is_whole, new.new = self.plan.is_whole, []
                new.keys, new.values = (
                    t.detach()[stored.index]
                    if new.is_whole
                    else t.new_zeros(1).expand(
                        self.plan.batch, t.shape[2], self.horizon, t.shape[4]
                    )
                    for t in (stored.block.keys, stored.block.values)
                )
                vars(new).pop("cumulative_length", None)  # code that reads it would go stale
        slots = caches.recurrent_slots(self._cache.layers)
        self.is_recurrent = bool(slots)
        for (owner, key), state in zip(slots, self.states, strict=False):
            owner[key] = state
        self._attention = CachedAttention(self.layers, self._table[0])

    def has_room(self, places: list[caches.Stored], end: int) -> bool:
        blocks = places[0].store.blocks if places else []
        if self.plan.is_whole:
            return all((b.first, b.keys.shape[3]) == (0, self.horizon) for b in blocks)
        return all(end - block.first <= block.keys.shape[3] for block in blocks)

    def is_steady(self, cache: Any) -> bool:
        """Whether no recurrent layer was reset, or told to keep its past, since the dry run."""
        pairs = zip(cache.layers, self._cache.layers, strict=False)
        return not self.is_recurrent or all(
            not layer.record_past and layer.has_previous_state == own.has_previous_state
            for layer, own in pairs
            if caches.is_recurrent(own)
        )

    def load(self, call: Call, places: list[caches.Stored], length: int) -> None:
        self._follow_current_stream()
        if self.states:
            self._lend_states(call.cache)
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
            self._table[: len(rows)].copy_(rows, non_blocking=True)
            self._loaded = loaded
        for name, value in call.arguments.items():
            if isinstance(value, Tensor):
                target = self._arguments[name]
                if name == MASK and value.ndim == 2:
                    if value.shape[1] < self._mask_end:
                        target.zero_()
                    target, self._mask_end = target[:, : value.shape[1]], value.shape[1]
                _fill(target, value)

    def _follow_current_stream(self) -> None:
        """Each thread may have a stream of its own."""
        if (index := self._device.index) is not None and (
            not self._stream or self._stream.cuda_stream != compat.raw_stream_getter()(index)
        ):
            last, self._stream = self._stream, torch.cuda.current_stream(index)
            self._stream.wait_stream(last or self._stream)

    def _lend_states(self, cache: Any) -> None:
        for i, ((owner, key), state) in enumerate(
            zip(self._slots(cache), self.states, strict=True)
        ):
            if owner[key] is not (lent := self._lent[i]()) or lent.data_ptr() != state.data_ptr():
                with caches.lasting_tensors():
                    if lent is not None:
                        lent.data = lent.clone()  # the last cache keeps its values
                    owner[key] = state.copy_(owner[key]).detach()
                self._lent[i] = weakref.ref(owner[key])

    @contextmanager
    def undoing(self) -> Iterator[None]:
        """Unlike keys, recurrent states go wrong if a step runs twice."""
        saved = [(o[k], o[k].clone()) for o, k in caches.recurrent_slots(self._cache.layers)]
        try:
            yield
        finally:
            for state, values in saved:
                state.copy_(values)

    def _own_code(self, model: nn.Module) -> Any:
        with attention_through(model, self._attention, "sdpa", "eager", needs_masks=True):
            return call_module(model, self._arguments)

    def repeats(self, model: nn.Module) -> bool:
        """Whether the model's code still does just what was traced."""
        return self._script.repeats(partial(self._own_code, model))

    def trace(self, model: nn.Module) -> list[Tensor]:
        """The results of the model's code on this step's cache, before any fusing."""
        try:
            tape, output = self._record(model)
        except NotReplayable:
            if self._arguments.get(MASK) is not None or not self.layers:
                raise
            # Some models make a mask of ones for themselves, sized by the cache's length.
            self._arguments[MASK] = self._table.new_ones(self.plan.batch, self.horizon)
            tape, output = self._record(model)
        if self.is_fused:
            put_weights_side_by_side(tape, model.parameters())
        parts, self._structure = compat.tree_flatten(output)
        for kind in map(type, (part for part in parts if part is not self._cache)):
            if not issubclass(kind, (Tensor, *SCALARS)):
                raise NotReplayable(f"it returns a {kind.__name__}")
        self._parts = [Tensor if isinstance(part, Tensor) else part for part in parts]
        results = [part.clone() for part in parts if isinstance(part, Tensor)]
        views = [tape.view(part) for part in parts if isinstance(part, Tensor)]
        del output, parts
        self._script.settle()
        executor = Program if self.is_fused else partial(Replay, parameters=model.parameters())
        self.program, self._constants = executor(tape.nodes, views, self._device), tape.constants
        self._keep_conditions(tape)
        return results

    def _record(self, model: nn.Module) -> tuple[Tape, Any]:
        tensors = [t for layer in self.layers for t in (layer.keys, layer.values)]
        tape = Tape(self._device, self.states, () if self.plan.is_whole else tensors)
        self._script, before = Script(self._device), self._identities()
        try:
            with self.undoing(), tape:
                output = self._script.record(partial(self._own_code, model), self._attention.run)
        except (NotReplayable, torch.OutOfMemoryError):
            raise
        except Exception as error:  # model code may reject a static cache in any way
            raise NotReplayable(f"its code needs a growing cache ({error!r})") from None
        finally:
            is_cached = self._attention.finish()
        if not is_cached or self._identities() != before:
            raise NotReplayable("it does not simply add to each layer of its cache")
        return tape, output

    def _identities(self) -> list[Any]:
        """A replay cannot repeat code that replaces a part of its cache."""
        return [replace_leaves(Tensor, id, vars(p)) for p in (self._cache, *self._cache.layers)]

    def _keep_conditions(self, tape: Tape) -> None:
        """A branch on the positions, say, is worked out before each replay."""
        self._expected = [truth for _, truth in tape.conditions]
        pure = [node for node in tape.nodes if not node.mutates]
        self._conditions = Program(pure, [view for view, _ in tape.conditions], self._device)
        read = {buffer for step in self._conditions.steps for buffer in step.reads}
        if len(self._conditions.steps) > 8 or any(read & {*node.mutates} for node in tape.nodes):
            raise NotReplayable("it branches on values that a step computes")

    def when_lost(self, forget: "weakref.WeakMethod[Callable[[], None]]") -> None:
        """A graph knows only addresses. It must not run once a tensor behind one is gone."""
        programs, lost = (self.program, self._conditions), self.lost
        storages = [b.storage() for program in programs for b in program.externals if b.storage]
        if any(storage is None for storage in storages):
            raise NotReplayable("it replaces its own tensors during a step")

        def note(_: object) -> None:
            lost.append(True)
            if method := forget():
                method()

        self._storages = [weakref.ref(storage, note) for storage in storages]

    def capture(self) -> None:
        if self._device.type != "cuda":
            return
        with torch.cuda.device(self._device):
            graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()  # type: ignore[no-untyped-call]
            with torch.cuda.stream(stream):
                graph.capture_begin(capture_error_mode="thread_local")
                try:
                    self._outputs = self.program.run()
                except RuntimeError as error:  # the program has run once, so capture is the cause
                    raise NotReplayable(f"one of its ops cannot be captured ({error})") from None
                finally:
                    graph.capture_end()
        self._graph = graph

    def takes_the_same_branches(self) -> bool:
        return not self._expected or [bool(t) for t in self._conditions.run()] == self._expected

    def run(self) -> list[Tensor]:
        """The next run overwrites the results."""
        if not self._graph:
            return self.program.run()
        self._graph.replay()
        return self._outputs

    def output(self, results: list[Tensor], call: Call) -> Any:
        """What the model would return for this call: copies of the results, without the padding."""
        batch, tokens = call.ids.shape[:2]
        if (batch, tokens) != self.plan[:2]:
            if any(t.shape[:2] != self.plan[:2] for t in results):
                raise NotReplayable("it returns something else than a row for each token")
            results = [t[:batch, :tokens] for t in results]
        if tokens > 1 and (keep := call.arguments.get(KEEP)):
            results = [results[0][:, -keep:], *results[1:]]
        tensors, own = iter(results), self._cache
        parts = [
            next(tensors).clone() if p is Tensor else call.cache if p is own else p
            for p in self._parts
        ]
        return compat.tree_unflatten(parts, self._structure)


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
