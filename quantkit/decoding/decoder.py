"""A model's decode steps: when one is trusted and replayed, and when one is built or dropped."""

import weakref
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from quantkit import compat
from quantkit.decoding import cache as caches
from quantkit.decoding.attention_hook import attention_through
from quantkit.decoding.call import MOST_TOKENS, Call, Plan, call_module
from quantkit.decoding.inputs import signature
from quantkit.decoding.prompt_attention import PromptAttention
from quantkit.decoding.step import Step
from quantkit.errors import warn_once
from quantkit.fusion.guard import Guard, foreign_code
from quantkit.fusion.tape import NotReplayable, leaves
from quantkit.models import compat as hf_compat

_MOST_STEPS = 6
_MOST_WITH_STATES = 2  # these keep a cache's worth of memory
_NOISE_DRAWS = 4  # one draw can happen to move the result very little
_FEW_SCORES = 16  # as a classifier gives. Each may count by itself.
_HORIZON = 1 << 14  # masks of this width cost a step a few microseconds


class _Differs(NotReplayable):
    pass


def run_own_code(model: nn.Module, arguments: dict[Any, Any]) -> Any:
    with attention_through(model, PromptAttention(), "sdpa"):
        return call_module(model, arguments)


def decline(reason: str) -> None:
    warn_once(f"running without a CUDA graph or other replay, since {reason}")


def context_length(model: Any) -> int:
    """0 if there is no limit, for which XLNet says -1."""
    return max(getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0, 0)


