"""Turn another tool's quantized checkpoint into ours, with every value kept."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quantkit.checkpoint.blocks import blocks
from quantkit.checkpoint.files import INDEX, Location, with_setting
from quantkit.checkpoint.manifest import IMPORTED, Entry, Packing, natural_order, transposed_shape
from quantkit.checkpoint.progress import progress_bar
from quantkit.checkpoint.sources import fp8
from quantkit.checkpoint.sources.quantized import (
    USE_THE_ORIGINAL,
    advice,
    importer_of,
    quantization_settings,
    refuse_gguf,
)
from quantkit.checkpoint.sources.source import Source, open_stored, plain_config
from quantkit.checkpoint.staging import check_output, staged
from quantkit.checkpoint.summary import Summary, summarize
from quantkit.checkpoint.tensor_file import DTYPES, TensorSpec, read_json
from quantkit.checkpoint.writer import write_checkpoint
from quantkit.errors import QuantkitError
from quantkit.formats import awq, compressed_tensors, exporting, foreign, fp4, gptq
from quantkit.formats.foreign import ForeignWeight
from quantkit.formats.modules import modules_of
from quantkit.models.loadable import packed_sources
from quantkit.models.skeleton import Skeleton, checkpoint_roles
from quantkit.schemes import FORMATS, PER_CHANNEL, Scheme
from quantkit.weight import FLOAT_DTYPES, QuantizedWeight

_READERS = {
    "gptq": gptq.read,
    "awq": awq.read,
    compressed_tensors.METHOD: compressed_tensors.read,
    "mxfp4": fp4.read_gpt_oss,
    "modelopt": fp4.read_modelopt,
}
_PACKED_SUFFIXES = (
    *(".qweight", ".qzeros", ".weight_packed", ".weight_scale", ".weight_zero_point"),
    *("weight_scale_2", "weight_global_scale", "_blocks", "_proj_scales"),
)
_REARRANGED = "loading joins it to a tensor of another scheme, or rearranges it"
_WEIGHTS_ALONE = "Scales for activations and the cache were dropped, as quantkit rounds neither."


@dataclass(frozen=True)
class _Layer:
    """A foreign layer, and the scheme of ours that holds it."""

    weight: ForeignWeight
    scheme: Scheme
    is_ordered: bool


def import_checkpoint(
    location: Location, output: Path, overwrite: bool, progress: bool, include: Iterable[str]
) -> Summary:
    check_output(output, [Path(location)], overwrite)
    source = open_stored(location, lambda _, at, __: _settings(at.path, location), include=include)
    settings = _settings(source.path, location)
    source = replace(source, config=plain_config(source.config))
    check_output(output, source.files, overwrite)
    skeleton = Skeleton.of(source.config)
    weights = _find_weights(source, skeleton, settings)
    source = _without(source, weights, settings)
    # AWQ stores zero points even if all are the midpoint, and the kernels are quicker without.
    has_zeros = [_has_zero_points(weight) for weight in weights]
    needed = {w.format for w, has in zip(weights, has_zeros, strict=True) if has}
    layers = {
        w.name: _Layer(w, _scheme(w, not w.symmetric and w.format in needed), _order(w) is not None)
        for w in weights
    }
    provenance = _provenance(source)
    if copies := provenance.get("copies"):
        layers = {name: layer for name, layer in layers.items() if name not in copies}
        source = replace(source, config=with_setting(source.config, "tie_word_embeddings", True))
        skeleton = Skeleton.of(source.config)
    transposed = _transposed(skeleton, layers)
    entries, notes = _plan(source, skeleton, layers, transposed, provenance.get("dtypes", {}))
    if not provenance:
        _check_unused(source, entries)
    summary = summarize(output, entries, source.notes + notes)

    def pieces(entry: Entry) -> Iterable[QuantizedWeight | Tensor]:
        bar.update(entry.source.nbytes)
        if entry.name not in layers:
            return source.tensors[entry.name].pieces()
        if entry.packing:
            return _pieces(layers[entry.name])
        each = [piece.dequantize(entry.source.dtype) for piece in _pieces(layers[entry.name])]
        dense = torch.cat(each).view(layers[entry.name].weight.shape)
        return [dense.mT if entry.name in transposed else dense]

    with (
        staged(output, source.files, overwrite, summary.stored_bytes) as folder,
        progress_bar("Importing", entries, progress) as bar,
    ):
        write_checkpoint(folder, entries, pieces, source.config, source.side_files)
    return summary


def _settings(path: Path, name: Location) -> dict[str, Any]:
    refuse_gguf(path)
    settings = quantization_settings(path if path.is_dir() else path.parent)
    if not settings:
        raise QuantkitError(f"{name} has no quantization config; use `quantkit quantize`")
    if not importer_of(settings):
        raise QuantkitError(f"{name} does not import; {advice(settings, name)}")
    return settings


def _find_weights(
    source: Source, skeleton: Skeleton | None, settings: Mapping[str, Any]
) -> list[ForeignWeight]:
    modules = modules_of(skeleton, {f"{k.rpartition('.')[0]}.weight" for k in source.tensors})
    method = str(importer_of(settings))
    try:
        weights = list(_READERS[method](source.tensors, settings, modules))
    except (AttributeError, KeyError, TypeError, re.error) as error:
        raise QuantkitError(
            f"the quantization config of {source.path} is malformed ({error!r}); fetch it again"
        ) from None
    if not weights:
        raise QuantkitError(
            f"{source.path} has no tensors of {method} that import; if its weights are dense or "
            "FP8, take the quantization config away and use `quantkit quantize`"
        )
    return weights


def _without(
    source: Source, weights: Sequence[ForeignWeight], settings: Mapping[str, Any]
) -> Source:
    """The tensors that belong to no packed layer. Those in FP8 become dense."""
    used = {key for weight in weights for key in weight.keys}
    rest = {key: tensor for key, tensor in source.tensors.items() if key not in used}
    for key in rest:
        weight = rest.get(key.removesuffix("_scale"))
        is_of_fp8 = weight and weight.spec.dtype == torch.float8_e4m3fn and weight is not rest[key]
        if key.endswith(_PACKED_SUFFIXES) and not is_of_fp8:  # it would load as something else
            foreign.refuse(key, "it belongs to no layer of a known form")
    for packed in weights:
        if packed.name in rest:
            foreign.refuse(packed.name, "it has a dense weight beside the packed one")
    kept = {key: t for key, t in rest.items() if not key.endswith(fp8.ACTIVATION_SCALES)}
    config = source.config | {"quantization_config": settings}  # which has the size of FP8's blocks
    tensors, notes = fp8.as_dense(kept, config, source.path)
    notes += [_WEIGHTS_ALONE] * (len(kept) < len(rest))
    return replace(source, tensors=tensors, notes=source.notes + notes)


def _provenance(source: Source) -> Mapping[str, Any]:
    match read_json(index) if (index := source.path / INDEX).is_file() else {}:
        case {"metadata": {exporting.PROVENANCE: {"copies": dict(), "dtypes": dict()}} as found}:
            return dict(found[exporting.PROVENANCE])
    return {}


def _check_unused(source: Source, entries: Sequence[Entry]) -> None:
    """A tensor among packed layers that the model does not load belongs to the other runtime.

    AWQ's `act.scales` is one: without it, the next layer's input is wrong by those factors.
    """
    used = [entry.name for entry in entries if entry.packing and entry.role != "unused"]
    parents = tuple({name.rsplit(".", 2)[0] + "." for name in used})
    for entry in entries:
        leaf = entry.name.rpartition(".")[2]
        is_foreign = leaf == "scales" or (entry.role == "unused" and entry.name.startswith(parents))
        is_mask = leaf == "masked_bias" or (leaf == "bias" and len(entry.shape) == 4)
        if is_foreign and entry.name in source.tensors and leaf != "inv_freq" and not is_mask:
            neutral = 0 if leaf == "bias" else 1  # AutoGPTQ gives every layer a bias
            if any((piece != neutral).any() for piece in source.tensors[entry.name].pieces()):
                raise QuantkitError(
                    f"{entry.name} changes what its layer computes, and transformers would not "
                    f"apply it; {USE_THE_ORIGINAL}"
                )


def _has_zero_points(weight: ForeignWeight) -> bool:
    if weight.read_zeros is None:
        return False
    zeros, midpoint = weight.read_zeros(), Scheme.parse(weight.format).midpoint
    others = zeros[zeros != midpoint]
    if weight.symmetric and len(others):
        foreign.refuse(
            weight.name,
            f"the config calls it symmetric, so its zero points should be {midpoint}, "
            f"but one is {int(others[0])}; {weight.zeros_advice}",
        )
    return bool(len(others))


def _scheme(weight: ForeignWeight, zero_point: bool) -> Scheme:
    """A group larger than ours becomes several, which repeat its scale."""
    size, kind = weight.group_size, FORMATS[weight.format]
    if size in kind.group_sizes:
        return kind(size, zero_point)
    if size >= weight.shape[-1]:
        return kind(PER_CHANNEL, zero_point)
    if size % 32:
        foreign.refuse(weight.name, f"its groups of {size} are no multiple of 32")
    return kind(math.gcd(size, 128), zero_point)


def _order(weight: ForeignWeight) -> Tensor | None:
    """The inputs sorted by group, or None if they already are."""
    if weight.column_groups is None:
        return None
    groups, order = weight.column_groups.whole().sort(stable=True)
    inputs = torch.arange(weight.shape[1])
    width = len(inputs) if weight.group_size == PER_CHANNEL else weight.group_size
    if not torch.equal(groups.long(), inputs // width):
        foreign.refuse(weight.name, f"its g_idx does not make groups of {width}; fetch it again")
    return None if torch.equal(order, inputs) else order.int()


def _transposed(skeleton: Skeleton | None, layers: Mapping[str, _Layer]) -> set[str]:
    """The layers whose dense weights have their inputs first. Only GPT-OSS's format has stacks."""
    if not skeleton:
        return {name for name, layer in layers.items() if len(layer.weight.shape) == 3}
    return {key for key, t in skeleton.targets(layers).items() if skeleton.roles[t].transposed}


