"""Write a module with packed layers as a checkpoint of ours."""

import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from quantkit.checkpoint.files import (
    Location,
    as_path,
    listed_in_index,
    names_in,
)
from quantkit.checkpoint.manifest import Entry, Packing, transposed_shape
from quantkit.checkpoint.side_files import (
    SideFiles,
)
from quantkit.checkpoint.staging import check_save, scratch_folder, staged
from quantkit.checkpoint.tensor_file import DTYPE_NAMES, TensorSpec
from quantkit.checkpoint.writer import write_checkpoint
from quantkit.devices import dtype_name
from quantkit.errors import QuantkitError
from quantkit.hf.provenance import LOADED_FROM, Provenance
from quantkit.hf.unmapping import Value, sources_of
from quantkit.models import compat
from quantkit.models.key_mapping import Route, Shapes
from quantkit.models.roles import guess_role
from quantkit.models.skeleton import Skeleton
from quantkit.nn.experts import PackedExperts
from quantkit.nn.layers import PackedEmbedding, PackedLayer

BUFFER = "buffer"  # the role of one that state dicts leave out, but a meta skeleton needs
ALIASES = "aliases"  # in config.json: each further name of a tied tensor, and the stored one


def save_pretrained(model: PreTrainedModel, save_directory: Location, **options: Any) -> None:
    """As in transformers, the folder may hold other files, and the tokenizer is saved apart."""
    if compat.has_adapter(model):  # then transformers saves the adapter alone
        type(model).save_pretrained(model, save_directory, **options)
        return
    if options.get("push_to_hub") or options.get("variant"):
        raise QuantkitError("a quantized model saves without push_to_hub and variant")
    if not options.get("is_main_process", True):
        return
    config = json.loads(model.config.to_json_string())
    merged = (config.pop("quantization_config", None) or {}).get("merged")
    config |= {"architectures": [type(model).__name__], "dtype": dtype_name(model.dtype)}
    skeleton = Skeleton.of_class(type(model), config)
    entries, read = _as_stored(model, skeleton)  # first, as it refuses offloaded weights
    if (given := options.get("state_dict")) is not None and not _is_own_state(model, given):
        raise QuantkitError(
            "a quantized model saves its own weights; pass this state_dict to load_state_dict first"
        )

    config |= {"quantization_config": {"merged": merged}} if merged else {}
    target, origin = as_path(save_directory), Provenance.of(model)
    check_save(target)
    unloaded = (
        origin.unloaded(skeleton, {entry.name for entry in entries}, target) if origin else {}
    )
    with scratch_folder() as scratch:
        if model.can_generate():
            model.generation_config.save_pretrained(scratch)
        if "auto_map" in config:
            compat.save_own_code(model, scratch)
        needed = origin.side_files() if origin else {}
        write_into(
            target,
            entries + [entry for entry, _ in unloaded.values()],
            lambda name: unloaded[name][1]() if name in unloaded else read(name),
            config,
            needed | {name: scratch / name for name in names_in(scratch)},
        )


def has_own_config(module: nn.Module) -> bool:
    """Whether it saves itself with a config, but not through transformers, as diffusers' do."""
    return hasattr(module, "save_config") and hasattr(module, "save_pretrained")


def save_module(module: nn.Module, save_directory: Location, **_: Any) -> None:
    """Any module, under its own keys. A pipeline passes options that only choose file names."""
    entries, values, first, aliases = [], {}, dict[int, str](), {}
    for entry, value, identity in dense_state(module):
        if first.setdefault(identity, entry.name) == entry.name:
            entries.append(entry)
            values[entry.name] = value
        else:
            aliases[entry.name] = first[identity]
    for key, buffer in module.named_buffers(remove_duplicate=False):
        if key not in values and key not in aliases:
            entries.append(replace(dense_entry(key, buffer), role=BUFFER))
            values[key] = buffer.detach()
    config = json.loads(module.to_json_string()) if has_own_config(module) else {}  # type: ignore[operator]
    config |= {ALIASES: aliases} if aliases else {}
    write_into(as_path(save_directory), entries, values.__getitem__, config, {})


def write_into(
    folder: Path,
    entries: list[Entry],
    read: Callable[[str], Value],
    config: Mapping[str, Any],
    side_files: SideFiles,
) -> None:
    """Replace the checkpoint in a folder. Its tokenizer and its card stay, as all else does."""
    with staged(folder, None, True, sum(entry.nbytes for entry in entries)) as new:
        write_checkpoint(new, entries, lambda entry: [read(entry.name)], config, side_files)
        earlier = {name: folder / name for name in listed_in_index(folder)}
        kept = {n: path for n, path in earlier.items() if path.is_file() and not (new / n).exists()}
        for name, path in kept.items():  # unlisted, since their owners may save them again
            (new / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, new / name)


