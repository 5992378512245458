"""From a config to its transformers class, and from that class to the roles of a checkpoint."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import PreTrainedModel
from transformers.utils import logging

from quantkit.errors import QuantkitError
from quantkit.models.compat import get_class_from_dynamic_module, modeling_auto, read_config
from quantkit.models.key_mapping import Route, Shapes, find_routes, match_keys
from quantkit.models.roles import Role, guess_role, roles_in

_CLASSES_BY_TYPE: tuple[Mapping[str, Any], ...] = (
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_MAPPING_NAMES,
)
_CLASSIFIERS: tuple[Mapping[str, Any], ...] = (
    modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING_NAMES,
)
# What distributed training, activation checkpointing and torch.compile put into keys.
_WRAPPERS = re.compile(
    r"(?<![^.])_(orig_mod|fsdp_wrapped_module|checkpoint_wrapped_module|forward_module)\."
)
_DEEPEST_PREFIX = 3


def model_class(
    config: Mapping[str, Any], trusted: Path | None = None
) -> type[PreTrainedModel] | None:
    """The class that the config names. Only the code of a `trusted` folder is ever run."""
    match config:
        case {"architectures": [str(name), *_], "auto_map": dict(own)} if trusted:
            for reference in own.values():
                if isinstance(reference, str) and reference.endswith(f".{name}"):
                    return _own_class(reference, trusted)
    match config:
        case {"architectures": [str(name), *_]}:
            found = getattr(transformers, name, None)
            if isinstance(found, type) and issubclass(found, PreTrainedModel):
                return found
    return None


def classifier_class(
    cls: type[PreTrainedModel], config: Mapping[str, Any]
) -> type[PreTrainedModel]:
    """`cls` if it has labels already, or else the classifier of whole inputs of its model type."""
    if "Classification" in cls.__name__:
        return cls
    for classes in _CLASSIFIERS:
        name = classes.get(str(config.get("model_type")))
        if found := model_class({"architectures": [name[0] if isinstance(name, tuple) else name]}):
            return found
    raise QuantkitError(f"transformers has no classifier for {cls.__name__}; leave out num_labels")


def _own_class(reference: str, folder: Path) -> type[PreTrainedModel]:
    try:
        return get_class_from_dynamic_module(reference, folder)
    except Exception as error:  # it is the repository's code
        raise QuantkitError(
            f"{reference} of {folder} does not import ({error}); repair it"
        ) from None


def class_by_model_type(config: Mapping[str, Any], shapes: Shapes) -> str | None:
    """For a config that names no class, or a retired one: the class that the tensors fill best."""
    if "auto_map" in config or model_class(config):
        return None
    unused = {}
    for classes in _CLASSES_BY_TYPE:
        name = classes.get(str(config.get("model_type")))
        if cls := model_class({"architectures": [name]}):
            with suppress(QuantkitError):
                model = build_on_meta(cls, config)
                routes = find_routes(model, roles := roles_in(model), shapes)
                if not _absent_weights(roles, routes):
                    unused[cls.__name__] = len(shapes) - sum(len(r.sources) for r in routes)
    return min(unused, key=unused.__getitem__, default=None)


def unwrapped_keys(
    config: Mapping[str, Any], shapes: Shapes, trusted: Path | None = None
) -> dict[str, str]:
    """Each key without what a trainer put in front, such as `module.`, if more then load."""
    as_stored = {key: key for key in shapes}
    base = modeling_auto.MODEL_MAPPING_NAMES.get(str(config.get("model_type")))
    cls = model_class(config, trusted) or model_class({"architectures": [base]})
    if cls is None or ("auto_map" in config and not model_class(config, trusted)):
        return as_stored
    state = (model := build_on_meta(cls, config)).state_dict()

    def loaded(names: dict[str, str]) -> int:
        matches = match_keys(model, names.values())
        return sum(m.target in state for m in matches.values()) * (len(matches) == len(names))

    if (already := loaded(as_stored)) == len(shapes):
        return as_stored
    candidates = [{key: _WRAPPERS.sub("", key) for key in shapes}]
    for _ in range(_DEEPEST_PREFIX):  # a trainer's own tensors may stand beside the model's
        names = candidates[-1]
        ((first, _),) = Counter(name.partition(".")[0] for name in names.values()).most_common(1)
        candidates.append({key: name.removeprefix(f"{first}.") for key, name in names.items()})
    best = max(candidates, key=lambda names: (loaded(names), len(state.keys() & names.values())))
    return best if loaded(best) > already else as_stored


def tied_copies(
    config: Mapping[str, Any], shapes: Shapes, trusted: Path | None = None
) -> dict[str, str]:
    """Each key whose parameter is tied to that of another key, and that other key."""
    if (cls := model_class(config, trusted)) is None:
        return {}
    model = build_on_meta(cls, config)
    if not (ties := model.all_tied_weights_keys):
        return {}
    matches = match_keys(model, shapes).items()
    keys = {match.target: key for key, match in matches if not match.converter}
    return {keys[a]: keys[b] for a, b in ties.items() if a in keys and b in keys and b not in ties}


def checkpoint_roles(
    config: Mapping[str, Any], shapes: Shapes, trusted: Path | None = None
) -> tuple[dict[str, Role], list[str]]:
    """The role of each key of a checkpoint, and anything that its user should be told."""
    cls = model_class(config, trusted)
    if cls is None:
        note = (
            "The source names no model class that transformers knows, so roles were guessed from "
            "names and shapes, and matrices taken as [outputs, inputs]. "
            "Read the result with quantkit.load_weights."
        )
        own_code = ["Its own code was not run: that takes trust_remote_code."]
        roles = {key: guess_role(key, shape) for key, shape in shapes.items()}
        return roles, [note, *(own_code if "auto_map" in config else [])]
    return roles_of_keys(build_on_meta(cls, config), shapes)


def roles_of_keys(model: PreTrainedModel, shapes: Shapes) -> tuple[dict[str, Role], list[str]]:
    known, cls = roles_in(model), type(model)
    routes = find_routes(model, known, shapes)
    roles = dict.fromkeys(shapes, Role("unused", f"{cls.__name__} does not load it"))
    for route in routes:
        role = known[route.targets[0]]
        role = replace(role, obstacle=route.obstacle, transposed=route.transposed)
        roles |= dict.fromkeys(route.sources, role)
    notes = []
    if absent := _absent_weights(known, routes):
        notes.append(
            f"The source lacks {len(absent)} weights of {cls.__name__}, such as {absent[0]}, "
            "so quantkit.load may refuse the result."
        )
    return roles, notes


def transposed_keys(config: Mapping[str, Any], keys: Iterable[str]) -> set[str]:
    """The keys whose layer holds its weight as [K, N]."""
    if (cls := model_class(config)) is None:
        return set()
    roles = roles_in(model := build_on_meta(cls, config))
    targets = {key: match.target for key, match in match_keys(model, keys).items()}
    return {key for key, target in targets.items() if target in roles and roles[target].transposed}


def _absent_weights(known: Mapping[str, Role], routes: list[Route]) -> list[str]:
    if any(route.converter and route.obstacle.startswith("transformers") for route in routes):
        return []  # there is no telling which parameters such a route fills
    present = {known[target].tie for route in routes for target in route.targets}
    return [key for key, role in known.items() if not role.obstacle and role.tie not in present]


def build_on_meta(cls: type[PreTrainedModel], config: Mapping[str, Any]) -> PreTrainedModel:
    try:
        settings = read_config(cls, config)
        with torch.device("meta"):
            return cls(settings)
    except Exception as error:  # each model rejects a bad config in its own way
        raise QuantkitError(
            f"config.json does not describe a {cls.__name__} ({error}); repair it"
        ) from None


@contextmanager
def no_progress_bars() -> Iterator[None]:
    previous = logging.set_tqdm_hook(lambda bar, args, kw: bar(*args, **kw | {"disable": True}))
    try:
        yield
    finally:
        logging.set_tqdm_hook(previous)
