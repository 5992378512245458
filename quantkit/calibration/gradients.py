"""Measure what a model's predictions are sensitive to, by backpropagating a block at a time.

The labels are drawn from the model itself. Squared gradients then estimate the Fisher information,
which is the curvature of the KL divergence from this model.
"""

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from tqdm import tqdm

from quantkit.calibration import scratch
from quantkit.calibration.dataflow import matrix_of, owner_of
from quantkit.calibration.options import Calibration
from quantkit.running.forward import Inputs
from quantkit.running.patching import entered, first_tensor
from quantkit.running.runner import BlockRunner, Watch, autocast, fast_dtype
from quantkit.sizes import ceil_div

FIRST_POSITIONS = 8  # where attention sinks and class tokens lie
_BAND = 1024  # channels whose gradients are correlated with each other; memory grows with it
_GRAM_STRIPS = 4
_CLIP = 0.5  # times the mean norm. With nearly all tokens at one norm, none can decide everything.
_MAX_NORM = 1000.0  # times the median norm of a token's gradient


class Sensitivity(NamedTuple):
    """Sums over the gradients at one layer's output."""

    bands: list[Tensor]  # the diagonal blocks of their Gram matrix, if they were wanted
    tokens: int
    energy: Tensor  # the squared norm at each of the first positions, and then at an average one

    def plus(self, other: "Sensitivity") -> "Sensitivity":
        bands = [a.add_(b) for a, b in zip(self.bands, other.bands, strict=True)]
        return Sensitivity(bands, self.tokens + other.tokens, self.energy + other.energy)


def backpropagate(
    model: BlockRunner,
    inputs: Sequence[Inputs],
    watch: Callable[[int], AbstractContextManager[object]],
    folder: Path,
    options: Calibration,
    watch_tables: Watch | None = None,
) -> None:
    """From the last block to the first, inside `watch(block)`. Their inputs wait in `folder`.

    With `watch_tables`, gradients also reach the weights outside the blocks, inside it.
    """
    count = len(model.blocks)
    batches, states = model.embed(options.ranks.mine(inputs))
    files = [folder / f"inputs-{index}.pt" for index in range(count)]
    with tqdm(desc="Measuring", total=2 * count, unit="block", disable=not options.progress) as bar:
        for index, file in enumerate(files):
            states = [b.restarts.get(index, s) for b, s in zip(batches, states, strict=True)]
            scratch.save(states, file)
            with autocast(model.device):
                states = model.advance(index, states, batches)
            bar.update()
        with _repeatable_attention(model.device):
            seeds = options.ranks.mine(range(len(inputs)))
            known = model.output_gradients(batches, states, seeds, watch_tables or nullcontext)
        for index, file in reversed(list(enumerate(files))):
            states = scratch.load(file)
            file.unlink()
            with model.holding(model.keys(index)), torch.enable_grad(), watch(index):
                for hidden, batch, gradients in zip(states, batches, known, strict=True):
                    if (gradient := gradients.pop(index, None)) is None:
                        continue
                    with autocast(model.device), _repeatable_attention(model.device):
                        output = model.run(index, hidden.requires_grad_(), batch)
                    output.backward(gradient.to(output))  # type: ignore[no-untyped-call]
                    if index not in batch.restarts:
                        gradients.setdefault(index - 1, _tamed(hidden.grad))
            bar.update()
    if watch_tables:
        model.backpropagate_to_inputs(batches, [each.get(-1) for each in known], watch_tables)


def rehearse(model: BlockRunner, inputs: Inputs) -> None:
    """Run one block of each make forward and back on a real batch, as the long work will."""
    (batch,), (embedded,) = model.embed([inputs])
    makes = {}
    for index in batch.calls:
        if (hidden := batch.restarts.get(index, embedded)).numel():
            make = tuple(key.removeprefix(model.prefixes[index]) for key in model.keys(index))
            makes[make] = index, hidden
    for index, hidden in makes.values():
        with model.holding(model.keys(index)), torch.enable_grad(), model.running_on("this data"):
            with autocast(model.device), _repeatable_attention(model.device):
                output = model.run(index, hidden.detach().requires_grad_(), batch)
            output.sum().backward()  # type: ignore[no-untyped-call]