class Decoder:
    """Its callers take turns."""

    def __init__(self) -> None:
        self.steps: dict[Plan, Step] = {}  # in the order of last use
        self._refused: set[Plan] = set()  # until the model changes
        self._guard: Guard | None = None
        self._foreign: str | None = None
        self._calls_since_build, self._futile_builds = 1 << 30, 0
        self._misses, self._misses_to_build = Counter[Plan](), 2  # of an encoder

    def distrust(self, cache: Any = None) -> None:
        """A new reply begins, on this cache or on any. Each step needs a dry run before it."""
        for step in list(self.steps.values()):
            step.trusted.clear() if cache is None else step.trusted.discard(cache)

    def __call__(
        self, model: nn.Module, call: Call, plans: list[Plan], is_fused: bool, is_unchanged: bool
    ) -> tuple[Any, bool]:
        """The output, and whether it is a replay's. `is_unchanged` is since the last step."""
        self._calls_since_build += 1
        try:
            if plan := next((plan for plan in plans if plan in self.steps), None):
                step = self.steps[plan] = self.steps.pop(plan)
                if (output := self._replay(model, call, step, is_unchanged)) is not None:
                    return output, True
            self._notice_changes(model)
            plans = [plan for plan in plans if plan not in self._refused]
            plans = self._worth_building(call, plans) if call.is_encoding else plans
            twin = self._copy_to_build_on(model, call) if plans else None
        except (NotReplayable, torch.OutOfMemoryError) as reason:
            decline(str(reason))
            twin = None
        self.distrust(call.cache)
        own = run_own_code(model, call.arguments)
        # A model that has changed is still setting itself up, or keeps state in its modules.
        if twin is None or not (self._guard and self._guard.holds(model)):
            return own, False
        if call.is_encoding and any(isinstance(x, Cache) for x in compat.tree_flatten(own)[0]):
            self._refused.update(plans)  # a decoder's prompt after all
            return own, False
        return self._build(model, call, twin, plans, is_fused, own)

    def _notice_changes(self, model: nn.Module) -> None:
        if not (self._guard and self._guard.holds(model)):
            tables = *hf_compat.registries(), *map(vars, caches.UNDERSTOOD_LAYERS)
            self._guard = Guard(model, tables)
            forwards = (module.forward for module in model.modules())
            self._foreign = foreign_code([*compat.forward_hooks(model), *forwards])
            self._refused.clear()
            self.distrust()
        if self._foreign:
            raise NotReplayable(f"{self._foreign} must run at each step")

    def _replay(self, model: nn.Module, call: Call, step: Step, is_unchanged: bool) -> Any:
        """None if the step does not apply, with the cache's contents as they were."""
        cache, tokens = call.cache, call.ids.shape[1]
        places = caches.places_of(cache)
        if places is None or len(places) != len(step.inputs.layers):
            self.distrust(cache)
        # Writing a key and value twice does no harm, so there the guard works while the GPU does.
        guards_later = step.is_fused and not step.inputs.is_recurrent and cache in step.trusted
        if cache not in step.trusted or not (is_unchanged or guards_later):
            self._notice_changes(model)
        if cache not in step.trusted or not step.inputs.is_steady(call):
            if signature(call) != step.signature or not step.repeats(model):
                return None
            step.trusted.add(cache)
        length = places[0].length if places and call.mask is None else call.length()
        if step.lost or length + step.plan.tokens > step.horizon or _overruns(model, call, length):
            return None
        if places is None or not step.has_room(places, length + tokens):
            whole = step.horizon if step.plan.is_whole else None
            cache.layers[:] = caches.stored_copy(cache, whole).layers
            places = caches.places_of(cache) or []
        step.load(call, places, length)
        if not step.takes_the_same_branches():
            return None
        output = step.output(step.run(), call)
        if guards_later and not is_unchanged and not (self._guard and self._guard.holds(model)):
            self.distrust()
            return self._replay(model, call, step, False)
        _advance(cache, length + tokens)
        return output

    def _worth_building(self, call: Call, plans: list[Plan]) -> list[Plan]:
        """An encoder's sizes may never come again, so each build waits longer than the last."""
        self._misses.update(plans[:1])
        if not plans or self._misses[plans[0]] < self._misses_to_build:
            return []
        self._misses[plans[0]], self._misses_to_build = 0, min(2 * self._misses_to_build, 1024)
        # After padding of the user's, a check would not show what ours does to the last token.
        return plans if call.mask is not None and call.mask[:, -1].any() else plans[-1:]

    def _copy_to_build_on(self, model: nn.Module, call: Call) -> Any:
        """None for a prompt."""
        signature(call)
        if call.is_encoding:
            call.check_understood()
            return call.cache
        layers, length = call.cache.layers, call.length()
        has_state = any(any(getattr(x, "has_previous_state", {}).values()) for x in layers)
        if not (caches.length_of(call.cache) or has_state) or _overruns(model, call, length):
            return None
        call.check_understood()
        # A build costs as much as ten plain steps, so one that did not last delays the next.
        wait = 0 if self._futile_builds < 3 else 4 << min(self._futile_builds, 7)
        if self._calls_since_build < wait:
            raise NotReplayable("its state or its arguments' shapes change from step to step")
        lasted = self._calls_since_build > wait + 2
        self._calls_since_build, self._futile_builds = 0, 0 if lasted else self._futile_builds + 1
        return caches.stored_copy(call.cache, None)

    def _build(
        self, model: nn.Module, call: Call, twin: Any, plans: list[Plan], is_fused: bool, own: Any
    ) -> tuple[Any, bool]:
        """Tries to make a step that gives `own` from `twin`, the cache as it was before."""
        before = call.replaced(twin, {})
        for plan in plans:
            self.steps.pop(plan, None)
            try:
                with caches.lasting_tensors():
                    step = self._checked_step(model, before, plan, is_fused, own)
            except (NotReplayable, torch.OutOfMemoryError) as fault:
                reason = str(fault)
                # Rounding can send one token to another expert, so a difference gets more tries.
                if isinstance(fault, _Differs) and self._futile_builds < 2 and not call.is_encoding:
                    return own, False
                self._refused.add(plan)
                continue
            # The step's own results go on, so that this call gives what every later one will.
            output = step.output(step.run(), call)
            _advance(twin, before.length() + call.ids.shape[1])
            call.cache.layers[:] = twin.layers
            self._keep(model, step)
            step.trusted.add(call.cache)
            return output, True
        decline(reason)
        return own, False

    def _checked_step(
        self, model: nn.Module, call: Call, plan: Plan, is_fused: bool, own: Any
    ) -> Step:
        length = call.length()
        horizon = plan.tokens if call.is_encoding else _horizon(length, plan)
        if plan.is_whole:
            call.cache.layers[:] = caches.stored_copy(call.cache, horizon).layers
        step = Step(call, plan, horizon, is_fused)
        step.load(call, caches.places_of(call.cache) or [], length)
        unfused = step.trace(model)
        if not step.repeats(model):
            raise NotReplayable("its code makes other calls in each run")
        step.when_lost(weakref.WeakMethod(self._forget))
        step.program.compile()
        with step.inputs.undoing():
            fused = step.output(step.run(), call)
        unfused, allowed = step.output(unfused, call), 0.0
        of_tracing, of_fusing = _distance(unfused, own), _distance(fused, unfused)
        for seed in range(_NOISE_DRAWS):
            if max(of_tracing, of_fusing) > allowed:
                with step.inputs.undoing():
                    noisy = step.output(step.program.run_with_rounding_noise(seed), call)
                allowed = max(allowed, 3 * _distance(noisy, fused))
        if of_tracing > allowed:
            raise _Differs("its code gives other results on a cache of fixed size")
        if of_fusing > allowed:
            raise _Differs("its fused step differs from its own")
        step.capture()
        return step

    def _forget(self) -> None:
        """The weights have moved, so nothing should stay behind on the GPU."""
        self.steps = {plan: step for plan, step in self.steps.items() if not step.lost}

    def _keep(self, model: nn.Module, step: Step) -> None:
        self.steps[step.plan] = step
        with_states = [plan for plan, each in self.steps.items() if each.inputs.states]
        for plan in {*with_states[:-_MOST_WITH_STATES], *[*self.steps][:-_MOST_STEPS]}:
            del self.steps[plan]
        refused = set(self._refused)
        self._notice_changes(model)  # joining matmuls has moved some weights
        self._refused = refused


