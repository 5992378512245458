"""Write compressed-tensors, which vLLM and SGLang serve. compressed_tensors.py has the layout."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from quantkit.checkpoint.manifest import TENSOR_SCALE, Entry, PackedEntry, is_packed
from quantkit.checkpoint.reader import Checkpoint
from quantkit.checkpoint.tensor_file import TensorSpec
from quantkit.errors import QuantkitError
from quantkit.formats import foreign, fp4
from quantkit.formats.compressed_tensors import (
    CODES,
    FORMAT,
    GLOBAL_SCALE,
    METHOD,
    SCALE,
    SHAPE,
    ZERO,
)
from quantkit.formats.foreign import (
    Modules,
    Tensors,
    pack_words,
)
from quantkit.models.joined import joined_name, joined_sets
from quantkit.schemes import GROUP_SIZES, PER_CHANNEL, Scheme
from quantkit.sizes import ceil_div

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
_BFLOAT16 = 'transformers unpacks 4-bit floats to bfloat16, so open this with dtype="bfloat16".'
# Layers that some runtime reads wrongly or not at all if they have zero points.
_NO_ZERO_POINTS = {
    _EXPERTS: "transformers",
    _TABLE: "vLLM",
    _ODD_HEAD: "vLLM",
    "kv_b_proj": "SGLang",
}


def plan_export(
    entries: Sequence[Entry], has_negative_scales: Callable[[PackedEntry], bool]
) -> tuple[list[Entry], list[str]]:
    """Our entries under the schemes that they are exported in, and what to tell the user.

    vLLM 0.25 reads negative int4 scales as unsigned where Marlin runs with int8 activations. int8
    never takes that path, and with zero points it would lose Marlin altogether.
    """
    packed = list(filter(is_packed, entries))
    if faults := [(entry.name, *found) for entry in packed if (found := _obstacle(entry))]:
        name, why, instead = min(faults, key=lambda fault: fault[2] != "dense")
        raise QuantkitError(
            f"compressed-tensors cannot express {len(faults)} tensors, such as {name} ({why}); "
            f"quantize the original with those {instead} (see --bits and --set), or "
            "convert --to dense"
        )
    _check_joined(entries)
    int4 = (entry for entry in packed if entry.packing.scheme.format == "int4")
    negative = {_needs_symmetry(entry) for entry in int4 if has_negative_scales(entry)}
    # transformers reads packed embeddings only on a path that knows no zero points.
    has_tables = any(_needs_symmetry(entry) == _TABLE for entry in packed)
    flips = "" in negative and not has_tables
    notes = [_FLIPPED] * flips + [_TABLES] * has_tables
    notes += [_SIGNED] if negative - {""} or (negative and has_tables) else []
    floats = {entry.source.dtype for entry in packed if _is_float(entry.packing.scheme)}
    notes += [_BFLOAT16] if floats - {torch.bfloat16} else []
    asymmetric = {_needs_symmetry(entry) for entry in packed if entry.packing.scheme.zero_point}
    notes += [
        f"{runtime} reads no zero points for {kind}; quantize without --zero-point to use it."
        for kind, runtime in _NO_ZERO_POINTS.items()
        if kind in asymmetric
    ]
    expert_width = math.gcd(*(entry.shape[1] for entry in packed if entry.role == _EXPERTS))
    return [_as_exported(e, flips, expert_width) if is_packed(e) else e for e in entries], notes


def _obstacle(entry: PackedEntry) -> tuple[str, str] | None:
    """Why the format cannot hold this tensor, and the schemes in which it could."""
    scheme, k = entry.packing.scheme, entry.shape[-1]
    if entry.packing.transposed or len(entry.shape) != 2 or not entry.name.endswith(".weight"):
        return "not the weight of an nn.Linear", "dense"
    instead = "int4-pc, int8 or dense" if k % 32 else "int4, int8 or dense"
    if METHOD not in scheme.held_by:
        return f"it has no type for {scheme.format}", instead
    if entry.packing.ordered:
        return "it has an activation order", instead
    if _is_float(scheme) and _needs_symmetry(entry) == _TABLE:
        return f"no runtime reads an embedding in {scheme.format}", instead
    if k % scheme.group_size if _is_float(scheme) else scheme.groups(k) > 1 and k % 32:
        return f"its {k} inputs make no whole groups", instead
    return None


def _is_float(scheme: Scheme) -> bool:
    return scheme.format in fp4.SCALE_DTYPES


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
    if _is_float(scheme):
        return entry
    size = PER_CHANNEL
    if scheme.group_size != PER_CHANNEL and k % 32 == 0:  # no last group may be short
        size = math.gcd(scheme.group_size, expert_width if entry.role == _EXPERTS else k)
    if size not in GROUP_SIZES or (size == PER_CHANNEL and scheme.groups(k) > 1):
        raise QuantkitError(f"no group size fits all experts, such as {entry.name}; use int8")
    zero_point = scheme.zero_point or (
        flips and scheme.format == "int4" and not _needs_symmetry(entry)
    )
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
    formats = {*map(_format, targets)}
    return {
        "quant_method": METHOD,
        "format": "mixed-precision" if len(formats) > 1 else formats.pop(),
        "quantization_status": "compressed",
        "config_groups": {f"group_{n}": _group(*pair) for n, pair in enumerate(targets.items())},
        "ignore": list(dict.fromkeys(ignore)),
    }


def _format(scheme: Scheme) -> str:
    return f"{scheme.format}-{FORMAT}" if _is_float(scheme) else FORMAT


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
    if _is_float(scheme):
        weights |= {"type": "float", "scale_dtype": str(fp4.SCALE_DTYPES[scheme.format])}
        weights |= {"strategy": "tensor_group"} if scheme.has_tensor_scale else {}
    return {"targets": list(dict.fromkeys(targets)), "weights": weights, "format": _format(scheme)}


def layer_specs(entry: PackedEntry) -> dict[str, TensorSpec]:
    """The tensors that stand for one packed `weight`."""
    scheme, (n, k) = entry.packing.scheme, entry.shape
    specs = {
        CODES: TensorSpec(torch.int32, (n, ceil_div(k * scheme.bits, 32))),
        SCALE: TensorSpec(entry.packing.scale_dtype, (n, scheme.groups(k))),
        SHAPE: TensorSpec(torch.int64, (2,)),
    }
    if _is_float(scheme):
        specs = {
            CODES: TensorSpec(torch.uint8, (n, k // 2)),
            SCALE: TensorSpec(fp4.SCALE_DTYPES[scheme.format], (n, scheme.groups(k))),
        }
    if scheme.has_tensor_scale:
        specs[GLOBAL_SCALE] = TensorSpec(torch.float32, (1,))
    if scheme.zero_point:
        specs[ZERO] = TensorSpec(torch.int32, (ceil_div(n * scheme.bits, 32), scheme.groups(k)))
    return {entry.name.removesuffix("weight") + name: spec for name, spec in specs.items()}


def global_scales(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """What divides each nvfp4 weight's scales. Joined layers share one, as vLLM keeps only one."""
    own = {}
    for name, entry in checkpoint.entries.items():
        if TENSOR_SCALE in entry.parts:
            ours = checkpoint.stored[name + TENSOR_SCALE].whole()
            own[name] = torch.where(ours < 0, -ours, 1 / ours).min()
    sets = joined_sets(own).values()
    return {name: torch.stack([own[n] for n in names]).min() for names in sets for name in names}


