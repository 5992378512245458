"""Matmuls that read one input become one, and take a gated activation into their epilogue."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from quantkit.fusion.lowering import GELUS, named_arguments
from quantkit.fusion.tape import Buffer, Node, Tape, View, aten, replace_leaves
from quantkit.ops import packed
from quantkit.ops.linear.kernels import DecodeTile, HopperTile, Layer
from quantkit.ops.linear.op import OPS, gated_linear, linear
from quantkit.ops.linear.tiles import choose_tile
from quantkit.runtime.gpu import describe
from quantkit.runtime.launch import KernelSpec

LINEARS = {op: compute for compute, op in OPS.items()}
# Where each op has its input, and which axis of each other tensor runs over the output channels.
MATMULS: dict[Any, tuple[int, dict[int, int]]] = {
    **dict.fromkeys(LINEARS, (0, {1: 0, 2: 0, 3: 0, 7: 0})),
    aten.mm.default: (0, {1: 1}),
    aten.addmm.default: (1, {0: 0, 2: 1}),
}


def _weights(node: Node) -> dict[int, View]:
    axes = MATMULS[node.op][1]
    return {i: node.args[i] for i in axes if node.args[i] is not None}


def _groups(nodes: list[Node]) -> Iterator[list[Node]]:
    """Matmuls of one input, whose weights differ only in how many channels they have."""
    changing = {buffer for node in nodes for buffer in node.mutates}
    groups = defaultdict(list)
    for node in nodes:
        if node.op not in MATMULS or node.kwargs or not changing.isdisjoint(node.reads):
            continue
        axes, key = MATMULS[node.op][1], list(node.args)
        for i, weight in _weights(node).items():
            outermost = weight.strides[axes[i]] * weight.shape[axes[i]] == weight.numel
            if not (weight.buffer.is_external and outermost and replace(weight, offset=0).is_dense):
                break
            key[i] = weight.dtype, weight.strides, weight.numel // weight.shape[axes[i]]
        else:
            if node.output.shape[-1] % 8 == 0:
                groups[node.op, *key].append(node)
    return (group for group in groups.values() if len(group) > 1)


def _are_adjacent(views: list[View]) -> bool:
    pairs = itertools.pairwise(views)
    return all(a.buffer is b.buffer and a.offset + a.numel == b.offset for a, b in pairs)


def put_weights_side_by_side(tape: Tape, parameters: Iterable[nn.Parameter]) -> None:
    """Make each group's parameters views of one tensor. The tape follows them there."""
    owners = {(p.data_ptr(), p.numel()): p for p in parameters if p.is_contiguous()}
    joints = []
    for group in _groups(tape.nodes):
        for i in _weights(group[0]):
            if not _are_adjacent(views := [node.args[i] for node in group]):
                starts = (
                    v.buffer.storage().data_ptr() + v.offset * v.dtype.itemsize for v in views
                )
                places = [(start, view.numel) for start, view in zip(starts, views, strict=True)]
                if len(set(places)) == len(places) and all(place in owners for place in places):
                    joints.append([owners.pop(place) for place in places])
    moves = defaultdict(list)
    for parts in joints:
        with torch.inference_mode(parts[0].is_inference()), torch.no_grad():
            pieces = torch.split(
                torch.cat([p.flatten() for p in parts]), [p.numel() for p in parts]
            )
            for part, piece in zip(parts, pieces, strict=True):
                old, part.data = tape.view(part), piece.view_as(part)
                moves[old.buffer].append((old, tape.view(part)))

    def followed(view: View) -> View:
        for old, new in moves.get(view.buffer, ()):
            if view.dtype == old.dtype and 0 <= view.offset - old.offset < old.numel:
                return replace(
                    view, buffer=new.buffer, offset=view.offset - old.offset + new.offset
                )
        return view

    for number, node in enumerate(tape.nodes):
        if not moves.keys().isdisjoint(node.reads):
            args, kwargs = replace_leaves(View, followed, (node.args, node.kwargs))
            tape.nodes[number] = replace(node, args=args, kwargs=kwargs)


