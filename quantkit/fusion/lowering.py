"""The ATen ops that fusion understands, each as a formula for one element of its result."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from quantkit import compat
from quantkit.fusion.index import Index
from quantkit.fusion.tape import Node, View, aten, leaves
from quantkit.ops.activation import ACTIVATIONS, activation_constant

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.int32, torch.int64, torch.bool)
GELUS = {"none": "gelu", "tanh": "gelu_tanh"}
WIDEST_ROW = 32768  # which 1024 threads hold in registers


class Primitive(NamedTuple):
    cpp: str
    reference: Callable[..., Tensor]
    gives_bool: bool = False


_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_FUNCTIONS = "exp", "log", "log1p", "sin", "cos", "tanh", "erf", "sqrt", "rsqrt"
PRIMITIVES = {
    "add": Primitive("{} + {}", torch.add),
    "sub": Primitive("{} - {}", torch.sub),
    "mul": Primitive("{} * {}", torch.mul),
    "div": Primitive("{} / {}", torch.div),
    "neg": Primitive("-{}", torch.neg),
    "pow": Primitive("powf({}, {})", torch.pow),
    "sigmoid": Primitive("times_sigmoid(1.f, {})", torch.sigmoid),
    "maximum": Primitive("{0} > {1} || {0} != {0} ? {0} : {1}", torch.maximum),
    "minimum": Primitive("{0} < {1} || {0} != {0} ? {0} : {1}", torch.minimum),
    "where": Primitive("{2} ? {0} : {1}", lambda a, b, condition: torch.where(condition, a, b)),
    "and": Primitive("{} && {}", torch.logical_and),
    "or": Primitive("{} || {}", torch.logical_or),
    **{name: Primitive(name + "f({})", getattr(torch, name)) for name in _FUNCTIONS},
    **{n: Primitive(f"{{}} {c} {{}}", getattr(torch, n), True) for n, c in _COMPARISONS.items()},
    **{
        name: Primitive(f"activate<{activation_constant(name)}>({{}})", function)
        for name, function in ACTIVATIONS.items()
        if name
    },
}

Place = Sequence[Index]


class Builder(Protocol):
    """What a formula is written with. Its values are opaque here."""

    def read(self, operand: Any, place: Place, dtype: torch.dtype) -> Any:
        """A view at `place`, or a number, as `dtype` computes with it."""

    def apply(self, primitive: str, *values: Any) -> Any:
        """Plain numbers take the type of the first value."""

    def position(self, index: Index, dtype: torch.dtype) -> Any: ...

    def reduce(self, kind: str, place: Place, size: int, term: Callable[[Index], Any]) -> Any:
        """The "Sum" or "Max" of `term` over a row of `size`, which `place` names."""


Formula = Callable[[Builder, Node, Place], Any]
FORMULAS: dict[Any, Formula] = {}


def named_arguments(node: Node) -> dict[str, Any]:
    arguments = compat.schema_of(node.op).arguments
    defaults = {a.name: a.default_value for a in arguments}
    return defaults | dict(zip(defaults, node.args, strict=False)) | node.kwargs


def is_understood(node: Node) -> bool:
    if node.op not in FORMULAS or node.mutates or not all(node.outputs):
        return False
    views = list(leaves(View, (node.args, node.outputs)))
    if not all(view.dtype in DTYPES and view.numel < 2**31 for view in views):
        return False
    if not node.output.is_dense or not node.output.numel or node.kwargs.get("rounding_mode"):
        return False
    return node.op not in _LIMITS or _LIMITS[node.op](node)


def _broadcast(operand: Any, place: Place) -> Place:
    return place[len(place) - len(operand.shape) :] if isinstance(operand, View) else ()


def _elementwise(names: str, inputs: int, formula: Callable[..., Any]) -> None:
    """`formula` takes `apply`, the first `inputs` arguments as values, and the rest by name."""

    def lower(b: Builder, node: Node, place: Place) -> Any:
        items = list(named_arguments(node).items())
        operands, dtype = [value for _, value in items[:inputs]], node.output.dtype
        if names.partition(".")[0] in _COMPARISONS:
            dtype = _common_dtype(operands)
        values = [x if x is None else b.read(x, _broadcast(x, place), dtype) for x in operands]
        return formula(b.apply, *values, **dict(items[inputs:]))

    for name in names.split():
        packet, _, overload = name.partition(".")
        FORMULAS[getattr(getattr(aten, packet), overload or "default")] = lower


def _common_dtype(operands: list[Any]) -> torch.dtype:
    samples = [
        torch.empty([1] * bool(x.shape), dtype=x.dtype) if isinstance(x, View) else x
        for x in operands
    ]
    return torch.result_type(*samples)


def _direct(primitive: str) -> Callable[..., Any]:
    return lambda f, *values, **_: f(primitive, *values)


def _scaled(f: Any, x: Any, alpha: float) -> Any:
    return x if alpha == 1 else f("mul", x, alpha)


def _power(f: Any, x: Any, exponent: float) -> Any:
    if exponent in (1, 2, 3):
        return reduce(lambda a, b: f("mul", a, b), [x] * int(exponent))
    roots = {0.5: "sqrt", -0.5: "rsqrt"}
    return f(roots[exponent], x) if exponent in roots else f("pow", x, exponent)


def _clamp(f: Any, x: Any, low: Any, high: Any) -> Any:
    x = x if low is None else f("maximum", x, low)
    return x if high is None else f("minimum", x, high)


def _softplus(f: Any, x: Any, beta: float, threshold: float) -> Any:
    scaled = _scaled(f, x, beta)
    return f("where", x, f("div", f("log1p", f("exp", scaled)), beta), f("gt", scaled, threshold))


for _name in (*_FUNCTIONS, "neg", "sigmoid", "silu", "relu"):
    _elementwise(_name, 1, _direct(_name))
for _name in (*_COMPARISONS, "mul", "div"):
    _elementwise(f"{_name}.Tensor {_name}.Scalar", 2, _direct(_name))
_elementwise("maximum clamp_min", 2, _direct("maximum"))
_elementwise("minimum clamp_max", 2, _direct("minimum"))
_elementwise("bitwise_and.Tensor logical_and", 2, _direct("and"))
_elementwise("bitwise_or.Tensor logical_or", 2, _direct("or"))
_elementwise("bitwise_not logical_not", 1, lambda f, x: f("eq", x, False))
_elementwise("add.Tensor add.Scalar", 2, lambda f, a, b, alpha: f("add", a, _scaled(f, b, alpha)))
_elementwise("sub.Tensor sub.Scalar", 2, lambda f, a, b, alpha: f("sub", a, _scaled(f, b, alpha)))
_elementwise("rsub.Scalar", 2, lambda f, a, b, alpha: f("sub", b, _scaled(f, a, alpha)))
_elementwise("reciprocal", 1, lambda f, x: f("div", 1, x))
_elementwise("abs", 1, lambda f, x: f("maximum", x, f("neg", x)))
_elementwise("pow.Tensor_Scalar", 1, _power)
_elementwise("clamp", 3, _clamp)
_elementwise("softplus", 1, _softplus)
_elementwise("gelu", 1, lambda f, x, approximate: f(GELUS[approximate], x))
_elementwise("clone _to_copy", 1, lambda f, x, **_: x)


def _formula(*ops: Any) -> Callable[[Formula], Formula]:
    def register(formula: Formula) -> Formula:
        FORMULAS.update(dict.fromkeys(ops, formula))
        return formula

    return register


def _argument(b: Builder, node: Node, number: int, place: Place, dtype: Any = None) -> Any:
    operand = node.args[number]
    return b.read(operand, _broadcast(operand, place), dtype or node.output.dtype)


@_formula(aten.copy.default, aten.full.default, aten.full_like.default)
def _second_argument(b: Builder, node: Node, place: Place) -> Any:
    return _argument(b, node, 1, place)


@_formula(aten.scalar_tensor.default)
def _scalar(b: Builder, node: Node, place: Place) -> Any:
    return _argument(b, node, 0, place)


@_formula(aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default)
def _zeros(b: Builder, node: Node, place: Place) -> Any:
    return b.read(0, (), node.output.dtype)


@_formula(aten.ones.default, aten.ones_like.default, aten.new_ones.default)
def _ones(b: Builder, node: Node, place: Place) -> Any:
    return b.read(1, (), node.output.dtype)


@_formula(aten.arange.default, aten.arange.start, aten.arange.start_step)
def _arange(b: Builder, node: Node, place: Place) -> Any:
    named = named_arguments(node)
    steps = _scaled(b.apply, b.position(place[0], node.output.dtype), named.get("step", 1))
    return b.apply("add", steps, named["start"]) if named.get("start") else steps


@_formula(aten.where.self)
def _where(b: Builder, node: Node, place: Place) -> Any:
    yes, no = (_argument(b, node, number, place) for number in (1, 2))
    return b.apply("where", yes, no, _argument(b, node, 0, place, torch.bool))


@_formula(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def _masked_fill(b: Builder, node: Node, place: Place) -> Any:
    yes, no = (_argument(b, node, number, place) for number in (2, 0))
    return b.apply("where", yes, no, _argument(b, node, 1, place, torch.bool))


@_formula(aten.bmm.default)
def _outer_product(b: Builder, node: Node, place: Place) -> Any:
    (left, right), (batch, row, column) = node.args, place
    x = b.read(left, (batch, row, Index()), left.dtype)
    return b.apply("mul", x, b.read(right, (batch, Index(), column), right.dtype))


@_formula(aten.cat.default, aten.stack.default)
def _cat(b: Builder, node: Node, place: Place) -> Any:
    """Every part is read, at an index that wraps around into it, and the right one is chosen."""
    axis = named_arguments(node)["dim"] % len(place)
    before, along, after = place[:axis], place[axis], place[axis + 1 :]
    start, value = 0, None
    for part in (part for part in node.args[0] if part.numel):
        size = part.shape[axis] if node.op is aten.cat.default else 1
        within = [(along + -start % size) % size] if node.op is aten.cat.default else []
        own = b.read(part, (*before, *within, *after), node.output.dtype)
        reached = start and b.apply("ge", b.position(along, torch.int64), start)
        start, value = start + size, b.apply("where", own, value, reached) if start else own
    return value


def reduced_axis(node: Node) -> int | None:
    """The one axis of its first argument that the node sums or maximizes over, if there is one."""
    if node.op in (aten.native_layer_norm.default, compat.RMS_NORM):
        return len(node.args[0].shape) - 1 if len(node.args[1]) == 1 else None
    if node.op not in _REDUCTIONS or not node.args[0].shape:
        return None
    axes = named_arguments(node)["dim"]
    axes = [axes] if isinstance(axes, int) else axes or range(len(node.args[0].shape))
    return axes[0] % len(node.args[0].shape) if len(axes) == 1 else None


def _along_row(b: Builder, node: Node, place: Place) -> Callable[..., Any]:
    """A function that reduces a term of the elements in `place`'s row of the first argument."""
    x, axis = node.args[0], reduced_axis(node)
    assert axis is not None
    before, after = place[:axis], place[axis + (len(place) == len(x.shape)) :]

    def over(kind: str, term: Callable[[Any], Any]) -> Any:
        def at(column: Index) -> Any:
            return term(b.read(x, (*before, column, *after), torch.float32))

        return b.reduce(kind, (*before, *after), x.shape[axis], at)

    return over


