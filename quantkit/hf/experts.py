"""Run packed experts through transformers' common experts interface."""

import copy
import itertools
import math
import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from quantkit import compat as torch_compat
from quantkit import ops
from quantkit.checkpoint.manifest import FORMAT_NAME
from quantkit.models import compat
from quantkit.nn.experts import PackedExperts
from quantkit.ops.activation import ACTIVATIONS
from quantkit.ops.moe.gate import Gate
from quantkit.ops.moe.op import by_expert, combine
from quantkit.weight import QuantizedWeight

_GATES: weakref.WeakKeyDictionary[nn.Module, tuple[object, Gate | None]] = (
    weakref.WeakKeyDictionary()
)


def pack_experts(owner: nn.Module, name: str, weight: QuantizedWeight, transposed: bool) -> None:
    dtype = getattr(owner, name).dtype
    delattr(owner, name)
    owner.add_module(name, PackedExperts(weight, dtype, transposed))
    compat.mark_initialized(owner)
    if hasattr(owner, "has_gate") and hasattr(owner, "is_transposed"):
        # A config of its own, so that no other layer's choice of implementation changes.
        config: Any = copy.deepcopy(owner.config)
        compat.set_experts_implementation(config, FORMAT_NAME)
        vars(owner)["config"] = config


def _run_experts(self: Any, hidden: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """As one `ops.moe` where the gate is one that it has. Otherwise the module's own gate runs."""

    def bias(name: str) -> Tensor | None:
        return getattr(self, f"{name}_bias") if self.has_bias else None

    def project(name: str, x: Tensor) -> Any:
        stack, biases = getattr(self, name), bias(name)
        if isinstance(stack, PackedExperts):
            return stack(x, ids, biases)
        stack = stack.mT if self.is_transposed else stack  # kept dense by --set
        return by_expert(
            x,
            ids,
            stack.shape[:2],
            lambda x, e: F.linear(x, stack[e], None if biases is None else biases[e]),
        )

    has_norm = getattr(self, "has_post_expert_norm", False)
    if self.has_gate and not has_norm and (gate := _fused_gate(self)):
        stacks: Any = self.gate_up_proj.packed(), self.down_proj.packed()
        biases: Any = {"gate_up_bias": bias("gate_up_proj"), "down_bias": bias("down_proj")}
        y = ops.moe(hidden, stacks[0], stacks[1], ids, weights, **gate._asdict(), **biases)
        return y.to(hidden.dtype)
    if self.has_gate:
        rows = compat.apply_gate(self, project("gate_up_proj", hidden).flatten(0, 1))
    else:
        rows = self.act_fn(project("up_proj", hidden).flatten(0, 1))
    rows, experts = project("down_proj", rows.unflatten(0, ids.shape)), self.down_proj.shape[0]
    if has_norm:
        known = ids.flatten().clamp(0, experts - 1)
        rows = compat.apply_post_expert_norm(self, rows.flatten(0, 1), known).view_as(rows)
    return combine(rows, ids, weights, experts).to(hidden.dtype)


def _fused_gate(experts: Any) -> Gate | None:
    """None if fusing would skip anything: a hook, an offloader, or a gate of another kind."""
    stacks, inside = (experts.gate_up_proj, experts.down_proj), list(experts.modules())[1:]
    if torch.compiler.is_compiling() or not all(isinstance(s, PackedExperts) for s in stacks):
        return None
    if any(torch_compat.forward_hooks(module) or "forward" in vars(module) for module in inside):
        return None
    owners = experts, experts.config, *inside
    numbers = [v for owner in owners for v in vars(owner).values() if type(v) in (int, float)]
    state = compat.gate_function(experts), [type(module).forward for module in inside], numbers
    known = _GATES.get(experts)
    if known is None or known[0] != state:
        with torch_compat.without_dispatch_modes(), torch.no_grad():
            known = _GATES[experts] = state, _find_gate(experts)
    return known[1]


def _find_gate(experts: Any) -> Gate | None:
    """Try the module's gate on numbers of every size, and read our parameters off its answers."""
    others = (m for m in experts.children() if not isinstance(m, PackedExperts))
    if any(p.numel() for module in others for p in module.parameters()):
        return None
    width, generator = experts.gate_up_proj.logical_shape[1], torch.Generator().manual_seed(0)
    noise = torch.randn(16, width, generator=generator, device="cpu", dtype=torch.float32)
    x = noise * torch.logspace(-1, 4, 16, device="cpu", dtype=torch.float32)[:, None]
    try:
        theirs = compat.apply_gate(experts, x.clone())
        at_one, at_huge = (
            float(compat.apply_gate(experts, torch.full_like(x[:1], v))[0, 0]) for v in (1, 1e6)
        )
    except (RuntimeError, TypeError, ValueError, IndexError):  # it needs more than these numbers
        return None
    for offset, interleaved in itertools.product((0.0, 1.0), (False, True)):
        # Far out, a gate gives limit * (limit + offset). At 1, sigmoid(alpha) * (1 + offset).
        limit = round(math.sqrt(max(at_huge, 0) + offset / 4) - offset / 2, 4)
        limit = limit if at_huge < 1e11 else math.inf
        sigmoid = torch.tensor(at_one / (1 + offset), dtype=torch.float64)
        alpha = round(float(sigmoid.logit()), 4)
        for name, slope in [*((name, 1.0) for name in ACTIVATIONS if name), ("silu", alpha)]:
            gate = Gate(name, interleaved, limit, slope, offset)
            if (
                limit > 0
                and (ours := gate(x)).shape == theirs.shape
                and torch.allclose(ours, theirs, 1e-3, 1e-4)
            ):
                return gate
    return None


compat.ALL_EXPERTS_FUNCTIONS.register(FORMAT_NAME, _run_experts)
