"""Whether a model can take a checkpoint's tensors, from their names and shapes alone."""

import re
from collections.abc import Mapping

from transformers import PreTrainedModel

from quantkit.checkpoint.manifest import Entry, PackedEntry, is_packed
from quantkit.errors import QuantkitError
from quantkit.models import compat
from quantkit.models.key_mapping import Route
from quantkit.models.skeleton import Skeleton


def check_loadable(skeleton: Skeleton, entries: Mapping[str, Entry]) -> None:
    """Raise what `load` would."""
    model, roles, filled = skeleton.model, skeleton.roles, set()
    for route in skeleton.routes(shapes := {name: e.source.shape for name, e in entries.items()}):
        packed_sources(model, route, entries)
        filled |= route.filled(model, shapes)
    ties, optional = {roles[key].tie for key in filled & roles.keys()}, compat.may_be_missing(model)
    missing = [key for key, role in roles.items() if role.tie not in ties]
    if missing := [key for key in missing if not any(re.search(p, key) for p in optional)]:
        raise QuantkitError(
            f"the checkpoint lacks {len(missing)} tensors that {type(model).__name__} needs, "
            f"such as {min(missing)}; quantize a complete source"
        )


def packed_sources(
    model: PreTrainedModel, route: Route, entries: Mapping[str, Entry]
) -> list[PackedEntry]:
    """All of the route's sources if they are packed, or none if they are dense."""
    packed = list(filter(is_packed, (entries[key] for key in route.sources)))
    if not packed:
        return []
    obstacle = route.obstacle
    kinds = {(entry.packing.scheme, entry.packing.transposed) for entry in packed}
    if len(packed) < len(route.sources) or len(kinds) > 1:
        obstacle = "it is joined to a tensor of another scheme"
    elif packed[0].packing.transposed != route.transposed:
        obstacle = "it is grouped along its outputs"
    elif route.converter and any(entry.packing.ordered for entry in packed):
        obstacle = "it has an activation order, and is rearranged on loading"
    if obstacle:
        raise QuantkitError(
            f"{packed[0].name} is packed, but {type(model).__name__} cannot run it so "
            f"({obstacle}); quantize again, with this config beside the weights or it kept dense"
        )
    return packed
