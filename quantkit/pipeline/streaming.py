"""Quantize a checkpoint from disk to disk, a block of channels at a time."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from quantkit.checkpoint.blocks import blocks, read_block
from quantkit.checkpoint.manifest import Entry
from quantkit.checkpoint.progress import progress_bar
from quantkit.checkpoint.source import Location, open_source
from quantkit.checkpoint.staging import check_output, staged
from quantkit.checkpoint.summary import Summary, summarize
from quantkit.checkpoint.tensor_file import StoredTensor
from quantkit.checkpoint.writer import ShardWriter, finish_checkpoint, split_into_shards
from quantkit.errors import QuantkitError
from quantkit.methods.rounding import CALIBRATED
from quantkit.pipeline.plan import Recipe, pinned_names, plan
from quantkit.pipeline.rounding import round_weight
from quantkit.settings import choose_device
from quantkit.weight import QuantizedWeight


def quantize_checkpoint(
    source: Location,
    output: Location,
    bits: int = 4,
    group_size: int | None = None,
    method: str = "rtn",
    zero_point: bool = False,
    *,
    embeddings: int | None = None,
    overrides: Mapping[str, str] | None = None,
    dtype: torch.dtype | str | None = None,
    calibration: Location | None = None,
    target_size: int | str | None = None,
    device: torch.device | str | None = None,
    dry_run: bool = False,
    overwrite: bool = False,
    progress: bool = False,
) -> Summary:
    """Quantize a model folder, a safetensors file or a Hugging Face id into the folder `output`.

    `overrides` maps glob patterns to a scheme or to "dense", and `dtype` is that of the scales.
    The output appears whole or not at all.
    """
    recipe = Recipe.of(bits, group_size, method, zero_point, embeddings, overrides, dtype)
    if calibration is not None and method != CALIBRATED and target_size is None:
        raise QuantkitError(f"{method} uses no calibration text; pass --method gptq, or drop it")
    place = choose_device(device)
    check_output(Path(output), [Path(source)], overwrite)  # before a download, not after it
    opened = open_source(source)
    check_output(Path(output), opened.files, overwrite)

    from quantkit.models.architecture import checkpoint_roles  # slow, so bad input fails first

    specs = {name: tensor.spec for name, tensor in opened.tensors.items()}
    roles, notes = checkpoint_roles(opened.config, {name: s.shape for name, s in specs.items()})
    entries = plan(specs, roles, recipe)
    if target_size is not None:
        from quantkit.pipeline.budget import fit_to_size

        pinned = pinned_names(specs, roles, recipe)
        entries = fit_to_size(opened, entries, target_size, calibration, place, progress, pinned)
    if dry_run:
        return summarize(output, entries, [*notes, "This was a dry run: nothing was written."])
    summary = summarize(output, entries, notes)
    with staged(Path(output), opened.files, overwrite, summary.stored_bytes) as folder:
        calibrated: Mapping[str, tuple[QuantizedWeight, dict[str, float]]] = {}
        if method == CALIBRATED:
            from quantkit.pipeline.calibrated import calibrate

            (scratch := folder.with_name("scratch")).mkdir()
            calibrated = calibrate(opened, entries, calibration, place, scratch, progress)
            names = set(calibrated)
            entries = [entry if entry.name in names else _rounded(entry) for entry in entries]
            summary = summarize(output, entries, notes)
        shards = split_into_shards(entries)
        with progress_bar("Quantizing", entries, progress) as bar:
            for shard in shards:
                writer = ShardWriter(folder, shard)
                for entry in shard.entries:
                    if entry.packing and entry.packing.method == CALIBRATED:
                        weight, record = calibrated[entry.name]
                        writer.write(entry, [weight], record)
                    else:
                        writer.write(entry, _pieces(entry, opened.tensors[entry.name], place))
                    bar.update(entry.source.nbytes)
                writer.finish()
        finish_checkpoint(folder, shards, opened.config, opened.side_files)
    return summary


def _rounded(entry: Entry) -> Entry:
    if entry.packing is None:
        return entry
    return replace(entry, packing=replace(entry.packing, method="rtn"))


def _pieces(
    entry: Entry, tensor: StoredTensor, device: torch.device
) -> Iterator[QuantizedWeight | Tensor]:
    if entry.packing is None:
        yield from tensor.pieces()
        return
    transposed = entry.packing.transposed
    for block in blocks(entry.shape, transposed, device):
        yield round_weight(entry, read_block(tensor, transposed, block, device))
