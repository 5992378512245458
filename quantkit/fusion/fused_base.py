"""What fused modules share: how they take a module's place, and when they step aside.

A fused module is the original object with a mixin put in front of its class. Its children,
parameters and names stay, and the original `forward` runs whenever the fused one could give another
result or skip something that a user attached.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from quantkit import ops
from quantkit.errors import warn_once
from quantkit.fusion.joint import JointWeight, addresses
from quantkit.nn.layers import PackedLinear


class Fused(nn.Module):
    # `__init__` never runs, since the object exists already.
    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        state = {name: value for name, value in vars(self).items() if not name.startswith("_join")}
        return _blank, type(self).__bases__, state

    def may_fuse(self, x: Tensor, *skipped: nn.Module) -> bool:
        """Whether the fused code may run. It does not call the `skipped` modules."""
        if torch.compiler.is_compiling():
            return False  # the compiler fuses the original code by itself
        if torch.is_grad_enabled() or self.training:
            return step_aside(x, "gradients are on or the model is training; use torch.no_grad()")
        if torch._C._is_any_autocast_enabled():
            return step_aside(x, "autocast is on")
        if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
            return step_aside(x, "there are global module hooks")
        for module in skipped:
            if module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module):
                return step_aside(x, f"a {type(module).__name__} has hooks")
        return True


def step_aside(x: Tensor, reason: str) -> bool:
    if x.is_cuda:  # on a CPU both ways are plain torch, and equally fast
        warn_once(f"running a model's own, unfused code around the matmuls, since {reason}")
    return False


def are_linear(x: Tensor, layers: Sequence[nn.Module]) -> bool:
    for layer in layers:
        if type(layer) not in (PackedLinear, nn.Linear):
            return step_aside(x, "a projection is wrapped, as by LoRA")
    return True


@functools.cache
def fused_class(mixin: type, original: type) -> Any:
    """It keeps the original's name, by which transformers and accelerate know their layers."""
    return type(original.__name__, (mixin, original), {})


def _blank(mixin: type, original: type) -> Any:
    return object.__new__(fused_class(mixin, original))


class Projecting(Fused):
    """A module whose children `projection_names` read the same input."""

    projection_names: ClassVar[tuple[str, ...]]
    _joint: JointWeight | None = None
    _joined_at: list[int] | None = None

    def projections(self) -> list[Any]:
        return [self._modules[name] for name in self.projection_names]

    def joint(self) -> JointWeight | None:
        """None on a CPU, where each weight takes a layout of its own and launches cost nothing."""
        layers = self.projections()
        if not isinstance(layers[0], PackedLinear) or not layers[0].weight_scale.is_cuda:
            return None
        state = addresses(layers)  # it changes once a parameter is moved, cast or replaced
        if state != self._joined_at:
            self._joint, self._joined_at = JointWeight.of(layers), addresses(layers)
        return self._joint

    def project(self, x: Tensor) -> Sequence[Tensor]:
        if joint := self.joint():
            return torch.split(ops.linear(x, joint.weight, joint.bias), joint.sizes, -1)
        return [layer(x) for layer in self.projections()]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if addresses(self.projections()) != self._joined_at:
            self._joint = self._joined_at = None  # or it would keep the memory that the layers left
        return self
