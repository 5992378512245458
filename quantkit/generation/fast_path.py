"""Make a model's own calls fast: whoever asks it for one more token gets a replayed CUDA graph.

`generate`, pipelines and hand-written loops all call the model so. None of them is changed, and so
every setting, streamer and stopping criterion works as it does on the dense model.
"""

import threading
import weakref
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from quantkit import compat
from quantkit.errors import warn_once
from quantkit.fusion.guard import Calls, Guard, foreign_code, watching_calls
from quantkit.fusion.modules import RowModules
from quantkit.fusion.tape import NotReplayable, leaves
from quantkit.generation.cache import StaticCache, check_understood, length_of, signature
from quantkit.generation.step import Call, Step, call_module
from quantkit.hf import compat as hf_compat
from quantkit.hf.attention import FlashWhereMaskIsBand, attention_through
from quantkit.runtime.gpu import has_kernels

_FEWEST_TO_FUSE = 512  # tokens in a call: fewer wait for the host, fused or not
_MOST_STEPS = 4
_MOST_MEMORY = 0.25  # of the GPU's, for the caches of steps that are not in use
# A step's relative distance from the model's own. Rounding alone gives a tenth of it.
_TOLERANCES = {torch.float32: 2e-3, torch.float16: 0.05, torch.bfloat16: 0.2}


def install(module: nn.Module) -> None:
    """For each outermost transformers model in it, packed or dense. A call does the rest."""
    if isinstance(module, PreTrainedModel):
        _path_of(module).is_on = True
    else:
        for child in module.children():
            install(child)


@contextmanager
def enabled(module: nn.Module) -> Iterator["_Thread"]:
    """For this thread, which promises not to change the model meanwhile."""
    thread = _path_of(next(m for m in module.modules() if isinstance(m, PreTrainedModel))).thread
    thread.is_trusted, thread.replayed = True, False
    try:
        yield thread
    finally:
        thread.is_trusted = False


def _path_of(model: nn.Module, is_on: bool = False) -> "FastPath":
    if "_quantkit" not in vars(model):
        vars(model)["_quantkit"] = path = FastPath(model, is_on)
        compat.route_calls(model, path)
    return cast(FastPath, vars(model)["_quantkit"])


def is_fast(x: Tensor) -> bool:
    """On a CPU the model's own code is as fast as a replay of its ops."""
    return has_kernels(x)


class _Differs(NotReplayable):
    pass


class _Thread(threading.local):
    is_trusted = False
    replayed = False  # in its last call


