"""Spell out small ops of a step in elementwise ones, so that they join their neighbours' kernels.

Their launches cost more than their work, and cuBLAS's cannot overlap with the kernel before.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from quantkit.fusion.lowering import WIDEST_ROW, is_understood, reduced_axis
from quantkit.fusion.tape import Node, View, aten
from quantkit.ops.moe.op import MOE, moe_from_operands
from quantkit.weight import FLOAT_DTYPES

_MOST_PRODUCTS = 1 << 21  # of a dense matmul, such as a router's or an adapter's
_MOST_TERMS = 16
_WIDE = torch.float32  # sums round once, at their end


def spelled_out(nodes: list[Node]) -> list[Node]:
    for rewrite in (_small_matmul, _mixture, _short_sum):
        nodes = [new for node in nodes for new in [*rewrite(node)] or [node]]
    return nodes


class Products(Node):
    """The terms of a small matmul, or of one row's."""

    @property
    def is_large(self) -> bool:
        return self.output.numel > _MOST_PRODUCTS


def _node(op: Any, shape: tuple[int, ...], *args: Any, dtype: Any = _WIDE) -> Node:
    return Node(op, args, outputs=[View.fresh(dtype, shape)])


def _with_axis(view: View, axis: int) -> View:
    """As `unsqueeze`."""
    shape, strides = ((*old[:axis], 1, *old[axis:]) for old in (view.shape, view.strides))
    return replace(view, shape=shape, strides=strides)


def _small_matmul(node: Node) -> Iterator[Node]:
    if node.op not in (aten.mm.default, aten.addmm.default) or node.kwargs:
        return
    *bias, x, w = node.args
    (m, k), n = x.shape, w.shape[1]
    # One row reads a weight of any size just once, and a little faster than cuBLAS does.
    is_one_row = m == 1 and k % 8 == 0 and k <= WIDEST_ROW
    most = 2**31 - 1 if is_one_row else _MOST_PRODUCTS
    if w.strides[0] == 1 and w.dtype in FLOAT_DTYPES and k > 1 and 0 < m * n * k <= most:
        factors = _with_axis(x, 1), replace(w, shape=(n, k), strides=w.strides[::-1])
        yield (terms := Products(aten.mul.Tensor, factors, {}, [View.fresh(_WIDE, (m, n, k))]))
        if not bias:
            yield Node(aten.sum.dim_IntList, (terms.output, [2]), outputs=node.outputs)
            return
        yield (total := _node(aten.sum.dim_IntList, (m, n), terms.output, [2]))
        yield Node(aten.add.Tensor, (total.output, *bias), outputs=node.outputs)


def _mixture(node: Node) -> Iterator[Node]:
    """One token's weighted sum of its experts' results, as `ops.moe` defines it."""
    if node.op is not MOE or node.output.shape[0] != 1 or node.args[13].numel > _MOST_TERMS:
        return
    ids, shares = (_with_axis(view, 2) for view in node.args[13:15])
    shape, experts = (*ids.shape[:2], node.output.shape[1]), node.args[2].shape[0]
    arguments = *node.args[:14], None, *node.args[15:]
    yield (results := _node(moe_from_operands, shape, *arguments, dtype=node.output.dtype))
    yield (above := _node(aten.ge.Scalar, ids.shape, ids, 0, dtype=torch.bool))
    yield (below := _node(aten.lt.Scalar, ids.shape, ids, experts, dtype=torch.bool))
    both = above.output, below.output
    yield (exists := _node(aten.logical_and.default, ids.shape, *both, dtype=torch.bool))
    yield (weighted := _node(aten.mul.Tensor, shape, results.output, shares))
    yield (zero := _node(aten.scalar_tensor.default, (), 0))
    yield (terms := _node(aten.where.self, shape, exists.output, weighted.output, zero.output))
    yield Node(aten.sum.dim_IntList, (terms.output, [1]), outputs=node.outputs)


def _short_sum(node: Node) -> Iterator[Node]:
    """A row kernel reduces along its rows only, but adds up any few values."""
    if node.op is not aten.sum.dim_IntList or not is_understood(node):
        return
    x, axis = node.args[0], reduced_axis(node)
    assert axis is not None
    if x.shape[axis] > _MOST_TERMS or (x.strides[axis] == 1 and x.numel > _MOST_TERMS):
        return
    keeps = len(node.output.shape) == len(x.shape)
    shape, strides = ((*old[:axis], *[1] * keeps, *old[axis + 1 :]) for old in (x.shape, x.strides))
    total, *terms = (
        View(x.buffer, x.dtype, shape, strides, x.offset + i * x.strides[axis])
        for i in range(x.shape[axis])
    )
    for term in terms:
        yield (added := _node(aten.add.Tensor, shape, total, term))
        total = added.output
    yield Node(aten.clone.default, (total,), outputs=node.outputs)
