"""One decode step: traced from a model's own code, fused, checked, and kept as a CUDA graph.

On a CPU it is not fused, and is kept as a Replay.
"""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quantkit import compat
from quantkit.decoding import cache as caches
from quantkit.decoding.attention import CachedAttention
from quantkit.decoding.attention_hook import attention_through
from quantkit.decoding.call import KEEP, Call, Plan, call_module
from quantkit.decoding.inputs import Inputs, signature
from quantkit.fusion.matmuls import put_weights_side_by_side
from quantkit.fusion.program import Program
from quantkit.fusion.recurrences import Recurrences
from quantkit.fusion.replay import Replay
from quantkit.fusion.scopes import functions_through
from quantkit.fusion.script import Script
from quantkit.fusion.tape import SCALARS, NotReplayable, Tape, replace_leaves
from quantkit.ops.moe.op import MOE

_EXPERTS = MOE, torch.ops.quantkit.expert_linear.default


def has_float32_experts(tape: Tape) -> bool:
    """They have no grouped kernel, so a graph would dequantize and run all of them in each step."""
    return any(node.op in _EXPERTS and node.output.dtype == torch.float32 for node in tape.nodes)


class Step:
    """It serves texts of up to `horizon` tokens, which is the width of the model's masks."""

    program: Program

    def __init__(self, call: Call, plan: Plan, horizon: int, is_fused: bool) -> None:
        """The call's cache is a `stored_copy`."""
        self.plan, self.horizon, self.is_fused = plan, horizon, is_fused
        self.signature, self._device = signature(call), call.ids.device
        self.trusted = weakref.WeakSet[Any]()  # the caches in whose reply a dry run has passed
        self.lost: list[bool] = []  # shared with callbacks, which must not refer to the step
        self._graph: torch.cuda.CUDAGraph | None = None
        self._stream: Any = None  # that of the last use
        self.inputs = Inputs(call, plan, horizon)
        self._attention = CachedAttention(self.inputs.layers, self.inputs.table[0])

    def has_room(self, places: list[caches.Stored], end: int) -> bool:
        blocks = places[0].store.blocks if places else []
        if self.plan.is_whole:
            return all((b.first, b.keys.shape[3]) == (0, self.horizon) for b in blocks)
        return all(end - block.first <= block.keys.shape[3] for block in blocks)

    def load(self, call: Call, places: list[caches.Stored], length: int) -> None:
        self._follow_current_stream()
        self.inputs.load(call, places, length)

    def _follow_current_stream(self) -> None:
        """Each thread may have a stream of its own."""
        if (index := self._device.index) is not None and (
            not self._stream or self._stream.cuda_stream != compat.raw_stream_getter()(index)
        ):
            last, self._stream = self._stream, torch.cuda.current_stream(index)
            self._stream.wait_stream(last or self._stream)

    def _own_code(self, model: nn.Module) -> Any:
        scans = self.is_fused and self.inputs.is_recurrent
        with (
            attention_through(model, self._attention, "sdpa", "eager", needs_masks=True),
            functions_through(model.modules() if scans else (), Recurrences()),
        ):
            return call_module(model, self.inputs.call.arguments)

    def repeats(self, model: nn.Module) -> bool:
        """Whether the model's code still does just what was traced."""
        return self._script.repeats(partial(self._own_code, model))

    def trace(self, model: nn.Module) -> list[Tensor]:
        """The results of the model's code on this step's cache, before any fusing."""
        call = self.inputs.call
        try:
            tape, output = self._record(model)
        except NotReplayable:
            if call.arguments.get(call.mask_name) is not None or not self.inputs.layers:
                raise
            # Some models make a mask of ones for themselves, sized by the cache's length.
            ones = self.inputs.table.new_ones(self.plan.batch, self.horizon)
            call.arguments[call.mask_name] = ones
            tape, output = self._record(model)
        if used := [name for name in self.plan.unused if self._script.uses(call.tensors[name])]:
            raise NotReplayable(f"it reads its argument {used[0]}")
        if self._device.type == "cuda" and has_float32_experts(tape):
            raise NotReplayable("its experts run in float32; use bfloat16 or float16")
        if self.is_fused:
            put_weights_side_by_side(tape, model.parameters())
        parts, self._structure = compat.tree_flatten(output)
        self._parts = [self._stand_in(*numbered) for numbered in enumerate(parts)]
        parts = [part for part, kind in zip(parts, self._parts, strict=True) if kind is Tensor]
        results, views = [part.clone() for part in parts], [*map(tape.view, parts)]
        del output, parts
        self._script.settle()
        executor = Program if self.is_fused else partial(Replay, parameters=model.parameters())
        self.program, self._constants = executor(tape.nodes, views, self._device), tape.constants
        self._keep_conditions(tape)
        return results

    def _stand_in(self, number: int, part: Any) -> Any:
        """For a part of the output: `Tensor` if the step computes it."""
        call = self.inputs.call
        if part is call.given_cache or any(part is blank for blank in call.tensors.values()):
            return part
        if not isinstance(part, (Tensor, *SCALARS)):
            raise NotReplayable(f"it returns a {type(part).__name__}")
        return Tensor if isinstance(part, Tensor) and number not in self._script.handed_on else part

    def _record(self, model: nn.Module) -> tuple[Tape, Any]:
        tensors = [t for layer in self.inputs.layers for t in (layer.keys, layer.values)]
        tape = Tape(self._device, self.inputs.states, () if self.plan.is_whole else tensors)
        self._attention.tape = tape
        self._script, before = Script(self._device), self._identities()
        try:
            with self.inputs.undoing(), tape:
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
        call = self.inputs.call
        cross = call.given_cache.cross_attention_cache.layers if call.has_encoder else ()
        parts = call.given_cache, call.cache, *call.cache.layers, *cross
        return [replace_leaves(Tensor, id, vars(part)) for part in parts]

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
            try:
                with torch.cuda.stream(stream), ExitStack() as capturing:
                    graph.capture_begin(capture_error_mode="thread_local")
                    capturing.callback(graph.capture_end)  # it fails too, if an op has
                    self._outputs = self.program.run()
            except RuntimeError as error:  # the program has run once, so capture is the cause
                raise NotReplayable(f"one of its ops cannot be captured ({error})") from None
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
            if not call.is_encoding and any(t.shape[:2] != self.plan[:2] for t in results):
                raise NotReplayable("it returns something else than a row for each token")
            results = [t[:batch, :tokens] if t.shape[:2] == self.plan[:2] else t for t in results]
        if tokens > 1 and (keep := call.arguments.get(KEEP)):
            results = [results[0][:, -keep:], *results[1:]]
        # An argument that is handed back is this call's, and so is the cache.
        own = {id(blank): call.tensors[name] for name, blank in self.inputs.call.tensors.items()}
        own[id(self.inputs.call.given_cache)], tensors = call.given_cache, iter(results)
        parts = (self._script.handed_on.get(n, part) for n, part in enumerate(self._parts))
        found = [next(tensors).clone() if p is Tensor else own.get(id(p), p) for p in parts]
        return compat.tree_unflatten(found, self._structure)
