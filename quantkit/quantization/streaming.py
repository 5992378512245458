"""Quantize a checkpoint from disk to disk: plan it, stage it, share the work and publish it."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from quantkit import __version__
from quantkit.calibration.options import Calibration, Ranks
from quantkit.checkpoint import manifest
from quantkit.checkpoint.files import CARD, Location, as_path
from quantkit.checkpoint.journal import Journal
from quantkit.checkpoint.manifest import Entry
from quantkit.checkpoint.sources.source import Source, open_source
from quantkit.checkpoint.staging import check_output, scratch_folder, staged
from quantkit.checkpoint.summary import Summary, summarize
from quantkit.checkpoint.writer import finish_checkpoint, split_into_shards
from quantkit.devices import choose_device
from quantkit.display import some_of
from quantkit.errors import QuantkitError
from quantkit.formats.conversion import exports_possible
from quantkit.methods.rounding import CALIBRATED
from quantkit.models.opening import as_model
from quantkit.quantization.model_card import model_card
from quantkit.quantization.plan import Recipe, check_ties, pinned_names, plan
from quantkit.quantization.ranks import TEAM, Team
from quantkit.quantization.writing import Calibrated, write_entries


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
    calibration_tokens: int | None = None,
    target_size: int | str | None = None,
    adapter: Location | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    include: Sequence[str] | None = None,
    device: torch.device | str | None = None,
    dry_run: bool = False,
    overwrite: bool = False,
    trust_remote_code: bool = False,
    progress: bool = False,
) -> Summary:
    """Quantize a model folder, a weights file or a Hugging Face id into the folder `output`.

    `overrides` maps glob patterns to a scheme or to "dense", and `dtype` is that of the scales.
    `adapter` is a LoRA to merge into the source as it is read.
    The output appears whole or not at all, and the same call resumes a run that was killed.
    """
    recipe = Recipe.of(bits, group_size, method, zero_point, embeddings, overrides, dtype)
    team = TEAM.get() or Team()
    place, data = (
        team.place(choose_device(device)),
        None if calibration is None else as_path(calibration),
    )
    ranks = Ranks(team.rank, team.size)
    calibrating = Calibration(place, data, calibration_tokens, trust_remote_code, progress, ranks)
    _check_calibration(calibrating, method, method == CALIBRATED or target_size is not None)
    check_output(Path(output), [Path(source)], overwrite)  # before a download, not after it
    headers_only = dry_run and target_size is None
    opened = open_source(
        source, revision, subfolder, headers_only=headers_only, include=include or ()
    )
    trusted = opened.path if trust_remote_code else None
    opened = as_model(opened, adapter, trusted)
    check_output(Path(output), opened.files, overwrite)

    from quantkit.models.architecture import (
        checkpoint_roles,  # slow to import: bad input fails first
    )

    specs = {name: tensor.spec for name, tensor in opened.tensors.items()}
    roles, notes = checkpoint_roles(opened.config, opened.shapes, trusted)
    entries = [entry for entry in plan(specs, roles, recipe) if entry.name not in opened.copies]
    opened = replace(opened, tensors={entry.name: opened.tensors[entry.name] for entry in entries})
    options: dict[str, object] = {  # the card shows no name of the user's own
        "--target-size": target_size,
        "--revision": revision,
        "--subfolder": subfolder and (subfolder if opened.repo else "SUBFOLDER"),
        "--calibration": calibration and "CALIBRATION",
        "--adapter": adapter and "ADAPTER",
    }
    options["--calibration-tokens"] = calibration_tokens
    if len(set(team.meet(json.dumps([_describe(entries, opened, place), options])))) > 1:
        raise QuantkitError(
            "the ranks differ in source, options, version or kind of device; start every rank alike"
        )
    if target_size is not None:
        from quantkit.calibration.budget import fit_to_size

        # The model card at its longest, so that the smallest size does not depend on the target.
        longest = replace(recipe, method=CALIBRATED), options | {"--target-size": "0" * 40}
        pinned = pinned_names(specs, roles, recipe)
        entries = fit_to_size(
            opened,
            entries,
            target_size,
            calibrating,
            pinned,
            lambda e: model_card(opened, e, *longest),
        )
        check_ties(entries, roles)
    notes, exports = [*opened.notes, *notes], exports_possible(entries, opened.config)
    if dry_run:
        notes.append("This was a dry run: nothing was written.")
        return summarize(output, entries, notes, exports)
    planned = entries
    if team.rank:
        entries = _follow(team, opened, entries, calibrating)
    else:
        card = model_card(opened, entries, recipe, options)
        entries, reused = _lead(team, opened, entries, card, Path(output), calibrating, overwrite)
        notes += [f"Resumed: {reused} tensors came from an earlier run."] if reused else []
    if plain := [now.name for now, then in zip(entries, planned, strict=True) if now != then]:
        notes.append(f"Calibration did not reach {some_of(plain, 3)}, so they were rounded by rtn.")
    team.meet()
    return summarize(output, entries, notes, exports)


def _check_calibration(options: Calibration, method: str, calibrates: bool) -> None:
    data, tokens = options.data, options.tokens
    if (data is not None or tokens is not None) and not calibrates:
        raise QuantkitError(f"{method} uses no calibration text; pass --method gptq, or drop it")
    if data is not None and not (data.is_file() or data.is_dir()):
        raise QuantkitError(f"there is no calibration file {str(data)!r}; name a file or a folder")
    if tokens is not None and (type(tokens) is not int or not 512 <= tokens <= 1 << 24):
        raise QuantkitError(f"--calibration-tokens must be from 512 to {1 << 24}, not {tokens!r}")


def _lead(
    team: Team,
    source: Source,
    entries: list[Entry],
    card: str,
    output: Path,
    options: Calibration,
    overwrite: bool,
) -> tuple[list[Entry], int]:
    """The entries as written, and how many of this rank's were left by an earlier run."""
    device, progress = options.device, options.progress
    job, stamps = _describe(entries, source, device), _stamps(source.weight_files)
    data = [options.data, *sorted(options.data.rglob("*"))] if options.data else []
    text = [options.tokens, *(manifest.file_checksum(path) for path in data if path.is_file())]
    # A copy can keep a file's mtime, but never its ctime.
    changes = [path.stat().st_ctime_ns for path in sorted(source.weight_files)]
    sides = [manifest.file_checksum(path) for path in source.side_files.values()]
    key = manifest.text_checksum(json.dumps([job, stamps, changes, sides, text]))
    nbytes = sum(entry.nbytes for entry in entries)
    with staged(output, source.files, overwrite, nbytes, key) as folder:
        entries, calibrated = _calibrate(source, entries, options, folder.with_name("scratch"))
        shards = split_into_shards(entries)
        journal = Journal(folder, shards, team.rank)
        team.meet(str(folder))
        mine = team.share(entries)
        reused = write_entries(journal, mine, source, calibrated, device, progress)
        team.meet()
        # Reading back the others' work also catches a file system that lost one of their writes.
        names = {entry.name for entry in mine}
        theirs = [entry for entry in entries if entry.name not in names]
        write_entries(journal, theirs, source, calibrated, device, progress=False)
        if _stamps(source.weight_files) != stamps:
            raise QuantkitError(f"{source.path} changed while it was being read; run again")
        journal.finish()
        merged = {"quantization_config": {"merged": "lora"}} if source.is_merged else {}
        finish_checkpoint(folder, shards, source.config | merged, {**source.side_files, CARD: card})
    return entries, reused


