"""Write a checkpoint of ours as other tools' safetensors, with every value kept."""

from pathlib import Path

from quantkit.checkpoint.blocks import write_block
from quantkit.checkpoint.files import side_files
from quantkit.checkpoint.manifest import Entry, is_packed
from quantkit.checkpoint.progress import progress_bar
from quantkit.checkpoint.reader import Checkpoint
from quantkit.checkpoint.staging import staged
from quantkit.checkpoint.summary import Summary, summarize
from quantkit.checkpoint.tensor_file import TensorFileWriter, TensorSpec
from quantkit.checkpoint.writer import Shard, split_into_shards, write_index, write_side_files
from quantkit.formats import compressed_tensors
from quantkit.formats.foreign import Tensors, our_blocks


def export_checkpoint(
    checkpoint: Checkpoint, to: str, output: Path, overwrite: bool, progress: bool
) -> Summary:
    config = checkpoint.config()
    config.pop("quantization_config", None)
    entries = [Entry(e.name, e.source, e.role) for e in checkpoint.entries.values()]
    notes: list[str] = []
    if to == compressed_tensors.METHOD:
        from quantkit.hf.architecture import linear_modules  # slow to import

        entries, notes = compressed_tensors.plan_export(checkpoint)
        modules = linear_modules(config, checkpoint)
        config["quantization_config"] = compressed_tensors.quantization_config(entries, *modules)
    summary, files = summarize(output, entries, notes), []
    with (
        staged(output, checkpoint.files, overwrite, summary.stored_bytes) as folder,
        progress_bar("Converting", entries, progress) as bar,
    ):
        for shard in split_into_shards(entries):
            specs = [item for e in shard.entries for item in _specs(e).items()]
            file = TensorFileWriter(folder / shard.file, specs, {})
            for entry in shard.entries:
                _write(checkpoint, entry, file.tensors)
                bar.update(entry.source.nbytes)
            file.finish({})
            files.append(Shard(shard.file, [Entry(name, spec, "") for name, spec in specs]))
        write_side_files(folder, config, side_files(checkpoint.folder))
        write_index(folder, files, {})
    return summary


def _specs(entry: Entry) -> dict[str, TensorSpec]:
    return compressed_tensors.layer_specs(entry) if is_packed(entry) else {entry.name: entry.source}


def _write(checkpoint: Checkpoint, exported: Entry, file: Tensors) -> None:
    entry = checkpoint.entries[exported.name]
    checkpoint.refuse(checkpoint.checksum_faults(entry))
    if is_packed(exported):
        compressed_tensors.write_layer(checkpoint, exported, file)
    elif entry.packing is None:
        checkpoint.copy_dense(entry, file[entry.name])
    else:
        for block, weight in our_blocks(checkpoint, entry.name):
            values = weight.dequantize(entry.source.dtype)
            write_block(file[entry.name], entry.packing.transposed, block, values)
