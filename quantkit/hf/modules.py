"""Take any module to a checkpoint and back."""

from collections.abc import Iterator, Mapping
from typing import TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from quantkit.checkpoint.files import Location, as_path
from quantkit.checkpoint.manifest import Entry, is_packed, join_parts, split_parts, transposed_shape
from quantkit.checkpoint.reader import Checkpoint, load_weights
from quantkit.decoding import fast_path
from quantkit.devices import choose_device
from quantkit.display import some_of
from quantkit.errors import QuantkitError, warn
from quantkit.hf.assembly import assemble
from quantkit.hf.packing import adapt_to_packed_layers, pack_parameter
from quantkit.hf.saving import (
    ALIASES,
    BUFFER,
    save_module,
    save_pretrained,
)
from quantkit.hf.unmapping import Value
from quantkit.models import compat
from quantkit.models.key_mapping import find_routes
from quantkit.models.loadable import packed_sources
from quantkit.models.roles import Role, roles_in
from quantkit.nn.layers import PackedLayer, as_parameters

Model = TypeVar("Model", bound=nn.Module)


def save(module: nn.Module, folder: Location) -> None:
    """Write a module with packed layers as a checkpoint. Other files in the folder stay."""
    target = as_path(folder)
    if not any(isinstance(layer, PackedLayer) for layer in module.modules()):
        raise QuantkitError("the module has no packed layer; call quantize_model on it first")
    if isinstance(module, PreTrainedModel) and not compat.has_adapter(module):
        save_pretrained(module, target)
        return
    save_module(module, target)


def load_into(module: Model, folder: Location, device: torch.device | str | None = None) -> Model:
    """Fill a dense module from a checkpoint, packing its layers in place, and return it.

    A tensor keeps its dtype, and its device unless one is given. One on the meta device takes the
    checkpoint's dtype, and by default goes to the GPU if there is one. After an error, the
    module is as it was.
    """
    if any(isinstance(layer, PackedLayer) for layer in module.modules()):
        raise QuantkitError("the module is already quantized; load into a fresh one")
    checkpoint, roles, place = load_weights(folder), roles_in(module), choose_device(device)
    slots = dict(module.named_buffers(remove_duplicate=False)) | module.state_dict(keep_vars=True)
    found = dict(_read(module, checkpoint, roles, slots))
    by_tie = {roles[key].tie: item for key, item in found.items() if key in roles}
    found |= {
        key: by_tie[r.tie] for key, r in roles.items() if key not in found and r.tie in by_tie
    }
    if missing := [key for key in roles if key not in found]:
        raise _mismatch(checkpoint, f"it lacks {some_of(missing, 3)}")
    if blank := [key for key, slot in slots.items() if key not in found and slot.is_meta]:
        raise QuantkitError(
            f"{blank[0]} is on the meta device, and no state dict holds it; build the module under "
            "accelerate.init_empty_weights(), which leaves buffers their values"
        )
    made: dict[int, Value] = {}  # all that can fail comes before the first change
    for key, (_, value) in found.items():
        if id(value) not in made:
            slot = slots[key]
            moved = value.to(place if slot.is_meta or device is not None else slot.device)
            if not isinstance(moved, Tensor):
                made[id(value)] = as_parameters(moved)
                continue
            moved = moved if slot.is_meta else moved.to(slot.dtype)
            is_trained = slot.requires_grad and moved.is_floating_point()
            made[id(value)] = (
                nn.Parameter(moved, is_trained) if isinstance(slot, nn.Parameter) else moved
            )
    for key, (entry, value) in found.items():
        path, _, leaf = key.rpartition(".")
        owner, new = module.get_submodule(path), made[id(value)]
        if isinstance(new, Tensor):
            setattr(owner, leaf, new)
        elif is_packed(entry):
            if slots[key].is_meta and getattr(owner, leaf) is slots[key]:
                setattr(owner, leaf, nn.Parameter(slots[key].to(entry.source.dtype)))
            pack_parameter(module, key, roles[key], new, entry)
    adapt_to_packed_layers(module)
    fast_path.install(module)
    if device is not None or any(slot.is_meta for slot in slots.values()):
        module.to(place)  # buffers that no checkpoint holds
    return module


def _read(
    module: nn.Module,
    checkpoint: Checkpoint,
    roles: Mapping[str, Role],
    slots: Mapping[str, Tensor],
) -> Iterator[tuple[str, tuple[Entry, Value]]]:
    """The module's keys, each with its value and the entry that it came from."""
    entries, aliases = checkpoint.entries, checkpoint.config().get(ALIASES, {})
    names = {key: key for key in entries} | {a: b for a, b in aliases.items() if b in entries}
    if isinstance(module, PreTrainedModel):
        shapes, names = {key: entry.source.shape for key, entry in entries.items()}, {}
        for route in find_routes(module, roles, shapes):
            first = entries[next(iter(route.sources))]
            if route.converter is None and route.transposed == roles[route.targets[0]].transposed:
                names[route.targets[0]] = first.name
            elif sources := packed_sources(module, route, entries):
                channels = route.channels(module, shapes) if route.converter else None
                parts = {
                    e.name + s: t
                    for e in sources
                    for s, t in split_parts(checkpoint[e.name]).items()
                }
                for key, stored in assemble(sources, route.targets, channels, parts).items():
                    shape = transposed_shape(slots[key].shape, roles[key].transposed)
                    yield key, (first, join_parts(stored, shape, sources[0].packing.scheme))
            elif route.converter:
                converted = route.convert(module, lambda key: _dense(checkpoint, key))
                yield from ((key, (first, value)) for key, value in converted.items())
            else:
                yield route.targets[0], (first, _dense(checkpoint, first.name).mT.contiguous())
    if strays := [
        k for k, name in names.items() if k not in slots and entries[name].role != BUFFER
    ]:
        raise _mismatch(checkpoint, f"the module has no {some_of(strays, 3)}")
    names = {key: name for key, name in names.items() if key in slots}
    ties, unpacked = dict[str, str](), set()
    for key in sorted(names.keys() & roles.keys(), key=lambda k: (is_packed(entries[names[k]]), k)):
        names[key] = ties.setdefault(
            roles[key].tie, names[key]
        )  # a tie holds, dense if any copy is
    for key, name in names.items():
        entry = entries[name]
        if entry.source.shape != slots[key].shape and entry.role != BUFFER:
            saved, wanted = list(entry.source.shape), list(slots[key].shape)
            raise _mismatch(checkpoint, f"{key} is {saved} there, but {wanted} in the module")
        role = roles.get(key)
        if entry.packing and (
            not role or role.obstacle or role.transposed != entry.packing.transposed
        ):
            unpacked.add(name)  # its role was guessed from a bare weights file
    if unpacked:
        warn(f"no packed layer can hold {some_of(sorted(unpacked), 3)}, which load dequantized")
    values = {
        n: _dense(checkpoint, n) if n in unpacked else checkpoint[n] for n in {*names.values()}
    }
    yield from ((key, (entries[name], values[name])) for key, name in names.items())


def _dense(checkpoint: Checkpoint, name: str) -> Tensor:
    return checkpoint.dequantized(name, torch.device("cpu"))


def _mismatch(checkpoint: Checkpoint, why: str) -> QuantkitError:
    return QuantkitError(
        f"{checkpoint.folder} does not fit the module: {why}; build the module as the saved one was"
    )
