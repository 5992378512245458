"""Learn how a block is wired by watching it run, so that no architecture needs code of its own."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from quantkit.running.patching import entered, first_tensor
from quantkit.running.runner import Batch, BlockRunner

_PRODUCTS = ("linear", "matmul", "__matmul__", "mm", "bmm")


@dataclass
class Dataflow:
    """`stages` lists weights in running order. Those of one stage read the same input.

    The block's output is its input plus each child of `branches` times its factor, if it has
    that form. `writers` maps a weight to the branch whose output it makes. The experts of a
    `dispatched` stack read copies of the same hidden states, and not each its own activations.
    """

    stages: list[list[str]] = field(default_factory=list)
    branches: dict[nn.Module, float] = field(default_factory=dict)
    writers: dict[str, nn.Module] = field(default_factory=dict)
    dispatched: set[str] = field(default_factory=set)

    def widening(self, model: BlockRunner) -> set[str]:
        """The first half of each MLP: one or two layers that make the next one's wider input."""
        found: set[str] = set()
        for stage, following in pairwise(self.stages):
            shapes, width = (
                [matrix_of(model, k).shape for k in stage],
                matrix_of(model, following[0]).shape[-1],
            )
            outputs = sum(shape[-2] for shape in shapes)
            if len(stage) <= 2 and width > shapes[0][-1] and outputs in (width, 2 * width):
                found.update(stage)
        return found


class ExpertInputs(TorchFunctionMode):
    """Reports each product with one matrix of an [E, ., .] stack: the expert, and its input."""

    def __init__(self, stack: Tensor, report: Callable[[int, Tensor], object]) -> None:
        super().__init__()
        self.start, self.report = stack.data_ptr(), report
        self.experts, self.matrix_bytes = len(stack), stack[0].nbytes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _PRODUCTS and len(args) > 1:
            x, matrix = args[:2]
            expert = (matrix.data_ptr() - self.start) // self.matrix_bytes
            if 0 <= expert < self.experts and matrix.nbytes == self.matrix_bytes:
                self.report(expert, x)
            elif expert == 0 and matrix.ndim == 3 and len(x) == self.experts:
                for expert, rows in enumerate(x):
                    self.report(expert, rows)
        return func(*args, **(kwargs or {}))


def owner_of(model: BlockRunner, key: str) -> nn.Module:
    owner: nn.Module = model.model.get_submodule(key.rpartition(".")[0])
    return owner


def matrix_of(model: BlockRunner, key: str) -> Tensor:
    """A view [..., N, K] of a weight that is held."""
    weight: Tensor = model.model.get_parameter(key)
    return weight.mT if model.roles[key].transposed else weight


def trace_blocks(model: BlockRunner, wanted: Collection[str]) -> list[Dataflow]:
    """Probe the model for the `wanted` tensors of its checkpoint.

    A weight that is tied, or not run once on every token, is in no stage.
    """
    found: list[Dataflow] = []
    filled = {k for k, route in model.routes.items() if all(n in wanted for n in route.sources)}
    ties = Counter(role.tie for role in model.roles.values())

    def visit(index: int, hidden: Tensor, batch: Batch) -> Tensor:
        keys = [k for k in model.keys(index) if k in filled and ties[model.roles[k].tie] == 1]
        dataflow, output = _trace_block(model, index, keys, hidden, batch)
        found.append(dataflow)
        return output

    model.probe(visit)
    return found


def _trace_block(
    model: BlockRunner, index: int, keys: list[str], hidden: Tensor, batch: Batch
) -> tuple[Dataflow, Tensor]:
    calls: dict[str, list[tuple[Tensor, Tensor]]] = {}
    children: dict[nn.Module, Tensor] = {}

    def note_layer(key: str, module: nn.Module, args: Any, output: Tensor) -> None:
        calls.setdefault(key, []).append((args[0].clone(), output.clone()))

    def note_stack(key: str, expert: int, x: Tensor) -> None:
        calls[key] = []

    def note_child(module: nn.Module, args: Any, output: Any) -> None:
        if isinstance(made := first_tensor(output), Tensor) and made.numel() == hidden.numel():
            children[module] = made.flatten().clone()

    layers = (
        ExpertInputs(weight, partial(note_stack, key))
        if (weight := matrix_of(model, key)).ndim == 3
        else owner_of(model, key).register_forward_hook(partial(note_layer, key))
        for key in keys
    )
    hooks = (child.register_forward_hook(note_child) for child in model.blocks[index].children())
    with entered(layers), entered(hooks):
        output = model.run(index, hidden, batch)
    dataflow, shared = Dataflow(branches=_branches(children, hidden, output)), None
    for key, seen in calls.items():
        if not seen:
            if not dataflow.dispatched:  # the block's first stack
                dataflow.dispatched.add(key)
            dataflow.stages.append([key])
            shared = None
        elif len(seen) == 1 and _takes_every_token(seen[0][0], hidden):
            x, y = seen[0]
            if shared is None or not torch.equal(shared, x):
                dataflow.stages.append([])
            dataflow.stages[-1].append(key)
            shared = x
            for branch in dataflow.branches:
                if torch.equal(children[branch], y.flatten()):
                    dataflow.writers[key] = branch
    alone = [stage[0] for stage in dataflow.stages if len(stage) == 1]
    dataflow.writers = {key: branch for key, branch in dataflow.writers.items() if key in alone}
    return dataflow, output


def _takes_every_token(x: Tensor, hidden: Tensor) -> bool:
    """Tokens that a router picked come as a flat list, which the two streams need not agree on."""
    return x.ndim > 2 or x.shape[:-1].numel() == hidden.shape[:-1].numel()


def _branches(
    children: dict[nn.Module, Tensor], hidden: Tensor, output: Tensor
) -> dict[nn.Module, float]:
    """The children whose outputs, by least squares, add up to the block's change."""
    if not children or output.shape != hidden.shape:
        return {}
    change = (output - hidden).flatten()
    outputs, change = torch.stack(list(children.values()), 1).cpu().double(), change.cpu().double()
    if not (outputs.isfinite().all() and change.isfinite().all()):
        return {}
    factors = torch.linalg.lstsq(outputs, change[:, None], driver="gelsd").solution[:, 0]
    if (outputs @ factors - change).norm() > 1e-3 * change.norm():
        return {}
    rounded = [round(factor, 3) for factor in factors.tolist()]
    return {child: f for child, f in zip(children, rounded, strict=True) if abs(f) > 0.01}
