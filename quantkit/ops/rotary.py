"""`ops.rotary`: rotary position embedding of Q and K, in place."""

import functools
from collections.abc import Sequence
from ctypes import Structure, c_double, c_int64, c_uint64
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantkit.errors import QuantkitError
from quantkit.ops.dispatch import is_traced, records_gradients, register
from quantkit.ops.operands import address, check_beside, check_floats, describe, vector_length
from quantkit.runtime.gpu import has_kernels
from quantkit.runtime.launch import KernelSpec, fields, instantiate, launch_over
from quantkit.sizes import ceil_div


def rotary(
    q: Tensor,
    k: Tensor | None = None,
    positions: int | Tensor = 0,
    *,
    rotary_dim: int | None = None,
    interleaved: bool = False,
    base: float = 10000.0,
    frequencies: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Rotate q [B, H, S, D] and k [B, any H, S, D] in place, and return them. Any strides will do.

    `positions` is the first token's, as an int or a 0-D tensor, or ids of shape [S] or [B, S]. Of
    the first R = `rotary_dim` channels, pair i is (i, i + R/2), or (2i, 2i + 1) if `interleaved`.
    Its angle is position * base^(-2i/R), or position * frequencies[i].
    """
    for name, x in (("q", q), ("k", q if k is None else k)):
        check_floats(name, x)
        if x.ndim != 4:
            raise QuantkitError(
                f"{name} must be [batch, heads, tokens, channels], not {describe(x)}"
            )
        if x.numel() and any(
            n > 1 and not step for n, step in zip(x.shape, x.stride(), strict=True)
        ):
            raise QuantkitError(f"{name} is expanded, so it cannot change in place; clone it")
    if k is q:
        raise QuantkitError("q and k are one tensor, which would rotate twice; leave k out")
    batch, _, tokens, channels = q.shape
    check_beside("k", k, q, (batch, 0 if k is None else k.shape[1], tokens, channels))
    if rotary_dim is None:
        rotary_dim = channels if frequencies is None else 2 * frequencies.numel()
    if rotary_dim % 2 or not 0 <= rotary_dim <= channels:
        raise QuantkitError(f"rotary_dim must be even and at most {channels}, not {rotary_dim}")
    if not base > 0:
        raise QuantkitError(f"the base must be positive, not {base}")
    if frequencies is not None:
        floats = (torch.float32, torch.float64)
        _check_table("frequencies", frequencies, [(rotary_dim // 2,)], floats, q.device)
    ids, offset = (positions, 0) if isinstance(positions, Tensor) else (None, positions)
    if not isinstance(offset, int | torch.SymInt):
        raise QuantkitError(f"positions must be an int or a tensor, not {describe(offset)}")
    if ids is not None:
        shapes = [(), (tokens,), (1, tokens), (batch, tokens)]
        _check_table("positions", ids, shapes, (torch.int32, torch.int64), q.device)
    if not rotary_dim:
        return q, k
    angles = _Angles(ids, offset, frequencies, base, rotary_dim // 2, interleaved)
    if records_gradients("rotary", (q, k)):
        _reference(q, k, angles)
    elif is_traced(q):
        for x, rotated in zip(_present(q, k), _OP(q, k, *angles), strict=True):
            x.copy_(rotated)
    else:
        _run(q, k, angles)
    return q, k


class _Angles(NamedTuple):
    ids: Tensor | None
    offset: int
    frequencies: Tensor | None
    base: float
    pairs: int
    interleaved: bool


def _present(q: Tensor, k: Tensor | None) -> list[Tensor]:
    return [q] if k is None else [q, k]


def _check_table(
    name: str,
    table: Tensor,
    shapes: Sequence[tuple[int, ...]],
    dtypes: tuple[torch.dtype, ...],
    device: torch.device,
) -> None:
    if tuple(table.shape) not in shapes or table.dtype not in dtypes or table.device != device:
        raise QuantkitError(
            f"{name} must be {' or '.join(str(list(shape)) for shape in dict.fromkeys(shapes))} "
            f"{' or '.join(map(str, dtypes))} on {device}, not {describe(table)}"
        )


def _reference(q: Tensor, k: Tensor | None, angles: _Angles) -> None:
    ids, offset, frequencies, base, pairs, interleaved = angles
    if ids is None or not ids.ndim:
        ids = torch.arange(q.shape[2], device=q.device) + (offset if ids is None else ids)
    if frequencies is None:
        frequencies = base ** (-torch.arange(pairs, dtype=torch.float64, device=q.device) / pairs)
    radians = ids.double()[..., None, :, None] * frequencies.detach()
    cos, sin = radians.cos().float(), radians.sin().float()
    if interleaved:
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    else:
        first, second = slice(0, pairs), slice(pairs, 2 * pairs)
    for x in _present(q, k):
        a, b = x[..., first].float(), x[..., second].float()
        x[..., first], x[..., second] = a * cos - b * sin, b * cos + a * sin


class _Arguments(Structure):
    _fields_ = (
        *fields(c_uint64 * 4, "q k"),  # each an address and three strides
        *fields(c_int64, "batch tokens"),
        *fields(c_int64, "ids batch_stride token_stride device_offset offset frequencies"),
        ("ratio", c_double),
    )


@functools.cache
def kernel_spec(dtype: torch.dtype, angles_type: str, *shape: int | bool) -> KernelSpec:
    instance = instantiate("rotary", dtype, angles_type, *shape)
    return KernelSpec("rotary.cuh", instance, _Arguments, 128)


def _launch(q: Tensor, k: Tensor, angles: _Angles) -> None:
    """For a q and a k whose channels are contiguous."""
    ids, offset, frequencies, base, pairs, interleaved = angles
    frequencies = None if frequencies is None else frequencies.contiguous()
    id_type = torch.int64 if ids is None else ids.dtype
    kind = instantiate(
        "Angles", id_type, torch.float32 if frequencies is None else frequencies.dtype
    )
    batch, q_heads, tokens, _ = q.shape
    if ids is not None and ids.ndim:
        positions = (ids.data_ptr(), *ids.expand(batch, -1).stride(), 0, 0)
    else:
        positions = (0, 0, 0, address(ids), offset)
    length = vector_length(pairs, q.itemsize, q, k)
    heads = 4 if batch * tokens > 128 else 1  # for each thread: few tokens wait for latency
    groups = ceil_div(q_heads, heads) + ceil_div(k.shape[1], heads)
    views = ((x.data_ptr(), *x.stride()[:3]) for x in (q, k))
    spec = kernel_spec(q.dtype, kind, pairs, interleaved, length, q_heads, k.shape[1], heads)
    ratio = base ** (-1 / pairs)
    arguments = _Arguments(*views, batch, tokens, *positions, address(frequencies), ratio)
    launch_over(batch * tokens * groups * pairs // length, spec, q, arguments)
    torch.autograd.graph.increment_version((q, k))


def _run(q: Tensor, k: Tensor | None, angles: _Angles) -> None:
    if not (q.numel() and has_kernels(q)):
        return _reference(q, k, angles)
    given = [q, q[:, :0] if k is None else k]
    dense = [x if x.stride(-1) == 1 else x.contiguous() for x in given]
    _launch(dense[0], dense[1], angles)
    for x, rotated in zip(given, dense, strict=True):
        if rotated is not x:
            x.copy_(rotated)


def _rotated_copies(q: Tensor, k: Tensor | None, *angles: Any) -> list[Tensor]:
    copies = [x.clone(memory_format=torch.contiguous_format) for x in _present(q, k)]
    _run(copies[0], None if k is None else copies[1], _Angles(*angles))
    return copies


# The registered op changes nothing in place. With dynamic shapes, Inductor drops the offset of a
# view that a custom op mutates, so for two slices of one tensor it would rotate Q twice, and not K.
_OP = register(
    "rotary(Tensor q, Tensor? k, Tensor? ids, SymInt offset, Tensor? frequencies, float base, "
    "SymInt pairs, bool interleaved) -> Tensor[]",
    _rotated_copies,
    fake=lambda q, k, *_: [x.new_empty(x.shape) for x in _present(q, k)],
)
