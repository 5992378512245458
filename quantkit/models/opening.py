"""Make a source's tensors those of the model that transformers would build from it."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from quantkit.checkpoint.files import ADAPTER_CONFIG, Location
from quantkit.checkpoint.sources.hub import locate
from quantkit.checkpoint.sources.source import Source
from quantkit.checkpoint.tensor_file import same_bytes
from quantkit.errors import QuantkitError


def as_model(
    source: Source, adapter: Location | None, trusted: Path | None, keep: Collection[str] = ()
) -> Source:
    """Name its class, drop trainers' prefixes, merge any adapter, and find tied copies.

    The keys in `keep` stay as they are, since a checkpoint that is being compared has them.
    """
    beside = source.path if (source.path / ADAPTER_CONFIG).exists() else None
    if not source.config and not beside and adapter is None:
        return source
    from quantkit.models import (
        architecture,
        merging,  # slow to import
    )

    names = architecture.unwrapped_keys(source.config, source.shapes, trusted)
    if (renamed := [key for key in names if names[key] != key]) and renamed[0] not in keep:
        tensors = {names[key]: tensor for key, tensor in source.tensors.items()}
        source = replace(source, tensors=tensors)
        source.notes.append(f"A trainer's prefix was dropped: {renamed[0]} is {names[renamed[0]]}.")
    if name := architecture.class_by_model_type(source.config, source.shapes):
        source.config["architectures"] = [name]
        source.notes.append(f"config.json names no known class; the tensors fit {name}.")
    added = None if adapter is None else locate(adapter)
    if beside and added and not added.samefile(beside):
        raise QuantkitError(
            f"{source.path} holds an adapter already; move it away, or pass no other"
        )
    if folder := beside or added:
        source = merging.merge_adapter(source, folder, trusted)
    tensors, copies = source.tensors, set()
    for copy, original in architecture.tied_copies(source.config, source.shapes, trusted).items():
        is_fetched = all(tensors[key].path.exists() for key in (copy, original))  # not in a dry run
        if not is_fetched or same_bytes(tensors[copy], tensors[original]):
            copies.add(copy)
            source.notes.append(f"{copy} is tied to {original}, and is stored once.")
    return replace(source, copies=frozenset(copies))
