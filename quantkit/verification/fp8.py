"""Round a dense model's activations as `compute="fp8"` does in a long prompt."""

from collections.abc import Set
from contextlib import AbstractContextManager
from typing import Any

from torch import nn

from quantkit.ops.linear import fp8
from quantkit.running.patching import entered
from quantkit.running.runner import BlockRunner


def rounding_inputs(runner: BlockRunner, keys: Set[str]) -> AbstractContextManager[Any]:
    """At the layers whose weights have these keys, however few the tokens are."""
    ties = {runner.roles[t].tie for t, route in runner.routes.items() if keys & {*route.sources}}
    return entered(
        layer.register_forward_pre_hook(_round_input)
        for path, layer in runner.model.named_modules()
        if (role := runner.roles.get(f"{path}.weight")) and role.tie in ties
        if not isinstance(layer, nn.Embedding)
    )


def _round_input(layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return fp8.rounded(args[0]).to(args[0].dtype), *args[1:]
