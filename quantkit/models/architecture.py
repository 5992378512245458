"""From a config to its transformers class, and from a checkpoint's keys to that class's keys."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import transformers
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from quantkit.checkpoint.manifest import SCALE, ZERO
from quantkit.errors import QuantkitError
from quantkit.models.roles import Role, guess_role, roles_in


def model_class(config: Mapping[str, Any]) -> type[PreTrainedModel] | None:
    """The class that the config names, if transformers ships it. A repository's code never runs."""
    match config.get("architectures"):
        case [str(name), *_]:
            found = getattr(transformers, name, None)
            if isinstance(found, type) and issubclass(found, PreTrainedModel):
                return found
    return None


def map_keys(model: PreTrainedModel, keys: Iterable[str]) -> dict[str, tuple[str, bool]]:
    """Each key's name in the model, and whether loading merges, splits or permutes its tensor.

    This follows transformers' own loader step for step, with its own rules.
    """
    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    state, prefix = model.state_dict(), model.base_model_prefix
    mapped = {}
    for key in keys:
        target, converter = rename_source_key(key, renamings, converters, prefix, state)
        if target not in state and key in state:
            target, converter = rename_source_key(key, [], [], prefix, state)
        mapped[key] = (target, converter is not None)
    return mapped


def checkpoint_roles(
    config: Mapping[str, Any], shapes: Mapping[str, Sequence[int]]
) -> tuple[dict[str, Role], list[str]]:
    """The role of each key of a checkpoint, and anything that its user should be told."""
    cls = model_class(config)
    if cls is None:
        note = (
            "The source names no model class that transformers knows, so roles were guessed from "
            "names and shapes. Read the result with quantkit.load_weights."
        )
        return {key: guess_role(key, shape) for key, shape in shapes.items()}, [note]
    model = _build_on_meta(cls, config)
    known, state = roles_in(model), model.state_dict()
    targets = map_keys(model, shapes)
    companions = map_keys(model, [key + suffix for key in shapes for suffix in (SCALE, ZERO)])
    roles = {}
    for key, (target, converted) in targets.items():
        role = known.get(target, Role("unused", f"{cls.__name__} does not load it"))
        if target in known and not role.obstacle:
            if converted:
                role = replace(role, obstacle="transformers rearranges it on loading")
            elif tuple(state[target].shape) != tuple(shapes[key]):
                raise QuantkitError(
                    f"{key} is {list(shapes[key])}, but config.json makes it "
                    f"{list(state[target].shape)}; use the config that belongs to these weights"
                )
            elif any(_left_behind(companions[key + s][0], target + s) for s in (SCALE, ZERO)):
                role = replace(role, obstacle="transformers renames it without its scales")
        roles[key] = role
    return roles, _note_absent_layers(cls, known, targets)


def _left_behind(renamed: str, wanted: str) -> bool:
    """The base model's prefix is only added or dropped once the companion exists in the model."""
    return not (wanted.endswith(renamed) or renamed.endswith(wanted))


def _note_absent_layers(
    cls: type, known: Mapping[str, Role], targets: Mapping[str, tuple[str, bool]]
) -> list[str]:
    if any(converted for _, converted in targets.values()):  # one tensor may fill several
        return []
    present = {known[target].tie for target, _ in targets.values() if target in known}
    absent = [key for key, role in known.items() if not role.obstacle and role.tie not in present]
    if not absent:
        return []
    return [
        f"The source lacks {len(absent)} weights of {cls.__name__}, such as {absent[0]}, "
        "so quantkit.load may refuse the result."
    ]


def _build_on_meta(cls: type[PreTrainedModel], config: Mapping[str, Any]) -> PreTrainedModel:
    try:
        assert cls.config_class is not None
        with torch.device("meta"):
            return cls(cls.config_class.from_dict(copy.deepcopy(dict(config))))
    except Exception as error:  # each model rejects a bad config in its own way
        raise QuantkitError(
            f"config.json does not describe a {cls.__name__} ({error}); repair it"
        ) from None
