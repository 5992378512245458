"""Put our scan in place of a model's function for linear attention or a state-space layer.

Such functions are called as those of flash-linear-attention and mamba-ssm are. One is replaced
if it takes such a call, and gives our results for some noise.
"""

import inspect
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from quantkit import compat
from quantkit.fusion.guard import foreign_code
from quantkit.fusion.scopes import copy_of
from quantkit.fusion.script import as_one_call
from quantkit.fusion.tape import SCALARS, leaves, replace_leaves
from quantkit.ops import scan

_PROBE_TOKENS, _PROBE_CHUNK = 19, 16


def _delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    /,
    *,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
) -> Any:
    if not (scan.fits(q, k, v, initial_state) and g.shape == beta.shape == v.shape[:3]):
        return None
    operands = (x.contiguous() for x in (q, k, v, g.float(), beta.float()))
    state = None if initial_state is None else initial_state.float()
    y, state = scan.scan(*operands, state, q.shape[3] ** -0.5, True, use_qk_l2norm_in_kernel)
    return y.to(q.dtype), state if output_final_state else None


def _state_space(
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    /,
    *,
    chunk_size: int,
    D: Tensor,
    dt_bias: Tensor,
    dt_softplus: bool,
    initial_states: Tensor | None = None,
    dt_limit: tuple[float, float] = (0, math.inf),
    return_final_states: bool = False,
) -> Any:
    state = None if initial_states is None else initial_states.float().mT
    is_per_head = all(getattr(t, "shape", None) == x.shape[2:3] for t in (a, D, dt_bias))
    if not (scan.fits(c, b, x, state) and dt.shape == x.shape[:3] and is_per_head and dt_softplus):
        return None
    dt = F.softplus(dt + dt_bias.to(dt.dtype)).clamp(*dt_limit).float()
    y, state = scan.scan(c, b, x, dt * a.float(), dt, state, 1.0, False, False)
    y = y.addcmul(x, D[:, None])
    return (y, state.mT.contiguous()) if return_final_states else y


_FORMS: dict[Callable[..., Any], inspect.Signature] = {
    form: inspect.signature(form) for form in (_delta_rule, _state_space)
}


class Recurrences:
    """A wrap for `functions_through`, for one call of a model."""

    def __init__(self, otherwise: Callable[[Any], Any] = lambda function: function) -> None:
        self._otherwise, self._verdicts = otherwise, dict[object, bool]()

    def __call__(self, function: Any) -> Any:
        # A model may bind the result as a method, which only a true function allows.
        return lambda *args, **options: self._call(function, *args, **options)

    def _call(self, function: Any, /, *args: Any, **options: Any) -> Any:
        if (form := _form_that_takes(args, options)) and not foreign_code([function]):
            key = function, as_one_call(_description, args, options)
            if key not in self._verdicts:
                self._verdicts[key] = _gives_ours(function, form, args, options)
            if self._verdicts[key] and (y := _run(form, args, options)) is not None:
                return y
        is_helper = any(isinstance(x, nn.Module) for x in (*args, *options.values()))
        entered = is_helper and copy_of(function)  # it may be the one that calls the scan
        return (entered or self._otherwise(function))(*args, **options)


def _form_that_takes(args: Any, options: dict[str, Any]) -> Any:
    """Models hand on all their own options. The probe shows whether those matter."""
    for form, signature in _FORMS.items():
        known = options.keys() & signature.parameters.keys()
        if known and all(isinstance(options[name], SCALARS) for name in options.keys() - known):
            with suppress(TypeError):
                signature.bind(*args, **dict.fromkeys(known))
                return all(isinstance(x, Tensor) for x in args) and form
    return None


def _run(form: Any, args: Any, options: dict[str, Any]) -> Any:
    """None if the sizes do not suit it."""
    return form(
        *args, **{name: v for name, v in options.items() if name in _FORMS[form].parameters}
    )


def _description(args: Any, options: dict[str, Any]) -> str:
    values = *args, *options.values()
    return str([*options, *((x.shape, x.dtype) if isinstance(x, Tensor) else x for x in values)])


def _gives_ours(function: Any, form: Any, args: Any, options: dict[str, Any]) -> bool:
    names = [name for name, value in options.items() if isinstance(value, Tensor)]
    noise = as_one_call(_noise, [*(("", x) for x in args), *((n, options[n]) for n in names)])
    args, options = noise[: len(args)], options | dict(zip(names, noise[len(args) :], strict=True))
    options |= {"chunk_size": _PROBE_CHUNK} if "chunk_size" in options else {}
    # A dry run repeats this call, and so notices a change in the function.
    with compat.without_dispatch_modes():
        theirs = function(*args, **options)
    return bool(as_one_call(_agrees, theirs, form, args, options))


def _noise(named: list[tuple[str, Tensor]]) -> list[Tensor]:
    """Each tensor has a value for each head, or is a state, or has tokens."""
    generator, noise = torch.Generator(named[0][1].device).manual_seed(0), []
    with compat.without_dispatch_modes():
        for name, x in named:
            outer = (1, x.shape[1] if "state" in name else _PROBE_TOKENS) if x.ndim > 1 else ()
            blank = x.new_empty(*outer, *x.shape[len(outer) :])
            noise.append(blank.normal_(0, 0.3, generator=generator))
    return noise


def _agrees(theirs: Any, *call: Any) -> bool:
    with compat.without_dispatch_modes():
        ours = _run(*call)
        kinds = (replace_leaves(Tensor, lambda t: (t.shape, t.dtype), y) for y in (ours, theirs))
        if ours is None or next(kinds) != next(kinds):
            return False
        pairs = zip(leaves(Tensor, ours), leaves(Tensor, theirs), strict=True)
        return all((a - b).float().norm() < 5e-3 * a.float().norm() for a, b in pairs)
