"""A model's decode steps: when one is replayed, and when one is built, kept or dropped."""

import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from quantkit import compat
from quantkit.decoding.attention_hook import attention_through
from quantkit.decoding.cache import StaticCache, check_understood, length_of, signature
from quantkit.decoding.prompt_attention import PromptAttention
from quantkit.decoding.step import Call, Step, call_module
from quantkit.errors import warn_once
from quantkit.fusion.guard import Calls, Guard, foreign_code, watching_calls
from quantkit.fusion.tape import NotReplayable, leaves
from quantkit.models import compat as hf_compat

_MOST_STEPS = 4
_MOST_MEMORY = 0.25  # of the GPU's, for the caches of steps that are not in use
# A step's relative distance from the model's own. Rounding alone gives a tenth of it.
_TOLERANCES = {torch.float32: 2e-3, torch.float16: 0.05, torch.bfloat16: 0.2}


class _Differs(NotReplayable):
    pass


def run_own_code(model: nn.Module, arguments: dict[Any, Any]) -> Any:
    with attention_through(model, PromptAttention(), "sdpa"):
        return call_module(model, arguments)


class Decoder:
    """Its callers hold `lock`."""

    def __init__(self, lock: Any) -> None:
        self._lock = lock
        self.steps: dict[Hashable, tuple[Step | None, Guard]] = {}  # in the order of last use
        self._calls_since_build, self._futile_builds = 1 << 30, 0

    def __call__(
        self, model: nn.Module, call: Call, is_unchanged: bool, fuses: bool
    ) -> tuple[Any, bool]:
        """The output, and whether it is a replay's. `is_unchanged` is since the last step."""
        self._calls_since_build += 1
        key = call.key
        if known := self.steps.pop(key, None):
            step, guard = self.steps[key] = known
            try:
                if (
                    step
                    and (out := self._replay(model, call, step, guard, is_unchanged)) is not None
                ):
                    return out, True
            except NotReplayable as reason:
                decline(str(reason))
                return run_own_code(model, call.arguments), False
            if not step and guard.holds(model):
                return run_own_code(model, call.arguments), False
        return self._build(model, call, fuses)

    def _replay(
        self, model: nn.Module, call: Call, step: Step, guard: Guard, is_unchanged: bool
    ) -> Any:
        """None if the step does not apply, with the user's cache as it was."""
        cache, mask = step.cache, call.mask
        if step.lost:
            return None
        cache.follow_current_stream()
        is_new = not (cache.holds(call.cache) and cache.has_room())
        if is_new:
            length = _length(call)
            if length >= cache.capacity or signature(call.cache) != cache.signature:
                return None
            if not guard.holds(model, step.addresses):
                return None
            cache.copy_from(call.cache, length)
            cache.lend_to(call.cache)
        if mask is not None and not mask.shape[1] == cache.length + 1 <= cache.capacity:
            return None
        needs_check = not (is_new or is_unchanged)
        # Writing a key and value twice does no harm, so there the guard works while the GPU does.
        checks_later = step.is_fused and not cache.has_recurrent_state
        if needs_check and not checks_later and not guard.holds(model, step.addresses):
            return None
        step.load(call, is_new)
        if not step.takes_the_same_branches():
            return None
        output = step.run(call.cache)
        if needs_check and checks_later and not guard.holds(model, step.addresses):
            cache.give_back()
            return None
        cache.length += 1
        return output

    def _build(self, model: nn.Module, call: Call, fuses: bool) -> tuple[Any, bool]:
        """Runs the model's own code, and tries to make a step that does the same."""
        try:
            call.check_understood()
            length = _length(call)
            if not length and length_of(call.cache) is None and not _has_state(call.cache):
                return run_own_code(model, call.arguments), False  # a prompt of one token
            self.steps.pop(call.key, None)
            self._wait_if_builds_are_futile()
            with torch.inference_mode(False), torch.no_grad():
                before = StaticCache(call.cache, _capacity(length, call), call.device, self._lock)
                before.copy_from(call.cache, length)
        except (NotReplayable, torch.OutOfMemoryError) as reason:
            decline(str(reason))
            return run_own_code(model, call.arguments), False
        calls: Calls = {}
        unchanged = Guard(model, {})
        with watching_calls(calls):
            own = run_own_code(model, call.arguments)
        try:
            if name := foreign_code(model, calls):
                raise NotReplayable(f"{name} must run at each step")
            if not unchanged.holds(model):
                return own, False  # it is still setting itself up, or keeps state in its modules
            with torch.inference_mode(False), torch.no_grad():
                output = _make_and_check(step := Step(call, before, fuses), model, call, own)
        except (NotReplayable, torch.OutOfMemoryError) as reason:
            decline(str(reason))
            # Rounding can send one token to another expert, so a difference gets more tries.
            if not isinstance(reason, _Differs) or self._futile_builds >= 2:
                self._keep(call.key, None, Guard(model, calls, hf_compat.registries()))
            return own, False
        self._keep(call.key, step, Guard(model, calls, hf_compat.registries()))
        # The fused step's own results go on, so that this call gives what every later one will.
        before.length += 1
        before.lend_to(call.cache)
        return output, True

    def _forget(self) -> None:
        """The weights have moved, so the caches should not stay behind on the GPU."""
        self.steps = {
            key: known for key, known in self.steps.items() if not (known[0] and known[0].lost)
        }

    def _wait_if_builds_are_futile(self) -> None:
        """A build costs as much as ten plain steps, so one that did not last delays the next."""
        wait = 0 if self._futile_builds < 3 else 4 << min(self._futile_builds, 7)
        if self._calls_since_build < wait:
            raise NotReplayable("its state or its arguments' shapes change from step to step")
        lasted = self._calls_since_build > wait + 2
        self._calls_since_build, self._futile_builds = 0, 0 if lasted else self._futile_builds + 1

    def _keep(self, key: Hashable, step: Step | None, guard: Guard) -> None:
        self.steps[key] = step, guard
        if step:
            step.when_lost(weakref.WeakMethod(self._forget))
        held = 0.0
        for age, (old_key, (old, _)) in enumerate(list(self.steps.items())[-2::-1], 1):
            held += old.cache.share_of_memory if old else 0
            if age >= _MOST_STEPS or held > _MOST_MEMORY:
                del self.steps[old_key]


def _make_and_check(step: Step, model: nn.Module, call: Call, own: Any) -> Any:
    """The step's first output. Its cache is then one token on."""
    structure = step.cache.structure()
    step.load(call, True)
    unfused = step.trace(model, call)
    _check_same(unfused, own, "its code gives other results on a cache of fixed size")
    if step.cache.structure() != structure:
        raise NotReplayable("it replaces parts of its cache during a step")
    step.program.compile()
    _check_same(output := step.run(call.cache), unfused, "its fused step differs from its own")
    step.capture()
    return output


def decline(reason: str) -> None:
    warn_once(f"decoding without a CUDA graph or other replay, since {reason}")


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
