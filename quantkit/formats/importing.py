"""Turn a GPTQ, AWQ or compressed-tensors checkpoint into ours, with every value kept."""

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
from quantkit.checkpoint.manifest import IMPORTED, Entry, Packing, natural_order
from quantkit.checkpoint.progress import progress_bar
from quantkit.checkpoint.sources.quantized import quantization_settings
from quantkit.checkpoint.sources.source import Source, open_stored, plain_config
from quantkit.checkpoint.staging import check_output, staged
from quantkit.checkpoint.summary import Summary, summarize
from quantkit.checkpoint.tensor_file import DTYPE_NAMES, TensorSpec, parse_spec, read_json
from quantkit.checkpoint.writer import write_checkpoint
from quantkit.errors import QuantkitError
from quantkit.formats import awq, compressed_tensors, exporting, foreign, gptq
from quantkit.formats.foreign import ForeignWeight
from quantkit.formats.modules import modules_of
from quantkit.models.skeleton import Skeleton, checkpoint_roles
from quantkit.schemes import PER_CHANNEL, Scheme
from quantkit.weight import QuantizedWeight

Specs = dict[str, TensorSpec]
READERS = {"gptq": gptq.read, "awq": awq.read, compressed_tensors.METHOD: compressed_tensors.read}
_PACKED_SUFFIXES = (".qweight", ".qzeros", ".weight_packed", ".weight_scale", ".weight_zero_point")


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
    source = open_stored(location, lambda _, origin, __: _settings(origin.path), include=include)
    settings, source = _settings(source.path), replace(source, config=plain_config(source.config))
    check_output(output, source.files, overwrite)
    skeleton = Skeleton.of(source.config)
    weights, others = _find_weights(source, skeleton, settings)
    # AWQ stores zero points even if all are the midpoint, and the kernels are quicker without.
    has_zeros = [_has_zero_points(weight) for weight in weights]
    needed = {w.bits for w, has in zip(weights, has_zeros, strict=True) if has}
    layers = {
        f"{w.module}.weight": _Layer(
            w, _scheme(w, not w.symmetric and w.bits in needed), _order(w) is not None
        )
        for w in weights
    }
    provenance = _provenance(source)
    if copies := provenance.get("copies"):
        layers = {name: layer for name, layer in layers.items() if name not in copies}
        source = replace(source, config=with_setting(source.config, "tie_word_embeddings", True))
        skeleton = Skeleton.of(source.config)
    entries, notes = _plan(source, skeleton, layers, others, provenance.get("dtypes", {}))
    if not provenance:
        _check_unused(source, entries)
    summary = summarize(output, entries, source.notes + notes)

    def pieces(entry: Entry) -> Iterable[QuantizedWeight | Tensor]:
        bar.update(entry.source.nbytes)
        if entry.name not in layers:
            return source.tensors[entry.name].pieces()
        if entry.packing:
            return _pieces(layers[entry.name])
        dense = QuantizedWeight.cat(list(_pieces(layers[entry.name]))).dequantize(
            entry.source.dtype
        )
        return [dense if dense.shape == entry.shape else dense.t()]

    with (
        staged(output, source.files, overwrite, summary.stored_bytes) as folder,
        progress_bar("Importing", entries, progress) as bar,
    ):
        write_checkpoint(folder, entries, pieces, source.config, source.side_files)
    return summary


def _settings(path: Path) -> dict[str, Any]:
    settings = quantization_settings(path if path.is_dir() else path.parent)
    method = settings.get("quant_method")
    if not settings:
        raise QuantkitError(f"{path} has no quantization config; use `quantkit quantize`")
    if not isinstance(method, str) or method not in READERS:
        raise QuantkitError(
            f"{path} is in the format {method!r}; those that import are {', '.join(READERS)}"
        )
    return settings


def _find_weights(
    source: Source, skeleton: Skeleton | None, settings: Mapping[str, Any]
) -> tuple[list[ForeignWeight], Specs]:
    """The packed layers, and the tensors that belong to none."""
    modules = modules_of(skeleton, {f"{k.rpartition('.')[0]}.weight" for k in source.tensors})
    try:
        weights = list(READERS[settings["quant_method"]](source.tensors, settings, modules))
    except (AttributeError, KeyError, TypeError, re.error) as error:
        raise QuantkitError(
            f"the quantization config of {source.path} is malformed ({error!r}); fetch it again"
        ) from None
    if not weights:
        raise QuantkitError(f"{source.path} has no tensors of {settings['quant_method']}")
    used = {f"{weight.module}.{suffix}" for weight in weights for suffix in weight.suffixes}
    others = {key: tensor.spec for key, tensor in source.tensors.items() if key not in used}
    for key in others:
        if key.endswith(_PACKED_SUFFIXES):  # copied as it is, it would load as something else
            raise QuantkitError(f"{key} belongs to no layer that can be imported")
    for weight in weights:
        if f"{weight.module}.weight" in source.tensors:
            foreign.refuse(weight.module, "it has a dense weight beside the packed one")
    return weights, others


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
                    "apply it; quantize the original instead"
                )


