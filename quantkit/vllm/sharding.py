"""Which of a checkpoint's tensors make one of vLLM's layers, and whether ranks can share them.

A line of the layout holds 64 inputs of a few channels. Packed bytes can be cut only between
lines, and along the inputs only between groups too.
"""

import math
import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NoReturn

from quantkit.checkpoint.manifest import ORDER, Entry, PackedEntry, is_packed, text_checksum
from quantkit.errors import QuantkitError
from quantkit.models.joined import JOINED
from quantkit.schemes import FORMATS, PER_CHANNEL, Scheme
from quantkit.schemes.layout import LINE_INPUTS

Entries = Mapping[str, Entry]
_DOWN = re.compile(r"\.(down_proj|w2|output_linear)\b")


def find_linear(
    entries: Entries, prefix: str, joined: Mapping[str, Sequence[str]]
) -> PackedEntry | None:
    """The first part of the layer, if it is packed. `joined` is the model's own table."""
    candidates = [[prefix]] + [
        [prefix.removesuffix(name) + part for part in parts]
        for name, parts in (*joined.items(), *JOINED)
        if f".{prefix}".endswith(f".{name}")
    ]
    for modules in candidates:
        if parts := [entries[f"{m}.weight"] for m in modules if f"{m}.weight" in entries]:
            return _alike(parts)
    for modules in candidates:
        if all(found := [_in_the_same_block(entries, module) for module in modules]):
            return _alike(list(filter(None, found)))
    return None


def _in_the_same_block(entries: Entries, module: str) -> Entry | None:
    """vLLM's hybrids name a block's parts their own way, such as `mixer` for `mamba`."""
    if not (match := re.fullmatch(r"(.*?\.)([0-9]+)\.(?:.*\.)?(\w+)", module)):
        return None
    stack, number, leaf = match[1], int(match[2]), match[3]
    if any(name.startswith(f"{stack}layers.0.") for name in entries):
        # Falcon-H1 numbers its mixers on from its last block.
        stack += "layers."
        number -= len(
            {name.removeprefix(stack).split(".")[0] for name in entries if name.startswith(stack)}
        )
    block, end = f"{stack}{number}.", f".{leaf}.weight"
    found = {
        e.name: e for name, e in entries.items() if name.startswith(block) and name.endswith(end)
    }
    return found.popitem()[1] if len(found) == 1 else None


def find_table(
    entries: Entries, prefix: str, shape: tuple[int, int], is_head: bool
) -> PackedEntry | None:
    """Some models give their embedding no name, and a tied head has no tensor of its own."""
    if named := entries.get(f"{prefix}.weight"):
        return _alike([named])
    for role in ("head", "embedding") if is_head else ("embedding", "position table", "head"):
        if found := [e for e in entries.values() if e.role == role and e.shape == shape]:
            return _alike(found)
    return None


def find_experts(entries: Entries, prefix: str) -> tuple[PackedEntry, PackedEntry] | None:
    """An entry for the gate and up projections of a layer's experts, and one for down."""
    beside = prefix.rpartition(".")[0] + "."
    parts = [
        entry
        for name, entry in entries.items()
        if name.startswith(beside) and entry.role == "experts" and not name.endswith("bias")
    ]
    if not any(map(is_packed, parts)):
        return None
    gate_up = _alike([entry for entry in parts if not _DOWN.search(entry.name)])
    down = _alike([entry for entry in parts if _DOWN.search(entry.name)])
    if gate_up is None or down is None:
        refuse(parts[0], "only some of these experts' projections are packed", keep_dense(parts[0]))
    return gate_up, down


def digest(entries: Entries) -> str:
    """Differs between checkpoints whose layers make different calls."""
    calls = {
        name: entry.packing and (entry.packing.scheme.name, entry.parts)
        for name, entry in sorted(entries.items())
    }
    return text_checksum(repr(calls))


def _alike(parts: Sequence[Entry]) -> PackedEntry | None:
    def kind(entry: Entry) -> object:
        packing = entry.packing
        return packing and (packing.scheme, packing.scale_dtype, entry.checksums.get(ORDER))

    first = next(filter(is_packed, parts), None)
    if first is None:
        return None
    if others := [part for part in parts if kind(part) != kind(first)]:
        refuse(
            first,
            f"it runs in one matmul with {others[0].name}, which is stored differently",
            " ".join(f"--set '{p}={first.packing.scheme.name}'" for p in _patterns(parts)),
        )
    if first.packing.transposed and first.role != "experts":
        refuse(first, "vLLM transposes it on loading", keep_dense(first))
    return first


def check_channels(entry: PackedEntry, pieces: Sequence[int]) -> None:
    """`pieces` are the runs of channels that get cut out or put side by side."""
    r = entry.packing.scheme.channels_per_line
    for piece in pieces:
        if piece % r:
            fitting = (
                name for name in FORMATS if piece % Scheme.parse(name).channels_per_line == 0
            )
            options = f"--set '{_patterns([entry])[0]}={next(fitting, 'dense')}'"
            refuse(entry, f"a rank's {piece} channels are no multiple of {r}", options)


def check_chosen_channels(entry: PackedEntry, channels: Sequence[int]) -> None:
    """A rank takes these channels of the whole, in this order."""
    starts = [at for at, channel in enumerate(channels) if channel != channels[at - 1] + 1]
    lengths = [end - start for start, end in pairwise([*starts, len(channels)])]
    check_channels(entry, lengths + [channels[start] for start in starts])


def check_inputs(entry: PackedEntry, share: int) -> None:
    """`share` is how many of the inputs each rank takes."""
    size = entry.packing.scheme.group_size
    if share == entry.shape[-1]:
        return
    if entry.packing.ordered or share % LINE_INPUTS:
        why = f"a rank's {share} inputs are no multiple of {LINE_INPUTS}"
        why = "ranks cannot share an activation order" if entry.packing.ordered else why
        refuse(entry, why, f"{keep_dense(entry)}, or lower --tensor-parallel-size")
    if size != PER_CHANNEL and share % size:
        why = f"a rank's {share} inputs make no whole groups of {size}"
        refuse(entry, why, f"--group-size {math.gcd(share, size)}")


def refuse(entry: Entry, why: str, options: str) -> NoReturn:
    raise QuantkitError(
        f"vLLM cannot serve {entry.name}: {why}; quantize the original with {options}"
    )


def refuse_table(entry: PackedEntry) -> NoReturn:
    refuse(entry, "its code for this model builds dense embeddings", "no --embeddings")


def keep_dense(entry: Entry) -> str:
    return f"--set '{_patterns([entry])[0]}=dense'"


def _patterns(entries: Sequence[Entry]) -> list[str]:
    """Globs for these tensors in every block."""
    return list(dict.fromkeys(re.sub(r"\.[0-9]+(?=\.)", ".*", entry.name) for entry in entries))
