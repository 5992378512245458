"""Round a weight so that its errors cancel where the model would feel them.

With E the error, the loss is trace(E' G E H). H is GPTQ's Hessian, X'X of the layer's inputs:
each input's error is fed back into the inputs not yet rounded. G is the same product of the
gradients at the outputs, and feeds errors back across channels, in a few passes.

All of it works on a batch of B weights of one shape, each with its own H. One small expert alone
would leave a GPU waiting for the host.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from quantkit.methods.in_order import round_in_order, take_rows
from quantkit.methods.polish import polish
from quantkit.methods.rounding import round_to_codes
from quantkit.methods.scale_search import search_scales
from quantkit.schemes import Scheme


class Damping(NamedTuple):
    """What is added to a Hessian's diagonal, as a share of it. Fewer samples get more."""

    floor: float
    per_input: float  # times the Hessian's width per sample
    is_even: bool = False  # a share of the median axis, which hardly holds a huge one back


INPUT_DAMPING = Damping(0.01, 2.0)
REFIT_DAMPING = Damping(0.01, 5.0)  # a refit has far more freedom than rounding to fit the text
EXPERT_REFIT_DAMPING = Damping(0.01, 12.0, is_even=True)
OUTPUT_DAMPING = Damping(0.1, 4.0)
_MAX_DRIFT = 0.75  # of a channel's norm. Zeros are 1 away, and another channel about 1.4.


class Search(NamedTuple):
    """How hard to look for good codes."""

    passes: int  # over the output channels
    factor_stride: int  # every so many of a format's scale factors are tried
    polishes: bool


class Rounded(NamedTuple):
    """uint8 codes [..., N, K], with scales' values and uint8 zero points [..., N, G]."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor

    def values(self, scheme: Scheme) -> Tensor:
        return scheme.decode(*self, torch.float32)

    def take(self, channels: Tensor | slice) -> "Rounded":
        return Rounded(*(part[..., channels, :] for part in self))

    def joined(self) -> "Rounded":
        """The channels of a batch, as those of one weight."""
        return Rounded(*(part.flatten(0, 1) for part in self))

    @staticmethod
    def cat(parts: Sequence["Rounded"]) -> "Rounded":
        return Rounded(*(torch.cat(column, -2) for column in zip(*parts, strict=True)))


# Spreads channels over processes: it takes a function that rounds a slice of them, and their count.
Share = Callable[[Callable[[slice], Rounded], int], Rounded]


class FactoredHessian:
    """[B, K, K] damped Hessians as R R', with R upper triangular and the largest axes first."""

    def __init__(self, hessian: Tensor, samples: Sequence[int], damping: Damping) -> None:
        unit = _diagonal(hessian).mean(-1)[:, None, None]
        self.unit = unit.masked_fill_(unit == 0, 1)  # an expert may have seen no token
        self.order = _diagonal(hessian).argsort(descending=True, stable=True)
        backwards = self.order.flip(-1)
        damped = _take_columns(take_rows(hessian, backwards), backwards).div_(self.unit)
        if damping.is_even:
            middle = (_diagonal(damped) > 0).sum(-1, True) // 2  # among those that are not dead
            sizes = _diagonal(damped).flip(-1).gather(-1, middle)
            sizes.masked_fill_(sizes == 0, 1)
        else:  # half is the same for every axis, which keeps dead channels solvable
            sizes = (_diagonal(damped) + 1) / 2
        floor, per_input, width = damping.floor, damping.per_input, hessian.shape[-1]
        extra = sizes * hessian.new_tensor(
            [[floor + per_input * width / max(n, 1)] for n in samples]
        )
        while True:
            _diagonal(damped).add_(extra)
            lower, failed = torch.linalg.cholesky_ex(damped)
            if not failed.any() or not damped.isfinite().all():
                break
            extra *= 4 * (failed[:, None] > 0)  # float32 rounding left those Hessians indefinite
        self.diagonal = self.unsorted(_diagonal(damped).flip(-1))
        del damped
        self.factor = lower.flip(1, 2)

    def unsorted(self, values: Tensor) -> Tensor:
        """[B, K] values, from `order` back to that of the inputs."""
        return values.gather(-1, self.order.argsort())

    @cached_property
    def carry(self) -> Tensor:
        """In `order`: row i says how much of each earlier axis's error axis i makes up for."""
        return torch.div(self.factor, _diagonal(self.factor)[:, None]).mT.contiguous().tril_(-1)

    @cached_property
    def matrix(self) -> Tensor:
        """The damped Hessian in the order of the inputs, in units of its mean diagonal."""
        factor = take_rows(self.factor, self.order.argsort())
        return torch.bmm(factor, factor.mT)

    def solve(self, rows: Tensor) -> Tensor:
        """[B, ., K] `rows` times the inverse of the damped Hessian."""
        rows = _take_columns(rows, self.order).div_(self.unit)
        rows = torch.linalg.solve_triangular(self.factor.mT, rows, upper=False, left=False)
        rows = torch.linalg.solve_triangular(self.factor, rows, upper=True, left=False)
        return _take_columns(rows, self.order.argsort())