def _has_zero_points(weight: ForeignWeight) -> bool:
    if weight.read_zeros is None:
        return False
    zeros, midpoint = weight.read_zeros(), 1 << (weight.bits - 1)
    others = zeros[zeros != midpoint]
    if weight.symmetric and len(others):
        foreign.refuse(
            weight.module,
            f"the config calls it symmetric, so its zero points should be {midpoint}, "
            f"but one is {int(others[0])}; {weight.zeros_advice}",
        )
    return bool(len(others))


def _scheme(weight: ForeignWeight, zero_point: bool) -> Scheme:
    """A group larger than ours becomes several, which repeat its scale."""
    size = weight.group_size
    if size in (32, 64, 128):
        return Scheme.of(weight.bits, size, zero_point)
    if size == PER_CHANNEL or size >= weight.shape[1]:
        return Scheme.of(weight.bits, PER_CHANNEL, zero_point)
    if size % 32:
        foreign.refuse(
            weight.module, f"its groups of {size} are no multiple of 32; quantize the original"
        )
    return Scheme.of(weight.bits, math.gcd(size, 128), zero_point)


def _order(weight: ForeignWeight) -> Tensor | None:
    """The inputs sorted by group, or None if they already are."""
    if weight.column_groups is None:
        return None
    groups, order = weight.column_groups.whole().sort(stable=True)
    inputs = torch.arange(weight.shape[1])
    width = len(inputs) if weight.group_size == PER_CHANNEL else weight.group_size
    if not torch.equal(groups.long(), inputs // width):
        foreign.refuse(weight.module, f"its g_idx does not make groups of {width}; fetch it again")
    return None if torch.equal(order, inputs) else order.int()


def _plan(
    source: Source,
    skeleton: Skeleton | None,
    layers: Mapping[str, _Layer],
    specs: Specs,
    dtypes: Mapping[str, str],
) -> tuple[list[Entry], list[str]]:
    targets = skeleton.targets(layers) if skeleton else {}
    transposed = {k for k, t in targets.items() if skeleton and skeleton.roles[t].transposed}
    for name, layer in layers.items():
        shape = layer.weight.shape[::-1] if name in transposed else layer.weight.shape
        dtype = dtypes.get(name, DTYPE_NAMES[layer.weight.scales.spec.dtype])
        specs[name] = parse_spec(dtype, list(shape))
    roles, notes = checkpoint_roles(
        skeleton, source.config, {key: s.shape for key, s in specs.items()}
    )
    entries = []
    for name in sorted(specs, key=natural_order):
        entry = Entry(name, specs[name], roles[name].name, why_dense="dense in the source")
        if name in layers:
            layer = layers[name]
            if layer.is_ordered and entry.role in ("experts", "embedding"):
                foreign.refuse(name, f"an activation order is not supported for {entry.role}")
            scale_dtype = layer.weight.scales.spec.dtype
            packing = Packing(
                layer.scheme, IMPORTED, scale_dtype, name in transposed, layer.is_ordered
            )
            obstacle = roles[name].obstacle
            entry = replace(entry, packing=None if obstacle else packing, why_dense=obstacle)
        entries.append(entry)
    return entries, notes


def _pieces(layer: _Layer) -> Iterator[QuantizedWeight]:
    weight, scheme = layer.weight, layer.scheme
    k, order = weight.shape[1], _order(weight)
    firsts = torch.arange(0, k, scheme.group_width(k))  # the first input of each of our groups
    groups = firsts // (k if weight.group_size == PER_CHANNEL else weight.group_size)
    scales = weight.read_scales()[:, groups]
    if not scales.isfinite().all():
        foreign.refuse(weight.module, "a scale is NaN or infinite; fetch the checkpoint again")
    zeros = weight.read_zeros()[:, groups] if scheme.zero_point and weight.read_zeros else None
    for _, start, stop in blocks(weight.shape, True, torch.device("cpu")):
        codes = weight.read_codes(start, stop)
        yield QuantizedWeight.from_codes(
            codes if order is None else codes[:, order],
            scales[start:stop],
            None if zeros is None else zeros[start:stop],
            scheme,
            order,
        )