def join_matmuls(nodes: list[Node]) -> list[Node]:
    """Each result becomes a copy of some columns of the joint one, which fusion then inlines."""
    replaced: dict[Node, list[Node]] = {}
    for group in _groups(nodes):
        first, args = group[0], list(group[0].args)
        if not all(_are_adjacent([node.args[i] for node in group]) for i in _weights(first)):
            continue
        for i, weight in _weights(first).items():
            axis, shape = MATMULS[first.op][1][i], list(weight.shape)
            shape[axis] = sum(node.args[i].shape[axis] for node in group)
            args[i] = replace(weight, shape=tuple(shape))
        width, start = sum(node.output.shape[-1] for node in group), 0
        joint = View.fresh(first.output.dtype, (*first.output.shape[:-1], width))
        for node in group:
            columns = replace(joint, shape=node.output.shape, offset=start)
            replaced[node] = [Node(aten.clone.default, (columns,), outputs=node.outputs)]
            start += node.output.shape[-1]
        replaced[first].insert(0, Node(first.op, tuple(args), outputs=[joint]))
    return [new for node in nodes for new in replaced.get(node, [node])]


def run_linear(op: Any, x: Tensor, *rest: Any) -> Tensor:
    """One of LINEARS, without the dispatcher's time."""
    return linear(x, packed.from_operands(*rest[:-2]), *rest[-2:], compute=LINEARS[op])


def run_gated(x: Tensor, *rest: Any) -> Tensor:
    return gated_linear(x, packed.from_operands(*rest[:-3]), *rest[-3:])


def matmul_specs(steps: list[Node], device: int) -> Iterator[KernelSpec]:
    """The kernels of packed matmuls, so that they can compile side by side with the others."""
    layers = set()
    for step in steps:
        if step.op is OPS[None] or (step.op is run_gated and step.args[-1] is None):
            x, _, scales, extra, k, name, group_size, _, activation = step.args[:9]
            scheme, gate = packed.scheme_of(name, group_size, bool(extra)), step.op is run_gated
            form = x.dtype, scales.dtype, activation, "halves" if gate else None
            layers.add((x.numel // k, Layer(scales.shape[0], k, scheme, *form)))
    for m, layer in layers:
        tile = layer.dtype.itemsize == 2 and choose_tile(m, layer, describe(device))
        in_halves = isinstance(tile, HopperTile) and layer.n % 8 == 0
        if tile and (not layer.gate or in_halves or isinstance(tile, DecodeTile)):
            yield tile.spec(layer)


def fold_gates(nodes: list[Node], wanted: list[Buffer]) -> list[Node]:
    """activation(left half) * right half of a packed matmul's result, which nothing else reads."""
    makers = {buffer: node for node in nodes for buffer in node.makes}
    readers: defaultdict[Buffer, set[Node | None]] = defaultdict(set, {b: {None} for b in wanted})
    for node in nodes:
        for buffer in node.reads:
            readers[buffer].add(node)

    def source(view: Any, path: list[Node]) -> Any:
        """Looks through a copy."""
        maker = makers.get(getattr(view, "buffer", None))  # type: ignore[arg-type]
        if maker and maker.op is aten.clone.default and maker.output == view:
            path.append(maker)
            return maker.args[0]
        return view

    def folded(product: Node, activated: Any, up: Any) -> list[Node]:
        gate_node = makers.get(getattr(activated, "buffer", None))  # type: ignore[arg-type]
        if not gate_node or gate_node.output != activated or not (name := _activation(gate_node)):
            return []
        path = [product, gate_node]
        gate, up = source(gate_node.args[0], path), source(up, path)
        matmul = makers.get(gate.buffer)
        if (
            not matmul
            or matmul.op not in LINEARS
            or matmul.args[-1]
            or not product.output.is_contiguous
        ):
            return []
        *tokens, width = matmul.output.shape
        halves = [
            replace(matmul.output, shape=(*tokens, width // 2), offset=o) for o in (0, width // 2)
        ]
        inner = [matmul, *path[1:]]
        if (
            width % 2
            or [gate, up] != halves
            or any(readers[n.output.buffer] - {*path} for n in inner)
        ):
            return []
        arguments = *matmul.args[:-1], name, LINEARS[matmul.op]
        return [Node(run_gated, arguments, outputs=product.outputs), matmul, *path]

    replaced: dict[Node, list[Node]] = {}
    for node in nodes:
        if node.op is aten.mul.Tensor and (
            found := folded(node, *node.args) or folded(node, *node.args[::-1])
        ):
            new, matmul, *dropped = found
            replaced |= {matmul: [new]} | {other: [] for other in dropped}
    return [new for node in nodes for new in replaced.get(node, [node])]


def _activation(node: Node) -> str | None:
    if node.op is aten.gelu.default:
        return GELUS[named_arguments(node)["approximate"]]
    return {aten.silu.default: "silu", aten.relu.default: "relu"}.get(node.op)