def _plan(
    source: Source,
    skeleton: Skeleton | None,
    layers: Mapping[str, _Layer],
    transposed: set[str],
    dtypes: Mapping[str, str],
) -> tuple[list[Entry], list[str]]:
    specs = {key: tensor.spec for key, tensor in source.tensors.items()}
    for name, layer in layers.items():
        # A format whose scales are bytes does not tell the weight's dtype.
        dtype = DTYPES.get(dtypes.get(name, ""), layer.weight.scale_dtype)
        dtype = dtype if dtype in FLOAT_DTYPES else fp8.declared_dtype(source.config)
        specs[name] = TensorSpec(dtype, transposed_shape(layer.weight.shape, name in transposed))
    roles, notes = checkpoint_roles(
        skeleton, source.config, {key: s.shape for key, s in specs.items()}
    )
    entries = {}
    for name in sorted(specs, key=natural_order):
        entry = Entry(name, specs[name], roles[name].name, why_dense="dense in the source")
        if name in layers:
            layer = layers[name]
            if layer.is_ordered and entry.role in ("experts", "embedding"):
                foreign.refuse(name, f"an activation order is not supported for {entry.role}")
            packing = Packing(
                layer.scheme,
                IMPORTED,
                layer.weight.scale_dtype,
                name in transposed,
                layer.is_ordered,
            )
            obstacle = roles[name].obstacle
            entry = replace(entry, packing=None if obstacle else packing, why_dense=obstacle)
        entries[name] = entry
    for name in _unrunnable(skeleton, entries) if skeleton else ():
        entries[name] = replace(entries[name], packing=None, why_dense=_REARRANGED)
    if dense := [name for name in layers if not entries[name].packing]:
        why = entries[dense[0]].why_dense
        notes.append(f"{len(dense)} packed tensors became dense, such as {dense[0]} ({why}).")
    return list(entries.values()), notes


