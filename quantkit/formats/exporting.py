"""Write a checkpoint of ours as other tools' safetensors, with every value kept."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from quantkit.checkpoint.blocks import write_block
from quantkit.checkpoint.files import (
    CARD,
    DIFFUSERS_CLASS,
    DIFFUSERS_SINGLE,
    INDEX,
    SINGLE,
    with_setting,
)
from quantkit.checkpoint.manifest import SCALE, Entry, PackedEntry, is_packed
from quantkit.checkpoint.pipeline import Pipeline
from quantkit.checkpoint.progress import progress_bar
from quantkit.checkpoint.reader import Checkpoint, load_weights
from quantkit.checkpoint.side_files import SideFiles, left_behind, write_side_files
from quantkit.checkpoint.sources.hub import Origin
from quantkit.checkpoint.sources.source import plain_config
from quantkit.checkpoint.staging import staged
from quantkit.checkpoint.summary import Summary, joined, summarize
from quantkit.checkpoint.tensor_file import DTYPE_NAMES, TensorFileWriter, TensorSpec
from quantkit.checkpoint.writer import Shard, split_into_shards, write_index
from quantkit.errors import QuantkitError
from quantkit.formats import compressed_export
from quantkit.formats.foreign import Tensors, our_blocks
from quantkit.formats.modules import modules_of
from quantkit.models.compat import mark_initialized
from quantkit.models.skeleton import Skeleton

_HOW_TO_LOAD = re.compile(r"With quantkit installed.*?```python.*?```\n", re.DOTALL)
PROVENANCE = "exported_from_quantkit"  # in the index: what an import needs to undo the export


def side_files_of(checkpoint: Checkpoint, include: Iterable[str]) -> tuple[SideFiles, list[str]]:
    """Those that an export takes along, and a note on the rest."""
    origin = Origin(checkpoint.folder)
    sides = _without_example(origin.side_files(include))
    weights = {INDEX, *(path.name for path in checkpoint.files)}
    return sides, left_behind(origin.names(), {*sides, *weights})


def _without_example(files: Mapping[str, Path]) -> dict[str, Path | str]:
    """An export loads without quantkit."""
    if CARD not in files:
        return {**files}
    return {**files, CARD: _HOW_TO_LOAD.sub("", files[CARD].read_text("utf-8", "replace"), 1)}


def export_dense(
    checkpoint: Checkpoint, output: Path, overwrite: bool, progress: bool, include: Iterable[str]
) -> Summary:
    sides, notes = side_files_of(checkpoint, include)
    entries = [Entry(e.name, e.source, e.role) for e in checkpoint.entries.values()]
    summary, config = summarize(output, entries, notes), plain_config(checkpoint.config())
    with staged(output, checkpoint.files, overwrite, summary.stored_bytes) as folder:
        write_export(checkpoint, entries, config, sides, folder, progress)
    return summary


def export_pipeline(
    pipeline: Pipeline, output: Path, overwrite: bool, progress: bool, include: Iterable[str]
) -> Summary:
    others = _without_example(pipeline.files_but(packed := pipeline.packed(), include))
    with staged(output, [pipeline.folder], overwrite, 0) as folder:
        parts = {
            name: export_dense(
                load_weights(pipeline.folder / name), folder / name, False, progress, ()
            )
            for name in packed
        }
        pipeline.write(folder, others)
    return joined(output, parts)


def export_compressed(
    checkpoint: Checkpoint, output: Path, overwrite: bool, progress: bool, include: Iterable[str]
) -> Summary:
    def has_negative_scales(entry: PackedEntry) -> bool:
        scales = checkpoint.stored[copies.get(entry.name, entry.name) + SCALE]
        return any((piece < 0).any() for piece in scales.pieces())

    config, ours = plain_config(checkpoint.config()), dict(checkpoint.entries)
    skeleton = Skeleton.of(config)
    ties = ties_to_undo(list(ours.values()), skeleton)
    copies = {head: table for head, table in ties.items() if head not in ours}
    ours |= {head: replace(ours[table], name=head, role="head") for head, table in copies.items()}
    entries, notes = compressed_export.plan_export(list(ours.values()), has_negative_scales)
    if ties:
        config = with_setting(config, "tie_word_embeddings", False)
        notes.append("The head has its own copy of the embedding, as no reader ties packed ones.")
    modules = modules_of(skeleton, ours)
    notes += _for_transformers(entries, config, skeleton)
    config["quantization_config"] = compressed_export.quantization_config(entries, modules)
    dtypes = {
        e.name: DTYPE_NAMES[e.source.dtype]
        for e in filter(is_packed, entries)
        if e.source.dtype != e.packing.scale_dtype
    }
    provenance = {"copies": copies, "dtypes": dtypes}
    sides, left = side_files_of(checkpoint, include)
    summary = summarize(output, entries, notes + left)
    with staged(output, checkpoint.files, overwrite, summary.stored_bytes) as folder:
        write_export(checkpoint, entries, config, sides, folder, progress, provenance)
    return summary


def _for_transformers(
    entries: Sequence[Entry], config: Mapping[str, Any], skeleton: Skeleton | None
) -> list[str]:
    """Some classes reach for a layer's `weight` as they load, and a compressed one has none."""
    if not skeleton:
        return []
    if any(e.role == "experts" and not e.packing and len(e.shape) == 2 for e in entries):
        return ["vLLM and SGLang open this export, but transformers stops at its dense experts."]
    model = Skeleton.of_class(type(skeleton.model), config).model
    for target in skeleton.targets(entry.name for entry in entries if entry.packing).values():
        if isinstance(layer := model.get_submodule(target.rpartition(".")[0]), nn.Linear):
            mark_initialized(layer)
            vars(layer)["_parameters"].pop("weight", None)
    try:
        model.initialize_weights()  # type: ignore[no-untyped-call]
    except AttributeError:
        return ["transformers opens this model with CompressedTensorsConfig(dequantize=True)."]
    return []