class FastPath:
    """`model(...)` calls this."""

    def __init__(self, model: nn.Module, is_on: bool) -> None:
        self.is_on, self.thread = is_on, _Thread()
        self._model, self._lock = weakref.ref(model), threading.RLock()
        self._steps: dict[Hashable, tuple[Step | None, Guard]] = {}  # in the order of last use
        self._calls_since_build, self._futile_builds = 1 << 30, 0
        self._modules = RowModules()

    def __reduce__(self) -> tuple[Any, ...]:
        return _path_of, (self._model(), self.is_on)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = cast(nn.Module, self._model())
        is_traced = torch.compiler.is_compiling() or compat.is_tracer_active()
        if is_traced or not (self.is_on or self.thread.is_trusted):
            return compat.MODULE_CALL(model, *args, **kwargs)
        x = next(leaves(Tensor, (args, tuple(kwargs.values()))), None)
        if x is None or not is_fast(x) or (x.is_cuda and torch.cuda.is_current_stream_capturing()):
            return compat.MODULE_CALL(model, *args, **kwargs)
        call = Call.of(args, kwargs)
        if torch.is_grad_enabled() or model.training or compat.is_any_autocast_enabled():
            if call:
                _decline("gradients, training or autocast are on")
            return compat.MODULE_CALL(model, *args, **kwargs)
        with self._lock:
            self.thread.replayed = False
            if call:
                return self._decode(model, call)
            is_long = x.shape[:2].numel() >= _FEWEST_TO_FUSE
            with self._modules.fusing(model) if is_long else nullcontext():
                return self._run_own_code(model, dict(enumerate(args)) | kwargs)

    def _run_own_code(self, model: nn.Module, arguments: dict[Any, Any]) -> Any:
        with attention_through(FlashWhereMaskIsBand()):
            return call_module(model, arguments)

    def _decode(self, model: nn.Module, call: Call) -> Any:
        self._calls_since_build += 1
        key = call.key
        if known := self._steps.pop(key, None):
            step, guard = self._steps[key] = known
            try:
                if step and (output := self._replay(model, call, step, guard)) is not None:
                    self.thread.replayed = True
                    return output
            except NotReplayable as reason:
                _decline(str(reason))
                return self._run_own_code(model, call.arguments)
            if not step and guard.holds(model):
                return self._run_own_code(model, call.arguments)
        return self._build(model, call)

    def _replay(self, model: nn.Module, call: Call, step: Step, guard: Guard) -> Any:
        """None if the step does not apply, with the user's cache as it was."""
        cache, mask = step.cache, call.mask
        if step.lost:
            return None
        if call.device.type == "cuda":
            stream = torch.cuda.current_stream(call.device)
            if cache.stream and stream != cache.stream:
                stream.wait_stream(cache.stream)
            cache.stream = stream
        is_new = not (cache.holds(call.cache) and cache.has_room())
        if is_new:
            length = _length(call)
            if length >= cache.capacity or signature(call.cache) != cache.signature:
                return None
            if not guard.holds(model, step.addresses):
                return None
            cache.take_over(call.cache, length)
        if mask is not None and not mask.shape[1] == cache.length + 1 <= cache.capacity:
            return None
        # Writing a key and value twice does no harm, so the guard can work while the GPU does.
        checks_first = cache.has_recurrent_state
        if checks_first and not (
            is_new or self.thread.is_trusted or guard.holds(model, step.addresses)
        ):
            return None
        step.load(call, is_new)
        if not step.takes_the_same_branches():
            return None
        output = step.run(call.cache)
        if not (
            checks_first or is_new or self.thread.is_trusted or guard.holds(model, step.addresses)
        ):
            cache.give_back()
            return None
        cache.length += 1
        return output

    def _build(self, model: nn.Module, call: Call) -> Any:
        """Answers the call with the model's own code, and makes a step for the calls after it."""
        try:
            call.check_understood()
            length = _length(call)
            if not length and length_of(call.cache) is None and not _has_state(call.cache):
                return self._run_own_code(model, call.arguments)  # a prompt of one token
            self._steps.pop(call.key, None)
            self._wait_if_builds_are_futile()
            with torch.inference_mode(False), torch.no_grad():
                before = StaticCache(call.cache, _capacity(length, call), call.device, self._lock)
                before.copy_from(call.cache, length)
        except (NotReplayable, torch.OutOfMemoryError) as reason:
            _decline(str(reason))
            return self._run_own_code(model, call.arguments)
        calls: Calls = {}
        unchanged = Guard(model, {})
        with attention_through(FlashWhereMaskIsBand()), watching_calls(calls):
            own = call_module(model, call.arguments)
        try:
            if name := foreign_code(model, calls):
                raise NotReplayable(f"{name} must run at each step")
            if unchanged.holds(model, frozenset()):  # or it is still setting itself up
                with torch.inference_mode(False), torch.no_grad():
                    self._keep(call.key, *self._make_step(model, call, before, own, calls))
        except (NotReplayable, torch.OutOfMemoryError) as reason:
            _decline(str(reason))
            # Rounding can send one token to another expert, so a difference gets more tries.
            if not isinstance(reason, _Differs) or self._futile_builds >= 2:
                self._keep(call.key, None, Guard(model, calls, hf_compat.registries()))
        return own

    def _make_step(
        self,
        model: nn.Module,
        call: Call,
        cache: StaticCache,
        own: Any,
        calls: Calls,
    ) -> tuple[Step, Guard]:
        step, structure = Step(call, cache), cache.structure()
        step.load(call, True)
        unfused = step.trace(model, call, calls)
        _check_same(unfused, own, "its code gives other results on a cache of fixed size")
        if cache.structure() != structure:
            raise NotReplayable("it replaces parts of its cache during a step")
        step.program.compile()
        _check_same(step.run(call.cache), unfused, "its fused step differs from its own")
        step.capture()
        return step, Guard(model, calls, hf_compat.registries())

    def _forget(self) -> None:
        """The weights have moved, so the caches should not stay behind on the GPU."""
        self._steps = {
            key: known for key, known in self._steps.items() if not (known[0] and known[0].lost)
        }

    def _wait_if_builds_are_futile(self) -> None:
        """A build costs as much as ten plain steps, so one that did not last delays the next."""
        wait = 0 if self._futile_builds < 3 else 4 << min(self._futile_builds, 7)
        if self._calls_since_build < wait:
            raise NotReplayable("its state or its arguments' shapes change from step to step")
        lasted = self._calls_since_build > wait + 2
        self._calls_since_build, self._futile_builds = 0, 0 if lasted else self._futile_builds + 1

    def _keep(self, key: Hashable, step: Step | None, guard: Guard) -> None:
        self._steps[key] = step, guard
        if step:
            step.when_lost(weakref.WeakMethod(self._forget))
        held = 0.0
        for age, (old_key, (old, _)) in enumerate(list(self._steps.items())[-2::-1], 1):
            held += old.cache.share_of_memory if old else 0
            if age >= _MOST_STEPS or held > _MOST_MEMORY:
                del self._steps[old_key]


def _decline(reason: str) -> None:
    warn_once(f"decoding without a CUDA graph, since {reason}")


def _has_state(cache: Any) -> bool:
    return any(any(getattr(layer, "has_previous_state", {}).values()) for layer in cache.layers)


def _length(call: Call) -> int:
    """The tokens before this one. Where no layer keeps keys, only a mask can need to know."""
    check_understood(call.cache)
    length, mask = length_of(call.cache), call.mask
    if length is None:
        return 0 if mask is None else mask.shape[1] - 1
    if mask is not None and mask.shape[1] != length + 1:
        raise NotReplayable("its attention mask is not as long as its cache")
    return length


def _capacity(length: int, call: Call) -> int:
    """With room to grow, since outgrowing it means a new trace. It is 1 or 1.5 times 2^n."""
    batch = len(next(leaves(Tensor, tuple(call.arguments.values()))))
    wanted = length + max(length // 4, 1024 // batch, 320)
    power = 1 << (wanted - 1).bit_length()
    return power * 3 // 4 if wanted <= power * 3 // 4 else power


def _check_same(found: Any, own: Any, fault: str) -> None:
    """The last defence against a step that is wrong in silence."""
    ours, theirs = (list(leaves(Tensor, compat.tree_flatten(o)[0])) for o in (found, own))
    if [(t.shape, t.dtype) for t in ours] != [(t.shape, t.dtype) for t in theirs]:
        raise NotReplayable("what it returns depends on the length of its cache")
    for a, b in zip(ours, theirs, strict=True):
        tolerance = _TOLERANCES.get(b.dtype, 0)
        a, b = (t.float().nan_to_num(0, 0, 0) for t in (a, b))
        if not (a - b).norm() <= tolerance * b.norm():
            raise _Differs(fault)