def write_layer(
    checkpoint: Checkpoint, name: str, entry: PackedEntry, file: Tensors, divisor: Tensor | None
) -> None:
    """Write the checkpoint's tensor `name` as the exported `entry`, with any global scale."""
    if _is_float(entry.packing.scheme):
        _write_floats(checkpoint, name, entry.name.removesuffix("weight"), file, divisor)
    else:
        _write_integers(checkpoint, name, entry, file)


def _write_floats(
    checkpoint: Checkpoint, name: str, prefix: str, file: Tensors, divisor: Tensor | None
) -> None:
    if divisor is not None:
        file[prefix + GLOBAL_SCALE].write(0, divisor)
    for block, weight in foreign.our_blocks(checkpoint, name):
        scales = weight.scales
        if divisor is not None:
            scales = ((values := weight.scale_values()) * divisor).to(torch.float8_e4m3fn)
            if not torch.equal(scales.float() / divisor, values):
                raise QuantkitError(
                    f"compressed-tensors cannot express {name}: no divisor that the layers of its "
                    "matmul share gives its scales exactly; quantize the original with those "
                    "layers in another scheme (see --set), or convert --to dense"
                )
        codes = pack_words(weight.codes(), 4).view(torch.uint8)
        for suffix, data in ((CODES, codes), (SCALE, scales)):
            file[prefix + suffix].write(block.start * data.shape[1], data)


def _write_integers(checkpoint: Checkpoint, name: str, entry: PackedEntry, file: Tensors) -> None:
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
