"""Registration with torch's dispatcher, and the shortcut around it for plain eager calls."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from quantkit.compat import is_any_autocast_enabled, is_tracer_active
from quantkit.errors import warn_once
from quantkit.runtime.gpu import has_kernels

T = TypeVar("T")
_LIBRARY = torch.library.Library("quantkit", "DEF")  # type: ignore[no-untyped-call]
_PLAIN = (Tensor, torch.nn.Parameter)


def register(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Define `torch.ops.quantkit.NAME`. `run` serves every device, and `fake` gives its shapes."""
    name = _LIBRARY.define(schema)  # type: ignore[no-untyped-call]
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"quantkit::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.quantkit, name).default


def is_traced(x: Tensor) -> bool:
    """Whether a compiler, tracer or tensor subclass must see the call as a registered op."""
    return torch.compiler.is_compiling() or type(x) not in _PLAIN or is_tracer_active()


def is_plain_inference(x: Tensor) -> bool:
    return not (is_traced(x) or torch.is_grad_enabled() or is_any_autocast_enabled())


def autocast(x: Tensor, *biases: Tensor | None) -> tuple[Any, ...]:
    """A matmul's dense operands, cast as autocast would cast those of `F.linear`."""
    if is_any_autocast_enabled() and torch.is_autocast_enabled(x.device.type):
        dtype = torch.get_autocast_dtype(x.device.type)
        return tuple(None if t is None else t.to(dtype) for t in (x, *biases))
    return x, *biases


def needs_gradient(*arguments: object) -> bool:
    return torch.is_grad_enabled() and any(
        isinstance(argument, Tensor) and argument.requires_grad for argument in arguments
    )


def define(
    schema: str, reference: Callable[..., T], launch: Callable[..., T], fake: Callable[..., Any]
) -> Callable[..., T]:
    """An op whose first argument decides the device. Its gradients are those of `reference`."""
    name = schema.partition("(")[0]

    def run(*arguments: Any) -> T:
        x = arguments[0]
        return launch(*arguments) if x.numel() and has_kernels(x) else reference(*arguments)

    registered = register(schema, run, fake)

    def call(*arguments: Any) -> T:
        if records_gradients(name, arguments):
            return reference(*arguments)
        result: T = registered(*arguments) if is_traced(arguments[0]) else run(*arguments)
        return result

    return call


def records_gradients(name: str, arguments: tuple[Any, ...]) -> bool:
    """Whether autograd needs the op's torch reference in place of its kernel."""
    needed = needs_gradient(*arguments)
    if needed and arguments[0].is_cuda and not torch.compiler.is_compiling():
        warn_once(f"{name} runs as plain torch while it records gradients")
    return needed
