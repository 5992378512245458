"""Measure what a model's predictions are sensitive to, by backpropagating a block at a time.

The labels are drawn from the model itself. Squared gradients then estimate the Fisher information,
which is the curvature of the KL divergence from this model.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from tqdm import tqdm

from quantkit.calibration.blockwise import BlockModel, autocast, fast_dtype
from quantkit.calibration.dataflow import owner_of
from quantkit.calibration.patching import entered
from quantkit.layout import ceil_div

WINDOWS = 16
_BAND = 1024  # channels whose gradients are correlated with each other; memory grows with it
_CLIP = 3.0  # times the typical token's gradient, so that a few tokens cannot decide everything


def backpropagate(
    model: BlockModel,
    windows: Tensor,
    watch: Callable[[int], AbstractContextManager[object]],
    folder: Path,
    progress: bool,
) -> None:
    """From the last block to the first, inside `watch(block)`. Their inputs wait in `folder`."""
    count = len(model.blocks)
    batches, states = model.embed(torch.split(windows, 2))
    with tqdm(desc="Measuring", total=2 * count, unit="block", disable=not progress) as bar:
        for index in range(count):
            torch.save(states, folder / f"inputs-{index}.pt")
            with model.holding(model.keys(index)), torch.no_grad(), autocast(model.device):
                states = [model.run(index, *pair) for pair in zip(states, batches, strict=True)]
                model.check_finite(model.keys(index), *states)
            bar.update()
        generator = torch.Generator().manual_seed(0)
        with model.holding(model.outer_keys), torch.enable_grad():
            pairs = zip(states, batches, strict=True)
            gradients = [_last_gradient(model, h, batch.ids, generator) for h, batch in pairs]
        for index in reversed(range(count)):
            states = torch.load(path := folder / f"inputs-{index}.pt", weights_only=True)
            path.unlink()
            with model.holding(model.keys(index)), torch.enable_grad(), watch(index):
                for number, (hidden, batch) in enumerate(zip(states, batches, strict=True)):
                    with autocast(model.device), _repeatable_attention(model.device):
                        output = model.run(index, hidden.requires_grad_(), batch)
                    output.backward(gradients[number])  # type: ignore[no-untyped-call]
                    gradients[number] = hidden.grad
            bar.update()


def _repeatable_attention(device: torch.device) -> AbstractContextManager[Any]:
    """A GPU's fused attention sums its gradients in no fixed order, which would change codes."""
    return sdpa_kernel(SDPBackend.MATH) if device.type == "cuda" else ExitStack()


def _last_gradient(
    model: BlockModel, hidden: Tensor, ids: Tensor, generator: torch.Generator
) -> Tensor:
    with autocast(model.device):
        logits = model.logits(hidden.requires_grad_(), ids)
    probs = F.softmax(logits.detach(), -1, dtype=torch.float32)
    model.check_finite(model.outer_keys, probs[..., 0])
    draws = torch.rand(*ids.shape, 1, generator=generator).to(model.device)
    labels = torch.searchsorted(probs.cumsum(-1), draws).clamp_(max=probs.shape[-1] - 1)
    probs.scatter_(-1, labels, probs.gather(-1, labels) - 1)  # cross-entropy's gradient
    return torch.autograd.grad(logits, hidden, probs.to(logits.dtype))[0]


@contextmanager
def output_hessians(model: BlockModel, keys: Sequence[str]) -> Iterator[dict[str, list[Tensor]]]:
    """Sum the Gram matrix of the gradients at these layers' outputs, in diagonal bands."""
    hessians: dict[str, list[Tensor]] = {}

    def add(key: str, gradient: Tensor) -> None:
        rows = gradient.flatten(0, -2)
        norms = torch.linalg.vector_norm(rows, dim=1, keepdim=True).float()
        limit = _CLIP * norms.square().mean().sqrt()
        rows = rows * (limit / norms).nan_to_num_(1).clamp_(max=1).to(rows.dtype)
        bands = [gram(b) for b in rows.tensor_split(ceil_div(rows.shape[1], _BAND), 1)]
        if key in hessians:
            bands = [total.add_(band) for total, band in zip(hessians[key], bands, strict=True)]
        hessians[key] = bands

    def attach(key: str, module: nn.Module, args: Any, output: Any) -> None:
        if output.requires_grad:
            output.register_hook(partial(add, key))

    with entered(owner_of(model, key).register_forward_hook(partial(attach, key)) for key in keys):
        yield hessians


@contextmanager
def squared_gradients(model: BlockModel, keys: Sequence[str]) -> Iterator[dict[str, Tensor]]:
    """Sum each weight's squared gradients: the diagonal of the Fisher information."""
    weights = {key: model.model.get_parameter(key).requires_grad_() for key in keys}
    sums = {key: torch.zeros_like(weight) for key, weight in weights.items()}

    def add(key: str, weight: Any) -> None:
        sums[key].addcmul_(weight.grad, weight.grad)
        weight.grad = None

    with entered(weights[k].register_post_accumulate_grad_hook(partial(add, k)) for k in keys):
        yield sums


def cross_gram(left: Tensor, right: Tensor) -> Tensor:
    """left' right in float32, for [tokens, .] inputs. A GPU can afford to compute it so too."""
    dtype = fast_dtype(left.device) if left.is_cpu else torch.float32
    with torch.autocast(left.device.type, enabled=False):
        return (left.to(dtype).mT @ right.to(dtype)).float()


def gram(rows: Tensor) -> Tensor:
    """`cross_gram(rows, rows)`, which is symmetric, so a wide one takes about half the products."""
    if (half := rows.shape[1] // 2) < 256:
        return cross_gram(rows, rows)
    left, right = rows[:, :half], rows[:, half:]
    corner = cross_gram(left, right)
    top, bottom = [gram(left), corner], [corner.mT, gram(right)]
    return torch.cat([torch.cat(top, 1), torch.cat(bottom, 1)])