def _advance(cache: Any, length: int) -> None:
    for layer in cache.layers:
        if stored := vars(layer).get("stored"):
            layer.set_length(stored, length, forgets=False)


def _overruns(model: nn.Module, call: Call, length: int) -> bool:
    """Whether a draft's padding could reach past a table of positions."""
    return call.ids.shape[1] > 1 and 0 < context_length(model) < length + MOST_TOKENS


def _horizon(length: int, plan: Plan) -> int:
    """With room to grow, since outgrowing it means a new trace. It is 1 or 1.5 times 2^n."""
    if not plan.is_whole:
        return max(_HORIZON, 2 << (length + plan.tokens).bit_length())
    wanted = length + max(length // 4, 1024 // plan.batch, 320)
    power = 1 << (wanted - 1).bit_length()
    return power * 3 // 4 if wanted <= power * 3 // 4 else power


def _distance(found: Any, own: Any) -> float:
    """The largest relative one between the tensors of two outputs."""
    ours, theirs = (list(leaves(Tensor, compat.tree_flatten(o)[0])) for o in (found, own))
    if [(t.shape, t.dtype) for t in ours] != [(t.shape, t.dtype) for t in theirs]:
        raise NotReplayable("what it returns depends on the length of its cache")
    distances = [0.0]
    for pair in zip(ours, theirs, strict=True):
        # Rounding moves all logits of a row together, and much, which changes no probability.
        a, b = (t.double().nan_to_num(0, 0, 0) for t in pair)
        if a.shape[-1:] > (_FEW_SCORES,):
            a, b = (t - t.mean(-1, keepdim=True) for t in (a, b))
        distances.append(float((a - b).norm() / b.norm().clamp(min=1e-30)))
    return max(distances)
