"""Make a source's tensors those of the model that transformers would build from it."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace

from quantkit.checkpoint.files import ADAPTER_CONFIG, Location
from quantkit.checkpoint.sources.hub import locate
from quantkit.checkpoint.sources.source import Source
from quantkit.checkpoint.tensor_file import same_bytes
from quantkit.errors import QuantkitError
from quantkit.models.classes import classes_of_type
from quantkit.models.key_mapping import match_keys
from quantkit.models.merging import merge_adapter
from quantkit.models.skeleton import Skeleton

# What distributed training, activation checkpointing and torch.compile put into keys.
_WRAPPERS = re.compile(
    r"(?<![^.])_(orig_mod|fsdp_wrapped_module|checkpoint_wrapped_module|forward_module)\."
)
_DOUBLED = re.compile(r"(?<![^.])([a-z_]+\.)\1")
_DEEPEST_PREFIX = 3


@dataclass(frozen=True)
class SourceModel(Source):
    """A source, and the model that it is of. `skeleton` is None if the class is unknown."""

    skeleton: Skeleton | None = None
    copies: frozenset[str] = frozenset()  # of tied tensors, which need not be stored again


def as_model(
    source: Source,
    adapter: Location | None = None,
    trust_remote_code: bool = False,
    keep: Collection[str] = (),
) -> SourceModel:
    """Name its class, drop trainers' prefixes, merge any adapter, and find tied copies.

    The keys in `keep` stay as they are, since a checkpoint that is being compared has them.
    """
    skeleton = Skeleton.of(source.config, source.path if trust_remote_code else None)
    wrapped = [key for key in source.tensors if ".base_layer." in key]
    if skeleton and wrapped and not skeleton.relocated(wrapped):
        raise QuantkitError(
            f"{source.path} was saved with an adapter still in it, as {wrapped[0]} shows; "
            "call PEFT's merge_and_unload before saving, or save the adapter alone"
        )
    candidates = [] if skeleton or "auto_map" in source.config else _skeletons_of_type(source)
    if known := skeleton or (candidates and candidates[-1]):
        names = _unwrapped_keys(known, source.tensors)
        if (renamed := [key for key in names if names[key] != key]) and renamed[0] not in keep:
            source = replace(source, tensors={names[k]: t for k, t in source.tensors.items()})
            first = renamed[0]
            source.notes.append(f"A trainer's prefix was dropped: {first} is {names[first]}.")
    if candidates and (skeleton := _best_fit(candidates, source)):
        source.config["architectures"] = [skeleton.name]
        source.notes.append(f"config.json names no known class; the tensors fit {skeleton.name}.")

    beside = source.path if (source.path / ADAPTER_CONFIG).exists() else None
    added = None if adapter is None else locate(adapter)
    if beside and added and not added.samefile(beside):
        raise QuantkitError(
            f"{source.path} holds an adapter already; move it away, or pass no other"
        )
    if folder := beside or added:
        source, skeleton = merge_adapter(source, skeleton, folder)
    copies = frozenset(_tied_copies(skeleton, source) if skeleton else ())
    return SourceModel(**vars(source), skeleton=skeleton, copies=copies)


def _skeletons_of_type(source: Source) -> list[Skeleton]:
    """For a config that names no class, or a retired one."""
    found = []
    for kind in classes_of_type(source.config):
        with suppress(QuantkitError):
            found.append(Skeleton.of_class(kind, source.config))
    return found


def _best_fit(candidates: Iterable[Skeleton], source: Source) -> Skeleton | None:
    """Of those that the tensors fill, the one that leaves the fewest over."""
    loaded = {}
    for skeleton in candidates:
        with suppress(QuantkitError):
            if not skeleton.absent_weights(routes := skeleton.routes(source.shapes)):
                loaded[skeleton] = sum(len(route.sources) for route in routes)
    return max(loaded, key=loaded.__getitem__, default=None)


def _unwrapped_keys(skeleton: Skeleton, keys: Collection[str]) -> dict[str, str]:
    """Each key without what a trainer put in front, such as `module.`, if more then load."""

    def loaded(names: dict[str, str]) -> int:
        return len(skeleton.targets(names.values())) * (len({*names.values()}) == len(names))

    as_stored = _relocated(skeleton, {key: key for key in keys})
    if (already := loaded(as_stored)) == len(keys):
        return as_stored
    candidates = [{key: _WRAPPERS.sub("", key) for key in keys}]
    for _ in range(_DEEPEST_PREFIX):  # a trainer's own tensors may stand beside the model's
        names = candidates[-1]
        ((first, _),) = Counter(name.partition(".")[0] for name in names.values()).most_common(1)
        candidates.append({key: name.removeprefix(f"{first}.") for key, name in names.items()})
    best = max(candidates, key=lambda n: (loaded(n), len(skeleton.shapes.keys() & n.values())))
    return _relocated(skeleton, best) if loaded(best) > already else as_stored


def _relocated(skeleton: Skeleton, names: dict[str, str]) -> dict[str, str]:
    """With the model's own prefix where theirs does not load, or is doubled.

    Some rules of transformers load a doubled prefix, but other runtimes do not.
    """
    loaded = skeleton.targets(names.values())
    filled = {target for name, target in loaded.items() if not _DOUBLED.search(name)}
    moved = skeleton.relocated(n for n in names.values() if n not in loaded or _DOUBLED.search(n))
    free = {name for name, t in skeleton.targets(moved.values()).items() if t not in filled}
    found = {key: moved[name] if moved.get(name) in free else name for key, name in names.items()}
    return found if len({*found.values()}) == len(found) else names


def _tied_copies(skeleton: Skeleton, source: Source) -> Iterable[str]:
    """The keys whose parameter is tied to that of another key, and whose bytes are the same."""
    ties, tensors = skeleton.model.all_tied_weights_keys, source.tensors
    matches = match_keys(skeleton.model, tensors if ties else ()).items()
    keys = {match.target: key for key, match in matches if not match.converter}
    for pair in ties.items():
        if keys.keys() >= {*pair} and pair[1] not in ties:
            copy, original = (keys[target] for target in pair)
            is_fetched = tensors[copy].path.exists() and tensors[original].path.exists()
            if not is_fetched or same_bytes(tensors[copy], tensors[original]):  # a dry run has none
                source.notes.append(f"{copy} is tied to {original}, and is stored once.")
                yield copy
