"""Round a weight's inputs one after another, each making up for the errors of those before it."""

from ctypes import Structure, c_int64, c_void_p

import torch
from torch import Tensor

from quantkit.methods.scale_search import reciprocal
from quantkit.runtime.gpu import has_kernels
from quantkit.runtime.launch import KernelSpec, fields, instantiate, launch_over
from quantkit.schemes import Scheme

_RUN = 64  # inputs rounded one by one before a matrix product updates all later ones


class _Arguments(Structure):
    _fields_ = (
        *fields(c_void_p, "levels errors shares groups step per_step lowest highest"),
        *fields(c_int64, "inputs channels"),
    )


def kernel_spec(scheme: Scheme) -> KernelSpec:
    instance = instantiate("round_in_order", scheme.policy, _RUN)
    return KernelSpec("round_in_order.cuh", instance, _Arguments, 128)


def round_in_order(
    target: Tensor, scales: Tensor, zeros: Tensor, order: Tensor, factor: Tensor, scheme: Scheme
) -> tuple[Tensor, Tensor]:
    """Codes, and each channel's loss. Groups keep their places, so the order leaves no trace.

    `factor` is the upper triangular R of the inputs' Hessian R R', taken in `order`.
    """
    k = target.shape[1]
    groups = order // scheme.group_width(k)
    lowest = scheme.lowest_level(zeros)
    # Inputs first, so that each step works on contiguous rows.
    columns = scales, reciprocal(scales), lowest, lowest + scheme.span
    tables = torch.stack([table.mT for table in columns]).contiguous()
    errors = target.mT[order].contiguous()  # each row is the target until it is rounded
    levels = errors.clone()  # each row is what to aim for, until it becomes its level
    pivots = factor.diagonal()
    losses = target.new_zeros(len(target))
    round_run = _launch if has_kernels(target) else _reference
    for start in range(0, k, _RUN):
        run = slice(start, start + _RUN)
        carry = factor[: run.stop, run] / pivots[run]
        inherited = carry[:start].mT @ errors[:start]
        shares = carry[start:].triu(1).contiguous()
        round_run(levels[run].add_(inherited), errors[run], shares, groups[run], tables, scheme)
        unmet = inherited.addmm_(carry[start:].mT, errors[run])
        losses += pivots[run].square() @ unmet.square_()
    return scheme.codes(levels, zeros.mT[groups])[order.argsort()].mT.contiguous(), losses


def _reference(
    levels: Tensor, errors: Tensor, shares: Tensor, groups: Tensor, tables: Tensor, scheme: Scheme
) -> None:
    step, per_step, lowest, highest = (table[groups].unbind() for table in tables)
    for i, (level, error, share) in enumerate(zip(levels, errors, shares, strict=True)):
        scheme.nearest(level.mul_(per_step[i]), lowest[i], highest[i], out=level)
        levels.addr_(share, error.addcmul_(level, step[i], value=-1))


def _launch(
    levels: Tensor, errors: Tensor, shares: Tensor, groups: Tensor, tables: Tensor, scheme: Scheme
) -> None:
    """One launch in place of five for each input, which would leave a GPU waiting for the host."""
    addresses = (tensor.data_ptr() for tensor in (levels, errors, shares, groups, *tables))
    launch_over(levels.shape[1], kernel_spec(scheme), levels, _Arguments(*addresses, *levels.shape))
