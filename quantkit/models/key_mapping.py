"""Follow a checkpoint's tensors to the model's parameters, by transformers' own loading rules.

Those rules rename tensors, and may also stack, join, split, permute or transpose them. Rather than
know each rule, we run it on the numbers of the channels. If whole channels come out, packed ones
can go the same way.
"""

import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from quantkit.checkpoint.manifest import transposed_shape
from quantkit.errors import QuantkitError
from quantkit.models import compat
from quantkit.models.compat import WeightConverter, rename_source_key
from quantkit.models.roles import Role

Shapes = Mapping[str, Sequence[int]]


class Match(NamedTuple):
    """A key's first parameter, and the pattern by which a converter claimed it, if one did."""

    target: str
    converter: WeightConverter | None
    pattern: str


@dataclass
class Route:
    """Tensors on disk, and the parameters that they fill together.

    `transposed` describes the sources. Without a `converter`, the first source is the weight.
    """

    sources: dict[str, Match]
    targets: list[str]
    transposed: bool = False
    obstacle: str = ""
    converter: WeightConverter | None = field(default=None, repr=False)

    def convert(self, model: PreTrainedModel, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """Run the converter on what `read` gives for each source."""
        converter: Any = copy.deepcopy(self.converter)
        for key, match in self.sources.items():
            converter.add_tensor(match.target, key, match.pattern, partial(read, key))
        made = converter.convert(self.targets[0], model=model, config=model.config)
        return {key: value[0] if isinstance(value, list) else value for key, value in made.items()}

    def filled(self, model: PreTrainedModel, shapes: Shapes) -> set[str]:
        """All its targets. A converter that cannot take packed weights was not traced to them."""
        if self.converter and self.obstacle:
            with suppress(Exception):  # a rule may need values
                return {*self.convert(model, lambda key: torch.empty(shapes[key], device="meta"))}
        return {*self.targets}

    def channels(self, model: PreTrainedModel, shapes: Shapes) -> dict[str, Tensor]:
        """Each target's [..., N] channels, numbered through the sources' channels in order."""
        axis, count, numbered = -2 if self.transposed else -1, 0, {}
        for key in self.sources:
            shape = list(shapes[key])
            shape[axis] = 1
            numbered[key] = count + torch.arange(math.prod(shape), device="cpu").view(shape)
            count += math.prod(shape)
        found = self.convert(model, numbered.__getitem__)
        if any(t.dtype != torch.int64 or t.shape[axis] != 1 for t in found.values()):
            raise ValueError("channels were mixed")
        return {key: numbers.squeeze(axis) for key, numbers in found.items()}


def match_keys(model: PreTrainedModel, keys: Iterable[str]) -> dict[str, Match]:
    """This follows transformers' own loader step for step, and in its order."""
    rules = compat.get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, compat.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    state, prefix = model.state_dict(), model.base_model_prefix
    matches = {}
    for key in sorted(keys, key=compat.dot_natural_key):
        target, pattern = rename_source_key(key, renamings, converters, prefix, state)
        if target not in state and key in state:
            target, pattern = rename_source_key(key, [], [], prefix, state)
        matches[key] = Match(target, by_pattern[pattern] if pattern else None, pattern or "")
    return matches


def renamed_keys(model: PreTrainedModel, keys: Iterable[str]) -> dict[str, str]:
    """Each key as a converter sees it, which is after every renaming."""
    rules = compat.get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, compat.WeightRenaming)]
    ordered = sorted(keys, key=compat.dot_natural_key)
    return {key: rename_source_key(key, renamings, [])[0] for key in ordered}


def find_routes(model: PreTrainedModel, roles: Mapping[str, Role], shapes: Shapes) -> list[Route]:
    """Where each key goes in a dense model. Keys that it does not load are left out."""
    wanted = {key: tuple(getattr(value, "shape", ())) for key, value in model.state_dict().items()}
    routes: dict[str, Route] = {}
    for key, match in match_keys(model, shapes).items():
        if role := roles.get(match.target):
            blank = Route({}, [match.target], role.transposed, role.obstacle, match.converter)
            routes.setdefault(match.target, blank).sources[key] = match
    for route in routes.values():
        if route.converter is None or _take_transposition(route, shapes, wanted):
            _check_whole(route, shapes, wanted, roles)
        else:
            _trace(route, model, shapes, wanted, roles)
    return list(routes.values())


def _take_transposition(route: Route, shapes: Shapes, wanted: Shapes) -> bool:
    """A weight is packed by channel whichever way round it lies, so this rule needs no running."""
    shape = tuple(shapes[next(iter(route.sources))])
    match route.converter and route.converter.operations:
        case [compat.Transpose() as rule] if len(shape) > 1 and not route.obstacle:
            if {rule.dim0 % len(shape), rule.dim1 % len(shape)} == {len(shape) - 2, len(shape) - 1}:
                route.transposed ^= not rule.check_dims or shape != wanted[route.targets[0]]
                route.converter = None
                return True
    return False


def _check_whole(route: Route, shapes: Shapes, wanted: Shapes, roles: Mapping[str, Role]) -> None:
    target = route.targets[0]
    shape = transposed_shape(wanted[target], route.transposed != roles[target].transposed)
    for key in route.sources:
        if tuple(shapes[key]) != shape and not target.endswith("_extra_state"):
            raise _mismatch(key, shapes[key], shape)


def _trace(
    route: Route, model: PreTrainedModel, shapes: Shapes, wanted: Shapes, roles: Mapping[str, Role]
) -> None:
    axis = -2 if route.transposed else -1
    try:
        channels = route.channels(model, shapes)
        route.targets += sorted(channels.keys() - route.targets[:1])
        widths = {shapes[key][axis] for key in route.sources}
        widths |= {wanted[key][axis] for key in route.targets}
        alike = {roles[key].transposed for key in route.targets} == {route.transposed}
    except Exception:  # a rule that needs more than whole channels may fail in any way
        route.targets, widths, alike = route.targets[:1], set(), False
    route.obstacle = next(filter(None, (roles[key].obstacle for key in route.targets)), "")
    if not route.obstacle and (len(widths) != 1 or not alike):
        route.obstacle = "transformers mixes its channels on loading"
    if route.obstacle:
        return
    for key, numbers in channels.items():
        shape = list(numbers.unsqueeze(axis).shape)
        shape[axis] = min(widths)
        if shape != list(wanted[key]):
            name = f"{key}, from {next(iter(route.sources))} and the like,"
            raise _mismatch(name, shape, wanted[key])


def _mismatch(name: str, found: Sequence[int], wanted: Sequence[int]) -> QuantkitError:
    return QuantkitError(
        f"{name} is {list(found)}, but config.json makes it {list(wanted)}; "
        "use the config that belongs to these weights"
    )