def _unrunnable(skeleton: Skeleton, entries: Mapping[str, Entry]) -> Iterator[str]:
    """Packed layers that `load` would refuse, such as experts of which one was left dense."""
    for route in skeleton.routes({name: entry.source.shape for name, entry in entries.items()}):
        try:
            packed_sources(skeleton.model, route, entries)
        except QuantkitError:
            yield from (name for name in route.sources if entries[name].packing)


def _pieces(layer: _Layer) -> Iterator[QuantizedWeight]:
    weight, scheme = layer.weight, layer.scheme
    (n, k), order = weight.shape[-2:], _order(weight)
    firsts = torch.arange(0, k, scheme.group_width(k))  # the first input of each of our groups
    groups = firsts // (k if weight.group_size == PER_CHANNEL else weight.group_size)
    scales = weight.read_scales()[:, groups]
    zeros = weight.read_zeros()[:, groups] if scheme.zero_point and weight.read_zeros else None
    for expert, first, last in blocks(weight.shape, True, torch.device("cpu")):
        start, stop = expert * n + first, expert * n + last
        codes = weight.read_codes(start, stop)
        piece = QuantizedWeight.from_codes(
            codes if order is None else codes[:, order],
            scales[start:stop],
            None if zeros is None else zeros[start:stop],
            scheme,
            order,
            torch.full((stop - start, 1), weight.tensor_scale, dtype=torch.float32)
            if weight.tensor_scale
            else None,
        )
        if not piece.scale_values().isfinite().all():
            foreign.refuse(weight.name, "a scale is NaN or infinite; fetch the checkpoint again")
        yield piece
