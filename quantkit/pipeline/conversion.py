"""Convert between our format and others."""

from pathlib import Path

import torch

from quantkit.checkpoint.blocks import blocks, write_block
from quantkit.checkpoint.files import CONFIG, side_files
from quantkit.checkpoint.manifest import Entry
from quantkit.checkpoint.progress import progress_bar
from quantkit.checkpoint.reader import Checkpoint, load_weights
from quantkit.checkpoint.sources.hub import Location
from quantkit.checkpoint.staging import staged
from quantkit.checkpoint.summary import Summary, summarize
from quantkit.checkpoint.tensor_file import StoredTensor, TensorFileWriter, read_json
from quantkit.checkpoint.writer import split_into_shards, write_index, write_side_files
from quantkit.errors import QuantkitError
from quantkit.pipeline.exporting import export_checkpoint
from quantkit.pipeline.importing import import_checkpoint

_FORMATS = "dense", "quantkit", "compressed-tensors"


def convert(
    source: Location,
    output: Location,
    to: str = "dense",
    *,
    overwrite: bool = False,
    progress: bool = False,
) -> Summary:
    """Write a checkpoint in another format, with every dequantized value kept.

    `to` is "dense" (the original's keys, shapes and dtypes) or "compressed-tensors" for one of
    ours, and "quantkit" for a GPTQ, AWQ or compressed-tensors checkpoint.
    """
    if to not in _FORMATS:
        raise QuantkitError(f"the formats to convert to are {', '.join(_FORMATS)}, not {to!r}")
    if to == "quantkit":
        return import_checkpoint(source, Path(output), overwrite, progress)
    checkpoint = load_weights(source)
    folder = checkpoint.folder
    if not (folder / CONFIG).is_file():
        checkpoint.refuse([f"{CONFIG} is missing"])
    config = read_json(folder / CONFIG)
    config.pop("quantization_config", None)
    if to == "compressed-tensors":
        return export_checkpoint(checkpoint, config, Path(output), overwrite, progress)
    dense = [Entry(e.name, e.source, e.role) for e in checkpoint.entries.values()]
    summary = summarize(output, dense)
    shards = split_into_shards(dense)
    with (
        staged(Path(output), checkpoint.files, overwrite, summary.stored_bytes) as staging,
        progress_bar("Converting", dense, progress) as bar,
    ):
        for shard in shards:
            specs = [(entry.name, entry.source) for entry in shard.entries]
            file = TensorFileWriter(staging / shard.file, specs, {})
            for name, spec in specs:
                _write_dense(checkpoint, checkpoint.entries[name], file.tensors[name])
                bar.update(spec.nbytes)
            file.finish({})
        write_side_files(staging, config, side_files(folder))
        write_index(staging, shards, {})
    return summary


def _write_dense(checkpoint: Checkpoint, entry: Entry, target: StoredTensor) -> None:
    checkpoint.refuse(checkpoint.checksum_faults(entry))
    if entry.packing is None:
        checkpoint.copy_dense(entry, target)
        return
    transposed = entry.packing.transposed
    for block in blocks(entry.shape, transposed, torch.device("cpu")):
        values = checkpoint.read_block(entry, block).dequantize(entry.source.dtype)
        write_block(target, transposed, block, values)
