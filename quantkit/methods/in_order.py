"""Round a weight's inputs one after another, each making up for the errors of those before it."""

from collections.abc import Sequence
from ctypes import Structure, c_int64, c_void_p
from functools import partial

import torch
from torch import Tensor

from quantkit.methods.scale_search import reciprocal
from quantkit.runtime.gpu import has_kernels
from quantkit.runtime.launch import KernelSpec, fields, instantiate, load_kernel
from quantkit.schemes import Scheme
from quantkit.sizes import ceil_div

_RUN = 64  # inputs rounded one by one before a matrix product updates all later ones


class _Arguments(Structure):
    _fields_ = (
        *fields(c_void_p, "levels errors shares groups step per_step lowest highest"),
        *fields(c_int64, "inputs width channels"),
    )


def kernel_spec(scheme: Scheme) -> KernelSpec:
    instance = instantiate("round_in_order", scheme.policy, _RUN)
    return KernelSpec("round_in_order.cuh", instance, _Arguments, 128)


def take_rows(matrices: Tensor, rows: Tensor) -> Tensor:
    """Of each of [B, M, .] matrices, its own [B, R] rows."""
    return matrices[torch.arange(len(rows), device=rows.device)[:, None], rows]


def round_in_order(
    target: Tensor, scales: Tensor, zeros: Tensor, order: Tensor, carry: Tensor, scheme: Scheme
) -> Tensor:
    """The codes of [B, N, K] weights. Groups keep their places, so the order leaves no trace.

    `carry` is strictly lower triangular, in `order`: row i says how much of each earlier input's
    error input i makes up for.
    """
    k = target.shape[-1]
    groups = order // scheme.group_width(k)
    lowest = scheme.lowest_level(zeros)
    # Inputs first, so that each step works on contiguous rows.
    columns = scales, reciprocal(scales), lowest, lowest + scheme.span
    tables = torch.stack([table.mT for table in columns]).contiguous()
    errors = take_rows(target.mT.contiguous(), order)  # each row is the target until it is rounded
    levels = errors.clone()  # each row is what to aim for, until it becomes its level
    if has_kernels(target):
        round_run = partial(_launch, scheme, tables.flatten(1, 2))
    else:
        round_run = partial(_reference, scheme, list(zip(*tables.flatten(1, 2), strict=True)))
    rows = groups + scheme.groups(k) * torch.arange(len(order), device=order.device)[:, None]
    for start in range(0, k, _RUN):
        run = slice(start, start + _RUN)
        aims = levels[:, run].baddbmm_(carry[:, run, :start], errors[:, :start])
        round_run(aims, errors[:, run], carry[:, run, run], rows[:, run])
    codes = scheme.codes(levels, take_rows(zeros.mT.contiguous(), groups))
    return take_rows(codes, order.argsort()).mT.contiguous()


def _reference(scheme: Scheme, tables: Sequence[Sequence[Tensor]], *batch: Tensor) -> None:
    for levels, errors, shares, groups in zip(*batch, strict=True):
        by_channel = errors.mT
        for level, error, share, group in zip(levels, errors, shares, groups.tolist(), strict=True):
            step, per_step, lowest, highest = tables[group]
            aim = level.addmv_(by_channel, share).mul_(per_step)
            scheme.nearest(aim, lowest, highest, out=level)
            error.addcmul_(level, step, value=-1)


def _launch(
    scheme: Scheme, tables: Tensor, levels: Tensor, errors: Tensor, shares: Tensor, groups: Tensor
) -> None:
    """One launch in place of five for each input, which would leave a GPU waiting for the host."""
    (matrices, inputs, channels), spec = levels.shape, kernel_spec(scheme)
    shares = shares.mT.contiguous()
    addresses = (tensor.data_ptr() for tensor in (levels, errors, shares, groups, *tables))
    arguments = _Arguments(*addresses, inputs, groups.stride(0), channels)
    grid = ceil_div(channels, spec.threads), matrices
    load_kernel(spec, levels.get_device()).launch(grid, arguments)
