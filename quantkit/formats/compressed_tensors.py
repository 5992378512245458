"""Read and write compressed-tensors' `pack-quantized` format, which vLLM and SGLang serve.

`weight_packed` is [N, K * bits / 32], packed along K, and `weight_zero_point` is packed along N.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from quantkit.checkpoint import manifest
from quantkit.checkpoint.manifest import Entry, PackedEntry, is_packed
from quantkit.checkpoint.reader import Checkpoint
from quantkit.checkpoint.tensor_file import TensorSpec
from quantkit.errors import QuantkitError
from quantkit.formats import foreign
from quantkit.formats.foreign import ForeignWeight, Tensors, pack_words, part, unpack_words
from quantkit.layout import ceil_div
from quantkit.scheme import PER_CHANNEL, Scheme

METHOD, FORMAT = "compressed-tensors", "pack-quantized"
CODES, SCALE, ZERO, SHAPE = "weight_packed", "weight_scale", "weight_zero_point", "weight_shape"
_INDICES = (torch.int32, torch.int64)
_EXPERTS = "experts"
_NOTES = {
    False: "Negative int4 scales were made positive, which took zero points.",
    True: "Experts keep their negative scales, as transformers reads no zero points for them. "
    "Do not serve them with VLLM_MARLIN_INPUT_DTYPE=int8, or else quantize with absmax.",
}


def read(tensors: Tensors, config: Mapping[str, Any]) -> Iterator[ForeignWeight]:
    for feature in ("kv_cache_scheme", "transform_config"):
        if config.get(feature):
            raise QuantkitError(f"the checkpoint has a {feature}, which quantkit cannot run")
    groups = list((config.get("config_groups") or {}).values())
    for group in groups:
        layout = group.get("format") or config.get("format")
        if layout != FORMAT:
            raise QuantkitError(
                f"the compressed-tensors format {layout!r} cannot be imported, only {FORMAT}"
                + ("; `quantkit quantize` reads FP8" if layout == "float-quantized" else "")
            )
        if group.get("input_activations") or group.get("output_activations"):
            raise QuantkitError("the checkpoint quantizes activations too, which quantkit does not")
    for module in foreign.modules_with(tensors, CODES):
        yield _read_layer(tensors, module, _group_of(module, groups)["weights"])


def _group_of(module: str, groups: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
    """A target that is the module's name wins over a pattern, and that over a class's name."""

    def rank(target: str) -> int:
        if target.startswith("re:"):
            return 2 * bool(re.match(target[3:], module))
        is_class = target == ("Embedding" if "embed" in module else "Linear")
        return 3 if target == module else is_class

    best = max(groups, key=lambda group: max(map(rank, group["targets"])), default=None)
    if best is None or (len(groups) > 1 and not any(map(rank, best["targets"]))):
        foreign.refuse(module, "no group of the quantization config targets it")
    return best


def _read_layer(tensors: Tensors, module: str, scheme: Mapping[str, Any]) -> ForeignWeight:
    kind, strategy, bits = scheme.get("type", "int"), scheme.get("strategy"), scheme["num_bits"]
    if kind != "int" or strategy not in ("group", "channel"):
        foreign.refuse(module, f"it is {kind} per {strategy}, not int per group or channel")
    group_size = scheme.get("group_size") if strategy == "group" else PER_CHANNEL
    foreign.check_scheme(module, bits, group_size)
    assert isinstance(group_size, int)
    n, k = part(tensors, f"{module}.{SHAPE}", (2,), _INDICES).whole().tolist()
    if min(n, k) < 1:
        foreign.refuse(module, f"its {SHAPE} is {[n, k]}; fetch the checkpoint again")
    words, groups = ceil_div(k * bits, 32), foreign.count_groups(k, group_size)
    codes = part(tensors, f"{module}.{CODES}", (n, words), (torch.int32,))
    scales = part(tensors, f"{module}.{SCALE}", (n, groups))
    symmetric, key = scheme.get("symmetric", True), f"{module}.{ZERO}"
    column_groups = None
    if f"{module}.weight_g_idx" in tensors or scheme.get("actorder") in ("group", "dynamic", True):
        column_groups = part(tensors, f"{module}.weight_g_idx", (k,), _INDICES)

    def read_codes(start: int, stop: int) -> Tensor:
        return unpack_words(codes.read(start * words, words, stop - start, words), bits)[:, :k]

    def read_zeros() -> Tensor:
        if key in tensors and tensors[key].spec.dtype == torch.int8:  # as early versions have it
            signed = part(tensors, key, (n, groups), (torch.int8,)).whole()
            return signed.view(torch.uint8).add(1 << (bits - 1))
        packed = part(tensors, key, (ceil_div(n * bits, 32), groups), (torch.int32,)).whole()
        return unpack_words(packed.t(), bits)[:, :n].t()

    return ForeignWeight(
        module,
        (n, k),
        bits,
        group_size,
        symmetric,
        scales,
        (CODES, SCALE, ZERO, SHAPE, "weight_g_idx"),
        read_codes,
        scales.whole,
        read_zeros if key in tensors or not symmetric else None,
        column_groups,
    )


def plan_export(checkpoint: Checkpoint) -> tuple[list[Entry], list[str]]:
    """Our entries under the schemes that they are exported in, and what to tell the user."""
    packed = list(filter(is_packed, checkpoint.entries.values()))
    if faults := [f"{entry.name} ({why})" for entry in packed if (why := _obstacle(entry))]:
        raise QuantkitError(
            f"compressed-tensors cannot express {len(faults)} tensors, such as {faults[0]}; "
            "quantize the original with those kept dense by --set, or convert --to dense"
        )
    negative = {entry.role == _EXPERTS for entry in packed if _is_misread(checkpoint, entry)}
    entries = _as_exported(list(checkpoint.entries.values()), flips=False in negative)
    return entries, [_NOTES[of_experts] for of_experts in sorted(negative)]


def _is_misread(checkpoint: Checkpoint, entry: PackedEntry) -> bool:
    """vLLM 0.25 reads negative int4 scales as unsigned where Marlin runs with int8 activations.

    int8 never takes that path, and with zero points it would lose Marlin altogether.
    """
    scales = checkpoint.stored[entry.name + manifest.SCALE]
    return entry.packing.scheme.bits == 4 and any((piece < 0).any() for piece in scales.pieces())


def _obstacle(entry: PackedEntry) -> str:
    if entry.role in ("embedding", "position table"):
        return "an embedding"
    if entry.packing.transposed or len(entry.shape) != 2 or not entry.name.endswith(".weight"):
        return "not the weight of an nn.Linear"
    if entry.packing.ordered:
        return "it has an activation order"
    if entry.packing.scheme.group_size != PER_CHANNEL and entry.shape[1] % 32:
        return f"its {entry.shape[1]} inputs make no whole groups"
    return ""


def _as_exported(entries: list[Entry], flips: bool) -> list[Entry]:
    """All int4 layers gain zero points together, since runtimes fuse layers of one scheme only."""
    experts = [entry for entry in entries if entry.role == _EXPERTS and len(entry.shape) == 2]
    if len({entry.packing and entry.packing.scheme for entry in experts}) > 1:
        raise QuantkitError(
            f"runtimes take one scheme for all experts, such as {experts[0].name}; "
            "quantize with one, as in --set '*.experts.*=int4'"
        )
    expert_width, exported = math.gcd(*(entry.shape[1] for entry in experts)), []
    for entry in entries:
        if entry.packing:
            scheme, is_expert = entry.packing.scheme, entry.role == _EXPERTS
            size = scheme.group_size  # no last group may be short, so groups split until all fit
            if size != PER_CHANNEL:
                size = math.gcd(size, expert_width if is_expert else entry.shape[1])
            zero_point = scheme.zero_point or (flips and scheme.bits == 4 and not is_expert)
            scheme = Scheme(scheme.bits, size, zero_point)
            entry = replace(entry, packing=replace(entry.packing, scheme=scheme))
        exported.append(entry)
    return exported


def quantization_config(
    entries: Sequence[Entry], modules: Mapping[str, str], linears: Sequence[str]
) -> dict[str, Any]:
    """The experts' scheme, or else the commonest, targets every Linear: runtimes look there."""
    schemes = {modules[e.name]: e.packing.scheme for e in entries if e.packing}
    experts = [e.packing.scheme for e in entries if e.packing and e.role == _EXPERTS]
    ((commonest, _),) = Counter(experts or schemes.values()).most_common(1)
    targets = {commonest: ["Linear"]}
    for module, scheme in schemes.items():
        if scheme != commonest:
            targets.setdefault(scheme, []).append(module)
    dense = [modules[e.name] for e in entries if not e.packing and len(e.shape) == 2]
    ignore = [name for name in dict.fromkeys([*linears, *dense]) if name not in schemes]
    return {
        "quant_method": METHOD,
        "format": FORMAT,
        "quantization_status": "compressed",
        "config_groups": {f"group_{n}": _group(*pair) for n, pair in enumerate(targets.items())},
        "ignore": ignore,
    }