def _diagonal(matrices: Tensor) -> Tensor:
    return matrices.diagonal(0, 1, 2)


def _take_columns(matrices: Tensor, columns: Tensor) -> Tensor:
    return matrices.gather(-1, columns[:, None].expand_as(matrices))


def round_plainly(weight: Tensor, scheme: Scheme, dtype: torch.dtype) -> Rounded:
    codes, scales, zeros = round_to_codes(weight, scheme, "rtn", dtype)
    if zeros is None:
        zeros = torch.full_like(scales, scheme.midpoint, dtype=torch.uint8)
    return Rounded(codes, scales, zeros)


def round_calibrated(
    weight: Tensor,
    target: Tensor,
    inputs: FactoredHessian,
    bands: Sequence[FactoredHessian],
    scheme: Scheme,
    dtype: torch.dtype,
    search: Search,
    share: Share = lambda round_some, count: round_some(slice(count)),
) -> Rounded:
    """Codes close to the float32 [B, N, K] `target`, which is `weight` after any refit.

    `bands` are the diagonal blocks of G, in order, for all of the batch. With none, channels are
    independent.
    """
    scheme = scheme.for_tensor([weight])

    def round_all(rows: Tensor, aims: Tensor) -> Rounded:
        def round_some(some: slice) -> Rounded:
            return _round_channels(rows[:, some], aims[:, some], inputs, scheme, dtype, search)

        return share(round_some, rows.shape[1])

    if not bands:
        return round_all(weight, target)
    errors = torch.zeros_like(target)
    firsts = accumulate((band.order.numel() for band in bands[:-1]), initial=0)
    orders = [band.order[0] + first for band, first in zip(bands, firsts, strict=True)]
    parts, visited = [], []
    for step in range(search.passes):
        channels, aims = [], []
        for band, order in zip(bands, orders, strict=True):
            start, stop = (len(order) * n // search.passes for n in (step, step + 1))
            own, earlier = (
                band.factor[:, start:stop, start:stop],
                band.factor[:, :start, start:stop],
            )
            channels.append(order[start:stop])
            aims.append(target[:, order[start:stop]])
            if 0 < start < stop:
                carry = torch.linalg.solve_triangular(own, earlier, upper=True, left=False)
                aims[-1].baddbmm_(carry.mT.expand(len(target), -1, -1), errors[:, order[:start]])
        if len(chosen := torch.cat(channels)):
            parts.append(round_all(weight[:, chosen], torch.cat(aims, 1)))
            errors[:, chosen] = target[:, chosen] - parts[-1].values(scheme)
            visited.append(chosen)
    return Rounded.cat(parts).take(torch.cat(visited).argsort())


def _round_channels(
    weight: Tensor,
    target: Tensor,
    inputs: FactoredHessian,
    scheme: Scheme,
    dtype: torch.dtype,
    search: Search,
) -> Rounded:
    lasting = inputs.unsorted(_diagonal(inputs.factor).square())  # net of error feedback
    factors = scheme.scale_factors[:: search.factor_stride]
    scales, zeros = search_scales(target, lasting, factors, scheme, dtype)
    codes = round_in_order(target, scales, zeros, inputs.order, inputs.carry, scheme)
    rounded = Rounded(codes, scheme.nearest_scales(scales, dtype), zeros.to(torch.uint8))
    if search.polishes:
        rounded = Rounded(*polish(target, *rounded, inputs.matrix, scheme), rounded.zeros)
    # A channel past the limit has overfitted the calibration text. `verify` checks this limit.
    values = rounded.values(scheme)
    is_near = torch.linalg.vector_norm(values - weight, dim=-1) <= _MAX_DRIFT * weight.norm(dim=-1)
    is_finite = values.abs_().amax(-1).to(rounded.scales.dtype).isfinite()
    if (strays := ~(is_near & is_finite)).any():
        for part, plain in zip(rounded, round_plainly(weight[strays], scheme, dtype), strict=True):
            part[strays] = plain
    return rounded