def _tamed(gradient: Tensor) -> Tensor:
    """Each norm multiplies an all-zero token's gradient by 1 / sqrt(eps), until it overflows."""
    norms = torch.linalg.vector_norm(gradient, dim=-1, keepdim=True)
    typical = norms[norms > 0].median().nan_to_num()
    return gradient.mul_((_MAX_NORM * typical / norms).nan_to_num_(1).clamp_(max=1))


def _repeatable_attention(device: torch.device) -> AbstractContextManager[Any]:
    """A GPU's fused attention sums its gradients in no fixed order, which would change codes."""
    return sdpa_kernel(SDPBackend.MATH) if device.type == "cuda" else ExitStack()


@contextmanager
def sensitivities(
    model: BlockRunner, keys: Sequence[str], unbanded: Container[str]
) -> Iterator[dict[str, Sensitivity]]:
    found: dict[str, Sensitivity] = {}

    def add(key: str, gradient: Tensor) -> None:
        norms = torch.linalg.vector_norm(gradient, dim=-1, keepdim=True, dtype=torch.float32)
        energy = norms.new_zeros(FIRST_POSITIONS + 1)
        if gradient.ndim == 3 and gradient.shape[1] > FIRST_POSITIONS:
            by_position = norms.square().sum((0, 2))
            energy[:-1], energy[-1] = (
                by_position[:FIRST_POSITIONS],
                by_position[FIRST_POSITIONS:].mean(),
            )
        bands = []
        if key not in unbanded:
            shrink = (_CLIP * norms.mean() / norms).nan_to_num_(1).clamp_(max=1)
            rows = (gradient * shrink.to(gradient.dtype)).flatten(0, -2)
            bands = [gram(band) for band in rows.tensor_split(ceil_div(rows.shape[1], _BAND), 1)]
        new = Sensitivity(bands, norms.numel(), energy)
        found[key] = found[key].plus(new) if key in found else new

    def attach(key: str, module: nn.Module, args: Any, output: Any) -> None:
        output = first_tensor(output)
        if output.requires_grad and output.shape[-1] == matrix_of(model, key).shape[-2]:
            output.register_hook(partial(add, key))

    with entered(owner_of(model, key).register_forward_hook(partial(attach, key)) for key in keys):
        yield found


@contextmanager
def squared_gradients(model: BlockRunner, keys: Sequence[str]) -> Iterator[dict[str, Tensor]]:
    """Sum each weight's squared gradients: the diagonal of the Fisher information."""
    weights = {key: model.model.get_parameter(key).requires_grad_() for key in keys}
    sums = {key: torch.zeros_like(weight) for key, weight in weights.items()}

    def add(key: str, weight: Any) -> None:
        sums[key].addcmul_(weight.grad, weight.grad)
        weight.grad = None

    with entered(weights[k].register_post_accumulate_grad_hook(partial(add, k)) for k in keys):
        yield sums


def add_product(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Add left' right to the float32 `total`, for [tokens, .] inputs. A GPU can afford float32."""
    dtype = fast_dtype(left.device) if left.is_cpu else torch.float32
    with torch.autocast(left.device.type, enabled=False):
        return total.add_(left.to(dtype).mT @ right.to(dtype))


def add_gram(total: Tensor, rows: Tensor) -> Tensor:
    """Add rows' rows to the lower triangle of `total`. Strips skip most of the upper one."""
    width = rows.shape[1]
    step = 64 * ceil_div(max(width // _GRAM_STRIPS, 256), 64)
    for start in range(0, width, step):
        strip = slice(start, start + step)
        add_product(total[strip, : strip.stop], rows[:, strip], rows[:, : strip.stop])
    return total


def mirrored(lower: Tensor) -> Tensor:
    """The symmetric matrix with this lower triangle, in its place."""
    return lower.tril_().add_(lower.tril(-1).mT)


def gram(rows: Tensor) -> Tensor:
    width = rows.shape[1]
    return mirrored(add_gram(rows.new_zeros(width, width, dtype=torch.float32), rows))
