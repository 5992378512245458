"""Take a model's parameters back along their routes, to the tensors that its source stored."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from transformers import PreTrainedModel

from quantkit.checkpoint.manifest import join_parts, split_parts, transposed_shape
from quantkit.errors import QuantkitError
from quantkit.hf.assembly import gather
from quantkit.models.key_mapping import Route, Shapes
from quantkit.weight import QuantizedWeight

Value = QuantizedWeight | Tensor


def sources_of(
    route: Route, model: PreTrainedModel, shapes: Shapes, values: Mapping[str, Value]
) -> Mapping[str, Value]:
    """Invert a route with a converter. `model` is dense, and `values` has every parameter."""
    if isinstance(values[route.targets[0]], QuantizedWeight):
        return _packed_sources(route, model, shapes, values)
    sizes = [math.prod(shapes[key]) for key in route.sources]
    numbers = dict(zip(route.sources, torch.arange(sum(sizes)).split(sizes), strict=True))  # type: ignore[no-untyped-call]
    moved = route.convert(model, lambda key: numbers[key].view(*shapes[key]))
    targets = [value for key in moved if isinstance(value := values[key], Tensor)]
    if len(targets) < len(moved):
        raise _no_way_back(route)
    flat = torch.cat([value.cpu().flatten() for value in targets])[
        _inverse(route, moved, sum(sizes))
    ]
    pieces = zip(route.sources, torch.split(flat, sizes), strict=True)
    return {key: piece.view(*shapes[key]) for key, piece in pieces}


def _packed_sources(
    route: Route, model: PreTrainedModel, shapes: Shapes, values: Mapping[str, Value]
) -> dict[str, QuantizedWeight]:
    moved = route.channels(model, shapes)
    weights = [value for key in moved if isinstance(value := values[key], QuantizedWeight)]
    if len(weights) < len(moved) or not all(weight.joins(weights[0]) for weight in weights):
        raise _no_way_back(route)
    logical = {key: transposed_shape(shapes[key], route.transposed) for key in route.sources}
    sizes = [math.prod(shape[:-1]) for shape in logical.values()]
    places = torch.split(_inverse(route, moved, sum(sizes)), sizes)
    split, scheme, found = [split_parts(weight) for weight in weights], weights[0].scheme, {}
    parts = {suffix: [each[suffix] for each in split] for suffix in split[0]}
    for (key, shape), channels in zip(logical.items(), places, strict=True):
        stored = gather(parts, [w.shape for w in weights], scheme, channels.view(shape[:-1]))
        found[key] = join_parts(stored, shape, scheme)
    return found


def _inverse(route: Route, moved: Mapping[str, Tensor], count: int) -> Tensor:
    """Where each of `count` numbers went, counting through all the targets."""
    numbers, places = torch.cat([each.flatten() for each in moved.values()]).sort()
    if numbers.dtype != torch.int64 or not torch.equal(numbers, torch.arange(count)):
        raise _no_way_back(route)
    return places


def _no_way_back(route: Route) -> QuantkitError:
    return QuantkitError(
        f"{route.targets[0]} cannot be stored so that transformers loads it again, so this model "
        "cannot be saved; write its checkpoint with `quantkit quantize`"
    )
