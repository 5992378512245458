"""The recurrence of linear attention and of state-space layers, over any number of tokens.

Each head has a state S [K, V]. For each token:

    S = exp(log_decay) * S
    S = S + outer(k, rate * (v - k @ S))    or, unless it `corrects`, with v alone
    y = scale * q @ S

q and k are [batch, tokens, groups of heads, K], and v is [batch, tokens, heads, V]. The two numbers
of each token and head, the state and y are float32. If it `normalizes`, q and k get the length 1.
"""

import functools
from ctypes import Structure, c_float, c_int, c_void_p
from typing import Any

import torch
from torch import Tensor

from quantkit.ops.dispatch import define
from quantkit.ops.operands import address
from quantkit.runtime.launch import KernelSpec, fields, instantiate, load_kernel
from quantkit.sizes import ceil_div
from quantkit.weight import FLOAT_DTYPES

_COLUMNS = 32  # of a block


class _Arguments(Structure):
    _fields_ = (
        *fields(c_void_p, "q k v log_decay rate old_state y state"),
        *fields(c_int, "tokens heads heads_per_key"),
        ("scale", c_float),
    )


def fits(q: Tensor, k: Tensor, v: Tensor, state: Tensor | None) -> bool:
    if not (q.ndim == v.ndim == 4 and q.shape == k.shape and q.shape[:2] == v.shape[:2]):
        return False
    if state is not None and state.shape != _state_shape(k, v):
        return False
    is_alike = q.dtype == k.dtype == v.dtype and q.dtype in FLOAT_DTYPES
    return is_alike and v.shape[2] % q.shape[2] == 0 and q.shape[3] in range(16, 257, 16)


@functools.cache
def kernel_spec(dtype: torch.dtype, keys: int, values: int, *form: bool) -> KernelSpec:
    return KernelSpec("scan.cuh", instantiate("scan", dtype, keys, values, *form), _Arguments, 128)


def _reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    rate: Tensor,
    state: Tensor | None,
    scale: float,
    corrects: bool,
    normalizes: bool,
) -> tuple[Tensor, Tensor]:
    y, blank = _blank_results(q, k, v)
    state = blank.zero_() if state is None else state
    q, k = (x.float().repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    if normalizes:
        q, k = (x * (x.square().sum(-1, True) + 1e-6).rsqrt() for x in (q, k))
    for t in range(v.shape[1]):
        state, key = state * log_decay[:, t, :, None, None].exp(), k[:, t, :, :, None]
        update = v[:, t].float() - ((key * state).sum(2) if corrects else 0)
        state = state + key * (rate[:, t, :, None] * update)[:, :, None]
        y[:, t] = scale * (q[:, t, :, :, None] * state).sum(2)
    return y, state.contiguous()


def _launch(*arguments: Any) -> tuple[Tensor, Tensor]:
    *given, scale, corrects, normalizes = arguments
    q, k, v, *_ = given = [x if x is None else x.contiguous() for x in given]
    (batch, tokens, heads, values), results = v.shape, _blank_results(q, k, v)
    spec = kernel_spec(q.dtype, q.shape[3], values, corrects, normalizes)
    sizes = tokens, heads, heads // q.shape[2]
    load_kernel(spec, q.get_device()).launch(
        (batch * heads * ceil_div(values, _COLUMNS), 1),
        _Arguments(*map(address, (*given, *results)), *sizes, scale),
    )
    return results


def _blank_results(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    y = v.new_empty(v.shape, dtype=torch.float32)
    return y, y.new_empty(_state_shape(k, v))


def _state_shape(k: Tensor, v: Tensor) -> tuple[int, ...]:
    return len(v), v.shape[2], k.shape[3], v.shape[3]


scan = define(
    "scan(Tensor q, Tensor k, Tensor v, Tensor log_decay, Tensor rate, Tensor? state, float scale, "
    "bool corrects, bool normalizes) -> (Tensor, Tensor)",
    _reference,
    _launch,
    _blank_results,
)