@_formula(aten.sum.dim_IntList, aten.mean.dim, aten.amax.default)
def _reduction(b: Builder, node: Node, place: Place) -> Any:
    total = _along_row(b, node, place)(
        "Max" if node.op is aten.amax.default else "Sum", lambda x: x
    )
    count = node.args[0].numel // node.output.numel
    return b.apply("mul", total, 1 / count) if node.op is aten.mean.dim else total


@_formula(compat.SOFTMAX)
def _softmax(b: Builder, node: Node, place: Place) -> Any:
    over = _along_row(b, node, place)
    top = over("Max", lambda x: x)

    def weight(x: Any) -> Any:
        return b.apply("exp", b.apply("sub", x, top))

    return b.apply("div", weight(_argument(b, node, 0, place)), over("Sum", weight))


@_formula(aten.native_layer_norm.default, compat.RMS_NORM)
def _norm(b: Builder, node: Node, place: Place) -> Any:
    named, over, f = named_arguments(node), _along_row(b, node, place), b.apply
    share = 1 / math.prod(node.args[1])
    mean = f("mul", over("Sum", lambda x: x), share) if "bias" in named else None

    def centered(x: Any) -> Any:
        return x if mean is None else f("sub", x, mean)

    variance = f("mul", over("Sum", lambda x: _power(f, centered(x), 2)), share)
    y = f(
        "mul", centered(_argument(b, node, 0, place)), f("rsqrt", f("add", variance, named["eps"]))
    )
    for name, primitive in (("weight", "mul"), ("bias", "add")):
        if named.get(name):
            y = f(primitive, y, b.read(named[name], place[-1:], torch.float32))
    return y


def _reduces_a_row(node: Node) -> bool:
    axis, x = reduced_axis(node), node.args[0]
    is_float = x.dtype.is_floating_point and node.output.dtype.is_floating_point
    has_eps = named_arguments(node).get("eps", 0) is not None
    return axis is not None and is_float and has_eps and 1 < x.shape[axis] <= WIDEST_ROW


_REDUCTIONS = aten.sum.dim_IntList, aten.mean.dim, aten.amax.default, compat.SOFTMAX
_LIMITS: dict[Any, Callable[[Node], bool]] = {
    **dict.fromkeys(
        (*_REDUCTIONS, aten.native_layer_norm.default, compat.RMS_NORM), _reduces_a_row
    ),
    **dict.fromkeys(
        (aten.bitwise_and.Tensor, aten.bitwise_or.Tensor, aten.bitwise_not.default),
        lambda node: node.output.dtype == torch.bool,
    ),
    **dict.fromkeys((aten.cat.default, aten.stack.default), lambda node: len(node.args[0]) <= 4),
    aten.bmm.default: lambda node: node.args[0].shape[-1] == 1,
    aten.pow.Tensor_Scalar: lambda node: node.output.dtype.is_floating_point,
}
