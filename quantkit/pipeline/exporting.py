"""Write a checkpoint of ours as compressed-tensors, with every value kept."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from quantkit.checkpoint import manifest
from quantkit.checkpoint.blocks import blocks
from quantkit.checkpoint.files import side_files
from quantkit.checkpoint.manifest import Entry
from quantkit.checkpoint.progress import progress_bar
from quantkit.checkpoint.reader import Checkpoint
from quantkit.checkpoint.staging import staged
from quantkit.checkpoint.summary import Summary, summarize
from quantkit.checkpoint.tensor_file import StoredTensor, TensorFileWriter, TensorSpec
from quantkit.checkpoint.writer import Shard, split_into_shards, write_index, write_side_files
from quantkit.errors import QuantkitError
from quantkit.formats import compressed_tensors as theirs
from quantkit.formats.foreign import pack_words
from quantkit.scheme import PER_CHANNEL, Scheme

_EXPERTS = "experts"
_NOTES = {
    False: "Negative int4 scales were made positive, which took zero points.",
    True: "Experts keep their negative scales, as transformers reads no zero points for them. "
    "Do not serve them with VLLM_MARLIN_INPUT_DTYPE=int8, or else quantize with absmax.",
}


def export_checkpoint(
    checkpoint: Checkpoint, config: dict[str, Any], output: Path, overwrite: bool, progress: bool
) -> Summary:
    packed = [entry for entry in checkpoint.entries.values() if entry.packing]
    if faults := [f"{entry.name} ({why})" for entry in packed if (why := _obstacle(entry))]:
        raise QuantkitError(
            f"compressed-tensors cannot express {len(faults)} tensors, such as {faults[0]}; "
            "quantize the original with those kept dense by --set, or convert --to dense"
        )
    negative = {entry.role == _EXPERTS for entry in packed if _is_misread(checkpoint, entry)}
    entries = _as_exported(list(checkpoint.entries.values()), flips=False in negative)
    config = config | {"quantization_config": _describe(entries, config)}
    notes = [_NOTES[of_experts] for of_experts in sorted(negative)]
    summary, files = summarize(output, entries, notes), []
    with (
        staged(output, checkpoint.files, overwrite, summary.stored_bytes) as folder,
        progress_bar("Exporting", entries, progress) as bar,
    ):
        for shard in split_into_shards(entries):
            specs = [item for entry in shard.entries for item in _specs(entry).items()]
            file = TensorFileWriter(folder / shard.file, specs, {})
            for entry in shard.entries:
                checkpoint.refuse(checkpoint.checksum_faults(checkpoint.entries[entry.name]))
                if entry.packing:
                    _write_packed(checkpoint, entry, file.tensors)
                else:
                    checkpoint.copy_dense(entry, file.tensors[entry.name])
                bar.update(entry.source.nbytes)
            file.finish({})
            files.append(Shard(shard.file, [Entry(name, spec, "") for name, spec in specs]))
        write_side_files(folder, config, side_files(checkpoint.folder))
        write_index(folder, files, {})
    return summary


def _obstacle(entry: Entry) -> str:
    packing = entry.packing
    assert packing is not None
    if entry.role in ("embedding", "position table"):
        return "an embedding"
    if packing.transposed or len(entry.shape) != 2 or not entry.name.endswith(".weight"):
        return "not the weight of an nn.Linear"
    if packing.ordered:
        return "it has an activation order"
    if packing.scheme.group_size != PER_CHANNEL and entry.shape[1] % 32:
        return f"its {entry.shape[1]} inputs make no whole groups"
    return ""


def _is_misread(checkpoint: Checkpoint, entry: Entry) -> bool:
    """vLLM 0.25 reads negative int4 scales as unsigned where Marlin runs with int8 activations.

    int8 never takes that path, and with zero points it would lose Marlin altogether.
    """
    assert entry.packing is not None
    scales = checkpoint.stored[entry.name + manifest.SCALE]
    return entry.packing.scheme.bits == 4 and any((piece < 0).any() for piece in scales.pieces())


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


def _describe(entries: list[Entry], config: Mapping[str, Any]) -> dict[str, Any]:
    """The experts' scheme, or else the commonest, targets every Linear: runtimes look there."""
    from quantkit.hf.architecture import linear_modules  # slow to import

    modules, linears = linear_modules(config, [entry.name for entry in entries])
    schemes = {modules[e.name]: e.packing.scheme for e in entries if e.packing}
    experts = [e.packing.scheme for e in entries if e.packing and e.role == _EXPERTS]
    ((commonest, _),) = Counter(experts or schemes.values()).most_common(1)
    targets = {commonest: ["Linear"]}
    for module, scheme in schemes.items():
        if scheme != commonest:
            targets.setdefault(scheme, []).append(module)
    dense = [modules[e.name] for e in entries if not e.packing and len(e.shape) == 2]
    ignore = [name for name in dict.fromkeys([*linears, *dense]) if name not in schemes]
    return theirs.quantization_config(targets, ignore)


def _specs(entry: Entry) -> dict[str, TensorSpec]:
    if entry.packing is None:
        return {entry.name: entry.source}
    specs = theirs.layer_specs(entry.shape, entry.packing.scheme, entry.packing.scale_dtype)
    return {entry.name.removesuffix("weight") + name: spec for name, spec in specs.items()}


def _write_packed(checkpoint: Checkpoint, entry: Entry, file: Mapping[str, StoredTensor]) -> None:
    assert entry.packing is not None
    scheme, k, prefix = entry.packing.scheme, entry.shape[1], entry.name.removesuffix("weight")
    top, width = (1 << scheme.bits) - 1, scheme.group_width(k)
    file[prefix + theirs.SHAPE].write(0, torch.tensor(entry.shape))
    for block in blocks(entry.shape, False, torch.device("cpu")):
        weight = checkpoint.read_block(checkpoint.entries[entry.name], block)
        groups = torch.arange(0, k, width) // weight.scheme.group_width(k)
        codes, scales = weight.codes(), weight.scales[:, groups]
        parts = {}
        if scheme.zero_point:
            zeros = torch.full_like(scales, scheme.midpoint, dtype=torch.uint8)
            zeros = zeros if weight.zeros is None else weight.zeros[:, groups]
            # (code - zero) * scale = ((top - code) - (top - zero)) * -scale, exactly.
            flip = (scales < 0).to(torch.uint8) * top
            codes, scales = codes ^ flip.repeat_interleave(width, 1), scales.abs()
            parts[theirs.ZERO] = pack_words((zeros ^ flip).t(), scheme.bits).t()
        parts |= {theirs.CODES: pack_words(codes, scheme.bits), theirs.SCALE: scales}
        for name, data in parts.items():
            row = block.start * scheme.bits // 32 if name == theirs.ZERO else block.start
            file[prefix + name].write(row * data.shape[1], data)