def dense_state(module: nn.Module) -> Iterator[tuple[Entry, Value, int]]:
    """Each tensor as the dense module names it, and an identity that tied ones share."""
    state = module.state_dict(keep_vars=True)
    for path, layer in module.named_modules(remove_duplicate=False):
        if isinstance(layer, PackedLayer):
            prefix, weight = f"{path}." if path else "", layer.packed()
            for name in layer._parameters.keys() - {"bias"}:
                state.pop(prefix + name, None)
            is_stack, (dtype, method, record) = isinstance(layer, PackedExperts), layer.origin
            key = path if is_stack else f"{prefix}weight"
            if weight.device.type == "meta":
                raise _changed(key)
            role = "embedding" if isinstance(layer, PackedEmbedding) else "linear"
            is_ordered = weight.order is not None
            packing = Packing(
                weight.scheme, method, weight.scales.dtype, layer.transposed, is_ordered
            )
            spec = TensorSpec(dtype, transposed_shape(weight.shape, layer.transposed))
            entry = Entry(key, spec, "experts" if is_stack else role, packing, record=record)
            yield entry, weight, id(weight.qweight)
    for key, tensor in state.items():
        yield dense_entry(key, tensor), tensor.detach(), id(tensor)


def dense_entry(key: str, tensor: object) -> Entry:
    if not isinstance(tensor, Tensor) or tensor.is_sparse or tensor.dtype not in DTYPE_NAMES:
        raise QuantkitError(f"{key} is not a plain dense tensor, so the module cannot be saved")
    if tensor.is_meta:
        raise _changed(key)
    spec = TensorSpec(tensor.dtype, tuple(tensor.shape))
    return Entry(key, spec, guess_role(key, spec.shape).name, why_dense="dense in the model")


def _is_own_state(model: PreTrainedModel, state: Mapping[str, Tensor]) -> bool:
    own = model.state_dict()
    return own.keys() == state.keys() and all(
        torch.equal(value, state[key].to(value.device)) for key, value in own.items()
    )


def _as_stored(
    model: PreTrainedModel, skeleton: Skeleton
) -> tuple[list[Entry], Callable[[str], Value]]:
    """The model's tensors under the names and shapes that its source had, and tied ones once."""
    dense, roles, wanted = skeleton.model, skeleton.roles, skeleton.shapes
    own, values, ties = {}, {}, {}
    for entry, value, identity in dense_state(model):
        if wanted.get(entry.name) != entry.source.shape:
            raise _changed(entry.name)
        own[entry.name], values[entry.name] = entry, value
        ties[entry.name] = identity, roles[entry.name].tie
    if absent := wanted.keys() - own.keys():
        raise _changed(min(absent))
    origin: Provenance | None = getattr(model, LOADED_FROM, None)
    earlier = origin.entries if origin else {}
    shapes, routes = _choose_names(model, skeleton, ties, earlier)
    entries, homes, seen = [], {}, set()
    for index, route in enumerate(routes):
        if ties[target := route.targets[0]] in seen:
            continue
        seen.add(ties[target])
        for key in list(route.sources)[: None if route.converter else 1]:
            entry, role, old = own[target], roles[target], earlier.get(key)
            packing = entry.packing and replace(entry.packing, transposed=route.transposed)
            if packing and old and old.packing:  # each expert has a record of its own
                packing, entry = replace(packing, method=old.packing.method), old
            elif route.converter:  # a stack's record is true of none of its parts
                entry = replace(entry, record={})
            spec = TensorSpec(entry.source.dtype, tuple(shapes[key]))
            why_dense = "" if packing else role.obstacle or entry.why_dense
            entries.append(Entry(key, spec, role.name, packing, why_dense, record=entry.record))
            homes[key] = index

    @lru_cache(1)  # a route's tensors are written in a row
    def invert(index: int) -> Mapping[str, Value]:
        route = routes[index]
        if route.converter:
            return sources_of(route, dense, shapes, values)
        value, key = values[route.targets[0]], next(iter(route.sources))
        differs = route.transposed != roles[route.targets[0]].transposed
        return {key: value.mT if isinstance(value, Tensor) and differs else value}

    return entries, lambda key: invert(homes[key])[key]


def _choose_names(
    model: PreTrainedModel,
    skeleton: Skeleton,
    ties: Mapping[str, object],
    earlier: Mapping[str, Entry],
) -> tuple[Shapes, list[Route]]:
    """Those of the checkpoint, or else those that transformers would save, or else the model's."""
    dense, roles, state = skeleton.model, skeleton.roles, skeleton.shapes

    def unfilled(routes: list[Route], shapes: Shapes) -> list[str]:
        filled = {ties[key] for route in routes for key in route.filled(dense, shapes)}
        return [key for key in state if ties[key] not in filled]

    def candidates() -> Iterator[Shapes]:
        if earlier:
            yield {key: entry.source.shape for key, entry in earlier.items()}
        with suppress(Exception):  # some rules have no inverse, or need values
            yield compat.names_as_saved(model, dense)
        yield state

    for shapes in candidates():
        with suppress(QuantkitError):  # a parameter was resized since
            new = unfilled(skeleton.routes(shapes), shapes)  # such as a new head
            shapes = {**shapes, **{key: state[key] for key in new}}
            routes = skeleton.routes(shapes)
            if not unfilled(routes, shapes):
                return shapes, sorted(
                    routes, key=lambda route: roles[route.targets[0]].tie not in route.targets
                )
    raise QuantkitError(
        f"no names were found under which transformers loads this {type(model).__name__} again, "
        "so it cannot be saved; write its checkpoint with `quantkit quantize`"
    )


def _changed(key: str) -> QuantkitError:
    return QuantkitError(
        f"{key} is offloaded, or is not what the model's config describes, so the model cannot be "
        "saved; with PEFT, call save_pretrained on the PeftModel, which saves the adapter"
    )
