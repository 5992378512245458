"""A model without its weights: built once, and asked all that a checkpoint's keys mean."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any, Self

import torch
from transformers import PreTrainedModel

from quantkit.checkpoint.files import DIFFUSERS_CLASS
from quantkit.errors import QuantkitError
from quantkit.models.classes import model_class
from quantkit.models.compat import read_config
from quantkit.models.key_mapping import Route, Shapes, find_routes, match_keys
from quantkit.models.roles import Role, guess_role, roles_in

_CONTAINERS = "model", "base_model", "language_model", "module"


class Skeleton:
    """A key names a tensor on disk, and a target names one in the dense `model`."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model, self.name = model, type(model).__name__

    @classmethod
    def of(cls, config: Mapping[str, Any], trusted: Path | None = None) -> Self | None:
        """None if the config names no known class. Only a `trusted` folder's code is ever run."""
        found = model_class(config, trusted)
        return cls.of_class(found, config) if found else None

    @classmethod
    def of_class(cls, kind: type[PreTrainedModel], config: Mapping[str, Any]) -> Self:
        try:
            settings = read_config(kind, config)
            with torch.device("meta"):
                return cls(kind(settings))
        except Exception as error:  # each model rejects a bad config in its own way
            raise QuantkitError(
                f"config.json does not describe a {kind.__name__} ({error}); repair it"
            ) from None

    @cached_property
    def roles(self) -> dict[str, Role]:
        """By target."""
        return roles_in(self.model)

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """By target."""
        return {key: tuple(getattr(t, "shape", ())) for key, t in self.model.state_dict().items()}

    @property
    def is_causal(self) -> bool:
        return bool(self.model.can_generate() and not self.model.config.is_encoder_decoder)

    def targets(self, keys: Iterable[str]) -> dict[str, str]:
        """The first target of each key that the model loads."""
        matches = match_keys(self.model, keys).items()
        return {key: match.target for key, match in matches if match.target in self.shapes}

    def relocated(self, keys: Iterable[str]) -> dict[str, str]:
        """The model's own spelling of each key that only its containers may set apart.

        Trainers nest, repeat and drop the prefixes of a base model and of a text model.
        """
        containers = {*_CONTAINERS, self.model.base_model_prefix}

        def prefix(key: str) -> str:
            return "".join(f"{s}." for s in takewhile(containers.__contains__, key.split(".")))

        prefixes = set(map(prefix, self.shapes))
        spellings = {key: [p + key.removeprefix(prefix(key)) for p in prefixes] for key in keys}
        matches = match_keys(self.model, {name for each in spellings.values() for name in each})
        found = {}
        for key, each in spellings.items():
            loaded = {name: matches[name].target for name in each}
            # A rule may accept other prefixes too, but the model's own survives it.
            own = [n for n, t in loaded.items() if t in self.shapes and prefix(n) == prefix(t)]
            if key in own or len(own) == 1:
                found[key] = key if key in own else own[0]
        return found

    def routes(self, shapes: Shapes) -> list[Route]:
        return find_routes(self.model, self.roles, shapes)

    def roles_by_key(self, shapes: Shapes) -> tuple[dict[str, Role], list[str]]:
        """The role of each key of a checkpoint, and notes for its user."""
        roles = dict.fromkeys(shapes, Role("unused", f"{self.name} does not load it"))
        for route in (routes := self.routes(shapes)):
            role = self.roles[route.targets[0]]
            role = replace(role, obstacle=route.obstacle, transposed=route.transposed)
            roles |= dict.fromkeys(route.sources, role)
        if not (absent := self.absent_weights(routes)):
            return roles, []
        return roles, [
            f"The source lacks {len(absent)} weights of {self.name}, such as {absent[0]}, "
            "so quantkit.load may refuse the result."
        ]

    def absent_weights(self, routes: list[Route]) -> list[str]:
        if any(route.converter and route.obstacle.startswith("transformers") for route in routes):
            return []  # there is no telling which parameters such a route fills
        present = {self.roles[target].tie for route in routes for target in route.targets}
        return [
            t for t, role in self.roles.items() if not role.obstacle and role.tie not in present
        ]

    def ties(self, keys: Iterable[str]) -> dict[str, str]:
        """Each tensor that the model takes from another, and that other. Keys, where they exist."""
        on_disk = {target: key for key, target in self.targets(keys).items()}
        ties = {}
        for copy, original in self.model.all_tied_weights_keys.items():
            taker, giver = (copy, original) if original in on_disk else (original, copy)
            ties[on_disk.get(taker, taker)] = on_disk.get(giver, giver)
        return ties


def checkpoint_roles(
    skeleton: Skeleton | None, config: Mapping[str, Any], shapes: Shapes
) -> tuple[dict[str, Role], list[str]]:
    """`Skeleton.roles_by_key`, or guesses where the model's class is unknown."""
    if skeleton:
        return skeleton.roles_by_key(shapes)
    note = (
        "The source names no model class that transformers knows, so roles were guessed from "
        "names and shapes, and matrices taken as [outputs, inputs]."
    ) + " Read the result with quantkit.load_weights." * (DIFFUSERS_CLASS not in config)
    own_code = ["Its own code was not run: that takes trust_remote_code."]
    roles = {key: guess_role(key, shape) for key, shape in shapes.items()}
    return roles, [note, *(own_code if "auto_map" in config else [])]