def _group(scheme: Scheme, targets: list[str]) -> dict[str, Any]:
    per_channel = scheme.group_size == PER_CHANNEL
    weights = {
        "num_bits": scheme.bits,
        "type": "int",
        "symmetric": not scheme.zero_point,
        "strategy": "channel" if per_channel else "group",
        "group_size": None if per_channel else scheme.group_size,
        "dynamic": False,
    }
    return {"targets": targets, "weights": weights, "format": FORMAT}


def layer_specs(entry: PackedEntry) -> dict[str, TensorSpec]:
    """The tensors that stand for one packed `weight`."""
    scheme, (n, k) = entry.packing.scheme, entry.shape
    specs = {
        CODES: TensorSpec(torch.int32, (n, ceil_div(k * scheme.bits, 32))),
        SCALE: TensorSpec(entry.packing.scale_dtype, (n, scheme.groups(k))),
        SHAPE: TensorSpec(torch.int64, (2,)),
    }
    if scheme.zero_point:
        specs[ZERO] = TensorSpec(torch.int32, (ceil_div(n * scheme.bits, 32), scheme.groups(k)))
    return {entry.name.removesuffix("weight") + name: spec for name, spec in specs.items()}


def write_layer(checkpoint: Checkpoint, entry: PackedEntry, file: Tensors) -> None:
    scheme, k, prefix = entry.packing.scheme, entry.shape[1], entry.name.removesuffix("weight")
    top, width = (1 << scheme.bits) - 1, scheme.group_width(k)
    file[prefix + SHAPE].write(0, torch.tensor(entry.shape))
    for block, weight in foreign.our_blocks(checkpoint, entry.name):
        groups = torch.arange(0, k, width) // weight.scheme.group_width(k)
        codes, scales = weight.codes(), weight.scales[:, groups]
        parts = {}
        if scheme.zero_point:
            zeros = torch.full_like(scales, scheme.midpoint, dtype=torch.uint8)
            zeros = zeros if weight.zeros is None else weight.zeros[:, groups]
            # (code - zero) * scale = ((top - code) - (top - zero)) * -scale, exactly.
            flip = (scales < 0).to(torch.uint8) * top
            codes, scales = codes ^ flip.repeat_interleave(width, 1), scales.abs()
            parts[ZERO] = pack_words((zeros ^ flip).t(), scheme.bits).t()
        parts |= {CODES: pack_words(codes, scheme.bits), SCALE: scales}
        for name, data in parts.items():
            row = block.start * scheme.bits // 32 if name == ZERO else block.start
            file[prefix + name].write(row * data.shape[1], data)
