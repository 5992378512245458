"""The activations that kernels can apply, with their torch references."""

import functools
from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from quantkit.errors import QuantkitError

ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


def check_activation(name: str | None) -> None:
    if name not in ACTIVATIONS:
        raise QuantkitError(f"the activation must be one of {list(ACTIVATIONS)}, not {name!r}")


def activation_constant(name: str | None) -> str:
    """Its name in csrc/activation.cuh."""
    return f"Activation::{name or 'none'}"