def _follow(team: Team, source: Source, entries: list[Entry], options: Calibration) -> list[Entry]:
    with scratch_folder() as scratch:
        entries, calibrated = _calibrate(source, entries, options, scratch)
    folder = team.meet()[0]
    if not Path(folder).is_dir():
        raise QuantkitError(
            f"rank {team.rank} cannot see {folder}; put the output on a shared file system"
        )
    journal = Journal(Path(folder), split_into_shards(entries), team.rank)
    names = set(calibrated)  # rank 0 has those, and writes them
    mine = [entry for entry in team.share(entries) if entry.name not in names]
    write_entries(journal, mine, source, {}, options.device, progress=False)
    team.meet()
    return entries


def _calibrate(
    source: Source, entries: list[Entry], options: Calibration, scratch: Path
) -> tuple[list[Entry], Calibrated]:
    """The plan with rtn for what calibration did not reach, and the weights that it did."""
    if not any(entry.packing and entry.packing.method == CALIBRATED for entry in entries):
        return entries, {}
    from quantkit.calibration.driver import calibrate

    scratch.mkdir(exist_ok=True)
    names = set(calibrated := calibrate(source, entries, options, scratch))
    return [entry if entry.name in names else _rounded(entry) for entry in entries], calibrated


def _describe(entries: list[Entry], source: Source, device: torch.device) -> str:
    """All that decides the output's bytes, but for the source's values."""
    parts = [__version__, manifest.encode_manifest(entries), source.config, device.type]
    return manifest.text_checksum(json.dumps(parts))


def _stamps(files: Iterable[Path]) -> list[tuple[str, int, int]]:
    return [(str(p.resolve()), p.stat().st_size, p.stat().st_mtime_ns) for p in sorted(files)]


def _rounded(entry: Entry) -> Entry:
    if entry.packing is None or entry.packing.method != CALIBRATED:
        return entry
    return replace(entry, packing=replace(entry.packing, method="rtn"))