def ties_to_undo(entries: Sequence[Entry], skeleton: Skeleton | None) -> dict[str, str]:
    """A head that is tied to a packed embedding, and that embedding."""
    tables = {e.name for e in entries if e.packing and e.role in ("embedding", "head")}
    if not tables or not skeleton:
        return {}
    ties = skeleton.ties(entry.name for entry in entries)
    if tables.isdisjoint(ties.values()):
        return {}
    if len(ties) > 1 or skeleton.model.config.is_encoder_decoder:  # T5 scales only a tied head
        raise QuantkitError(
            f"compressed-tensors cannot tie the packed {min(tables)} to other layers; "
            "quantize the original without --embeddings"
        )
    return ties


def write_export(
    checkpoint: Checkpoint,
    entries: Sequence[Entry],
    config: Mapping[str, Any],
    sides: SideFiles,
    folder: Path,
    progress: bool,
    provenance: Mapping[str, Any] | None = None,
) -> None:
    """`entries` are as exported: those that are still packed go into compressed-tensors' words."""
    files, copies = [], provenance["copies"] if provenance else {}
    prefix = DIFFUSERS_SINGLE.removesuffix(SINGLE) if DIFFUSERS_CLASS in config else ""
    divisors = compressed_export.global_scales(checkpoint) if provenance else {}
    with progress_bar("Converting", entries, progress) as bar:
        for shard in split_into_shards(entries):
            shard = replace(shard, file=prefix + shard.file)
            specs = [item for e in shard.entries for item in _specs(e).items()]
            file = TensorFileWriter(folder / shard.file, specs, {})
            for entry in shard.entries:
                name = copies.get(entry.name, entry.name)
                _write(checkpoint, name, entry, file.tensors, divisors.get(name))
                bar.update(entry.source.nbytes)
            file.finish({})
            files.append(Shard(shard.file, [Entry(name, spec, "") for name, spec in specs]))
    write_side_files(folder, config, sides)
    write_index(folder, files, {PROVENANCE: provenance} if provenance else {})
    (folder / INDEX).rename(folder / f"{prefix}{INDEX}")


def _specs(entry: Entry) -> dict[str, TensorSpec]:
    return compressed_export.layer_specs(entry) if is_packed(entry) else {entry.name: entry.source}


def _write(
    checkpoint: Checkpoint, name: str, exported: Entry, file: Tensors, divisor: Tensor | None
) -> None:
    entry = checkpoint.entries[name]
    checkpoint.refuse(checkpoint.checksum_faults(entry))
    if is_packed(exported):
        compressed_export.write_layer(checkpoint, name, exported, file, divisor)
    elif entry.packing is None:
        checkpoint.copy_dense(entry, file[entry.name])
    else:
        for block, weight in our_blocks(checkpoint, entry.name):
            values = weight.dequantize(exported.source.dtype)
            write_block(file[entry.name], entry.packing.transposed, block, values)
