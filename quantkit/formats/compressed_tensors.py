"""Read and write compressed-tensors' `pack-quantized` format, which vLLM and SGLang serve.

`weight_packed` is [N, K * bits / 32], packed along K, and `weight_zero_point` is packed along N.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from quantkit.checkpoint.manifest import Entry, PackedEntry, is_packed
from quantkit.checkpoint.reader import Checkpoint
from quantkit.checkpoint.tensor_file import TensorSpec
from quantkit.errors import QuantkitError
from quantkit.formats import foreign
from quantkit.formats.foreign import (
    ForeignWeight,
    Module,
    Modules,
    Tensors,
    pack_words,
    part,
    unpack_words,
)
from quantkit.models.joined import joined_name, joined_sets
from quantkit.schemes import GROUP_SIZES, PER_CHANNEL, Scheme
from quantkit.sizes import ceil_div

METHOD, FORMAT = "compressed-tensors", "pack-quantized"
CODES, SCALE, ZERO, SHAPE = "weight_packed", "weight_scale", "weight_zero_point", "weight_shape"
_INDICES = (torch.int32, torch.int64)
_EXPERTS = "experts"
_TABLE, _ODD_HEAD = "an embedding", "a head whose vocabulary is no multiple of 8"
_FLIPPED = "Negative int4 scales were made positive, which took zero points."
_SIGNED = (
    "Some int4 scales stay negative, as a runtime would read no zero points there. Do not serve "
    "them with VLLM_MARLIN_INPUT_DTYPE=int8, or else quantize with absmax."
)
_TABLES = (
    "For packed embeddings, vLLM needs a model whose code there quantizes them, and transformers "
    "needs one scheme throughout and CompressedTensorsConfig(dequantize=True)."
)
# Layers that some runtime reads wrongly or not at all if they have zero points.
_NO_ZERO_POINTS = {
    _EXPERTS: "transformers",
    _TABLE: "vLLM",
    _ODD_HEAD: "vLLM",
    "kv_b_proj": "SGLang",
}


def read(tensors: Tensors, config: Mapping[str, Any], modules: Modules) -> Iterator[ForeignWeight]:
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
        yield _read_layer(tensors, module, _group_of(module, modules[module], groups)["weights"])


def _group_of(module: str, built: Module, groups: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
    """A target that is the module's name wins over a pattern, and that over a class's name."""

    def rank(target: str) -> int:
        if target.startswith("re:"):
            return 2 * any(re.match(target[3:], name) for name in (module, built.name))
        return 3 if target in (module, built.name) else target == built.kind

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


def plan_export(
    entries: Sequence[Entry], has_negative_scales: Callable[[PackedEntry], bool]
) -> tuple[list[Entry], list[str]]:
    """Our entries under the schemes that they are exported in, and what to tell the user.

    vLLM 0.25 reads negative int4 scales as unsigned where Marlin runs with int8 activations. int8
    never takes that path, and with zero points it would lose Marlin altogether.
    """
    packed = list(filter(is_packed, entries))
    if faults := [f"{entry.name} ({why})" for entry in packed if (why := _obstacle(entry))]:
        raise QuantkitError(
            f"compressed-tensors cannot express {len(faults)} tensors, such as {faults[0]}; "
            "quantize the original with those kept dense by --set, or convert --to dense"
        )
    _check_joined(entries)
    int4 = (entry for entry in packed if entry.packing.scheme.bits == 4)
    negative = {_needs_symmetry(entry) for entry in int4 if has_negative_scales(entry)}
    # transformers reads packed embeddings only on a path that knows no zero points.
    has_tables = any(_needs_symmetry(entry) == _TABLE for entry in packed)
    flips = "" in negative and not has_tables
    notes = [_FLIPPED] * flips + [_TABLES] * has_tables
    notes += [_SIGNED] if negative - {""} or (negative and has_tables) else []
    asymmetric = {_needs_symmetry(entry) for entry in packed if entry.packing.scheme.zero_point}
    notes += [
        f"{runtime} reads no zero points for {kind}; quantize without --zero-point to use it."
        for kind, runtime in _NO_ZERO_POINTS.items()
        if kind in asymmetric
    ]
    expert_width = math.gcd(*(entry.shape[1] for entry in packed if entry.role == _EXPERTS))
    return [_as_exported(e, flips, expert_width) if is_packed(e) else e for e in entries], notes


def _obstacle(entry: PackedEntry) -> str:
    if METHOD not in entry.packing.scheme.held_by:
        return f"it has no type for {entry.packing.scheme.format}"
    if entry.packing.transposed or len(entry.shape) != 2 or not entry.name.endswith(".weight"):
        return "not the weight of an nn.Linear"
    if entry.packing.ordered:
        return "it has an activation order"
    if entry.packing.scheme.groups(entry.shape[1]) > 1 and entry.shape[1] % 32:
        return f"its {entry.shape[1]} inputs make no whole groups"
    return ""


def _check_joined(entries: Sequence[Entry]) -> None:
    schemes = {e.name: e.packing.scheme.name if e.packing else "dense" for e in entries}
    experts = [entry.name for entry in entries if entry.role == _EXPERTS and len(entry.shape) == 2]
    if len({schemes[name] for name in experts}) > 1:
        raise QuantkitError(
            f"runtimes take one scheme for all experts, such as {experts[0]}; "
            "quantize with one, as in --set '*.experts.*=int4'"
        )
    for names in joined_sets(schemes).values():
        if len({schemes[name] for name in names}) > 1:
            listed = ", ".join(f"{name} ({schemes[name]})" for name in names)
            raise QuantkitError(
                f"runtimes run {listed} as one matmul, with one scheme; give them one with --set"
            )


def _needs_symmetry(entry: Entry) -> str:
    """A key of `_NO_ZERO_POINTS`, or nothing."""
    if entry.role in ("embedding", "position table"):
        return _TABLE
    if entry.role == "head" and entry.shape[0] % 8:
        return _ODD_HEAD
    if entry.name.endswith(".kv_b_proj.weight"):
        return "kv_b_proj"
    return _EXPERTS if entry.role == _EXPERTS else ""


def _as_exported(entry: PackedEntry, flips: bool, expert_width: int) -> Entry:
    """All int4 layers gain zero points together, since runtimes join layers of one scheme only."""
    scheme, k = entry.packing.scheme, entry.shape[1]
    size = PER_CHANNEL
    if scheme.group_size != PER_CHANNEL and k % 32 == 0:  # no last group may be short
        size = math.gcd(scheme.group_size, expert_width if entry.role == _EXPERTS else k)
    if size not in GROUP_SIZES or (size == PER_CHANNEL and scheme.groups(k) > 1):
        raise QuantkitError(f"no group size fits all experts, such as {entry.name}; use int8")
    zero_point = scheme.zero_point or (flips and scheme.bits == 4 and not _needs_symmetry(entry))
    return replace(entry, packing=replace(entry.packing, scheme=type(scheme)(size, zero_point)))


def quantization_config(entries: Sequence[Entry], modules: Modules) -> dict[str, Any]:
    """The experts' scheme, or else the commonest, targets every Linear: runtimes look there.

    Other layers go under each name that a reader may know them by: transformers has the module's,
    vLLM maps the one on disk, and SGLang has that of the joined layer.
    """
    packed = {entry.name.removesuffix(".weight"): entry for entry in filter(is_packed, entries)}

    def names(module: str) -> list[str]:
        own = [module, modules[module].name]
        return [*own, *(joined_name(f"{name}.weight").removesuffix(".weight") for name in own)]

    def schemes(*roles: str) -> list[Scheme]:
        return [entry.packing.scheme for entry in packed.values() if entry.role in roles]

    # transformers takes the first group for the experts. Some of vLLM's embeddings have no name.
    common = Counter(schemes(_EXPERTS) or schemes("linear")).most_common(1)
    targets = {scheme: ["Linear"] for scheme, _ in common}
    for scheme in schemes("embedding")[:1]:
        targets.setdefault(scheme, []).append("Embedding")
    for module, entry in packed.items():
        # vLLM's head is no Linear, so it finds a scheme for it only by name.
        if entry.role not in ("linear", _EXPERTS) or entry.packing.scheme != common[0][0]:
            targets.setdefault(entry.packing.scheme, []).extend(names(module))
    others = {e.name.removesuffix(".weight") for e in entries if len(e.shape) != 2}
    ignore = [name for m in modules if m not in packed and m not in others for name in names(m)]
    stacks = [e.name for e in entries if e.role == _EXPERTS and not e.packing and len(e.shape) == 3]
    owners = [key.removesuffix(".weight").rpartition(".")[0] for key in stacks]
    ignore += [name for owner in owners for name in (owner, f"re:{re.escape(owner)}\\..*")]
    return {
        "quant_method": METHOD,
        "format": FORMAT,
        "quantization_status": "compressed",
        "config_groups": {f"group_{n}": _group(*pair) for n, pair in enumerate(targets.items())},
        "ignore": list(dict.fromkeys(ignore)),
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
    return {"targets": list(dict.fromkeys(targets)), "weights": weights, "format": FORMAT}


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


def write_layer(checkpoint: Checkpoint, name: str, entry: PackedEntry, file: Tensors) -> None:
    """Write the checkpoint's tensor `name` as the exported `entry`."""
    scheme, k, prefix = entry.packing.scheme, entry.shape[1], entry.name.removesuffix("weight")
    top, width = (1 << scheme.bits) - 1, scheme.group_width(k)
    file[prefix + SHAPE].write(0, torch.tensor(entry.shape))
    for block, weight in foreign.our_blocks(checkpoint, name):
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
        for suffix, data in parts.items():
            row = block.start * scheme.bits // 32 if suffix == ZERO else block.start
            file[prefix + suffix].write(row * data.shape[1], data)
