"""One decode step: traced from a model's own code, fused, checked, and kept as a CUDA graph.

On a CPU it is not fused, and is kept as a Replay.
"""

import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Cache

from quantkit import compat
from quantkit.decoding.attention import CachedAttention
from quantkit.decoding.attention_hook import attention_through
from quantkit.decoding.cache import StaticCache
from quantkit.fusion.matmuls import put_weights_side_by_side
from quantkit.fusion.program import Program
from quantkit.fusion.replay import Replay
from quantkit.fusion.schedule import ATTEND
from quantkit.fusion.tape import SCALARS, NotReplayable, Tape

_MASK = "attention_mask"


class Call(NamedTuple):
    """A model's arguments for one new token in each sequence. Positional ones go by number."""

    arguments: dict[Any, Any]
    cache: Any
    device: torch.device

    @classmethod
    def of(cls, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Call | None":
        arguments = dict(enumerate(args)) | kwargs
        cache = next((value for value in kwargs.values() if isinstance(value, Cache)), None)
        names = 0, "input_ids", "inputs_embeds", "decoder_input_ids"
        ids = next((arguments[name] for name in names if arguments.get(name) is not None), None)
        if cache is None or not isinstance(ids, Tensor) or ids.ndim < 2 or ids.shape[1] != 1:
            return None
        return cls(arguments, cache, ids.device)

    @property
    def mask(self) -> Tensor | None:
        """The padding mask, which grows by a column with each step."""
        mask = self.arguments.get(_MASK)
        return mask if isinstance(mask, Tensor) and mask.ndim == 2 else None

    @property
    def key(self) -> Hashable:
        """Calls with the same key differ only in their tensors' values."""
        parts, mask = [], self.mask
        for name, value in self.arguments.items():
            if isinstance(value, Tensor):
                value = value.shape[: 1 if value is mask else None], value.dtype, value.device
            elif not isinstance(value, SCALARS):
                value = type(value)
            parts.append((name, value))
        return tuple(parts)

    def check_understood(self) -> None:
        for name, value in self.arguments.items():
            if not (isinstance(value, (Tensor, *SCALARS)) or value is self.cache):
                raise NotReplayable(f"its argument {name} is a {type(value).__name__}")
            if isinstance(value, Tensor) and value.device != self.device:
                raise NotReplayable(f"its argument {name} is on another device")


def call_module(model: nn.Module, arguments: dict[Any, Any]) -> Any:
    args = [value for name, value in arguments.items() if isinstance(name, int)]
    kwargs = {name: value for name, value in arguments.items() if isinstance(name, str)}
    return compat.MODULE_CALL(model, *args, **kwargs)


class Step:
    """`trace` and `capture` make it. It stays valid only as long as a guard on the model holds."""

    program: Program | Replay

    def __init__(self, call: Call, cache: StaticCache, is_fused: bool) -> None:
        self.cache, self.is_fused, self._device = cache, is_fused, call.device
        self._inputs = {
            name: value.clone(memory_format=torch.contiguous_format)
            for name, value in call.arguments.items()
            if isinstance(value, Tensor) and value is not call.mask
        }
        self._mask = (
            None if call.mask is None else call.mask.new_zeros(len(call.mask), cache.capacity)
        )
        self.lost: list[bool] = []  # shared with callbacks, which must not refer to the step
        self._graph: torch.cuda.CUDAGraph | None = None

    def load(self, call: Call, is_new_sequence: bool) -> None:
        if self._inputs:
            compat.copy_each(
                [*self._inputs.values()], [call.arguments[name] for name in self._inputs]
            )
        if self._mask is not None and (mask := call.mask) is not None:
            if is_new_sequence:
                self._mask.zero_()
            self._mask[:, : mask.shape[1]] = mask

    def trace(self, model: nn.Module, call: Call) -> Any:
        """The result is the model's output from the static cache, before any fusing."""
        try:
            tape, output = self._record(model, call)
        except NotReplayable:
            if call.arguments.get(_MASK) is not None or not self.cache.attention_layers:
                raise
            # Some models make a mask of ones for themselves, sized by the cache's length.
            batch = len(self.cache.attention_layers[0].keys)
            self._mask = self.cache.counters.new_ones(batch, self.cache.capacity)
            tape, output = self._record(model, call)
        if self.is_fused:
            put_weights_side_by_side(tape, model.parameters())
        written = {b for node in tape.nodes if node.op is ATTEND for b in node.reads}
        layers = self.cache.attention_layers
        self.cache.is_read_whole = any(tape.view(t.keys).buffer not in written for t in layers)
        parts, self._structure = compat.tree_flatten(output)
        for part in parts:
            if not (isinstance(part, (Tensor, *SCALARS)) or part is self.cache.for_model):
                raise NotReplayable(f"it returns a {type(part).__name__}")
        self._parts = [Tensor if isinstance(part, Tensor) else part for part in parts]
        outputs = [tape.view(part) for part in parts if isinstance(part, Tensor)]
        if self.is_fused:
            self.program = Program(tape.nodes, outputs, self._device)
        elif self.cache.is_read_whole:
            raise NotReplayable("its attention would read the unused part of a cache too")
        else:
            self.program = Replay(tape.nodes, outputs, model.parameters())
        self._constants = tape.constants
        self._keep_conditions(tape)
        self._watch_memory()
        return output

    def _keep_conditions(self, tape: Tape) -> None:
        """A branch on the positions, say, is worked out before each replay."""
        self._expected = [truth for _, truth in tape.conditions]
        pure = [node for node in tape.nodes if not node.mutates]
        self._conditions = Program(pure, [view for view, _ in tape.conditions], self._device)
        read = {buffer for step in self._conditions.steps for buffer in step.reads}
        read.discard(tape.view(self.cache.counters).buffer)  # which changes last
        if len(self._conditions.steps) > 8 or any(read & {*node.mutates} for node in tape.nodes):
            raise NotReplayable("it branches on values that a step computes")

    def _record(self, model: nn.Module, call: Call) -> tuple[Tape, Any]:
        arguments = {
            k: self.cache.for_model if v is call.cache else v for k, v in call.arguments.items()
        }
        arguments |= self._inputs if self._mask is None else self._inputs | {_MASK: self._mask}
        tape, attention = Tape(self._device, self.cache.tensors), CachedAttention(self.cache)
        states = [(t, t.clone()) for t in self.cache.states]
        try:
            with attention_through(model, attention, "sdpa", "eager"), attention, tape:
                output = call_module(model, arguments)
                self.cache.counters.add_(1)
        except (NotReplayable, torch.OutOfMemoryError):
            raise
        except Exception as error:  # model code may reject a static cache in any way
            raise NotReplayable(f"its code needs a growing cache ({error!r})") from None
        finally:
            for state, saved in states:
                state.copy_(saved)
        return tape, output

    def _watch_memory(self) -> None:
        """A graph knows only addresses. It must not run once a tensor behind one is gone."""
        programs = self.program, self._conditions
        storages = [b.storage() for program in programs for b in program.externals if b.storage]
        if any(storage is None for storage in storages):
            raise NotReplayable("it replaces its own tensors during a step")
        self.addresses = frozenset(
            storage.data_ptr() for storage in storages if storage is not None
        )
        self._storages = [weakref.ref(storage) for storage in storages]

    def when_lost(self, forget: "weakref.WeakMethod[Any]") -> None:
        lost = self.lost

        def note(_: object) -> None:
            lost.append(True)
            if method := forget():
                method()

        self._storages = [weakref.ref(storage(), note) for storage in self._storages]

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

    def run(self, user_cache: Any) -> Any:
        """The model's output, in tensors that the next step will not overwrite."""
        if self._graph:
            self._graph.replay()
        tensors = iter(self._outputs if self._graph else self.program.run())
        static = self.cache.for_model
        parts = [
            next(tensors).clone() if p is Tensor else user_cache if p is static else p
            for p in self._parts
        ]
        return compat.tree_unflatten(parts, self._structure)
