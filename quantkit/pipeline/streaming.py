"""Quantize a checkpoint from disk to disk: plan it, stage it, share the work and publish it."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import torch

from quantkit import __version__
from quantkit.checkpoint import manifest
from quantkit.checkpoint.journal import Journal
from quantkit.checkpoint.manifest import Entry
from quantkit.checkpoint.sources.hub import Location, as_path
from quantkit.checkpoint.sources.source import Source, open_source
from quantkit.checkpoint.staging import check_output, staged
from quantkit.checkpoint.summary import Summary, summarize
from quantkit.checkpoint.writer import finish_checkpoint, split_into_shards
from quantkit.devices import choose_device
from quantkit.errors import QuantkitError
from quantkit.methods.rounding import CALIBRATED
from quantkit.pipeline.model_card import CARD, model_card
from quantkit.pipeline.opening import as_model
from quantkit.pipeline.plan import Recipe, check_ties, pinned_names, plan
from quantkit.pipeline.ranks import TEAM, Team
from quantkit.pipeline.writing import Calibrated, write_entries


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
    adapter: Location | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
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
    calibration = None if calibration is None else as_path(calibration)
    _check_calibration(method, calibration, target_size, team)
    place = team.place(choose_device(device))
    check_output(Path(output), [Path(source)], overwrite)  # before a download, not after it
    opened = open_source(source, revision, subfolder, headers_only=dry_run and target_size is None)
    trusted = opened.path if trust_remote_code else None
    opened = as_model(opened, adapter, trusted)
    check_output(Path(output), opened.files, overwrite)

    from quantkit.hf.architecture import checkpoint_roles  # slow to import: bad input fails first

    specs = {name: tensor.spec for name, tensor in opened.tensors.items()}
    roles, notes = checkpoint_roles(opened.config, opened.shapes, trusted)
    entries = [entry for entry in plan(specs, roles, recipe) if entry.name not in opened.copies]
    opened = replace(opened, tensors={entry.name: opened.tensors[entry.name] for entry in entries})
    if target_size is not None:
        from quantkit.calibration.budget import fit_to_size

        pinned = pinned_names(specs, roles, recipe)
        entries = fit_to_size(opened, entries, target_size, calibration, place, progress, pinned)
        check_ties(entries, roles)
    notes = [*opened.notes, *notes]
    if dry_run:
        return summarize(output, entries, [*notes, "This was a dry run: nothing was written."])
    if team.rank:
        _follow(team, opened, entries, place)
    else:
        files = {"--calibration": calibration, "--adapter": adapter}
        options = {"--target-size": target_size, "--revision": revision, "--subfolder": subfolder}
        options |= {flag: Path(file).name for flag, file in files.items() if file}
        card = model_card(opened, entries, recipe, options)
        entries, reused = _lead(
            team, opened, entries, card, Path(output), calibration, place, overwrite, progress
        )
        notes += [f"Resumed: {reused} tensors came from an earlier run."] if reused else []
    team.meet()
    return summarize(output, entries, notes)


def _check_calibration(
    method: str, calibration: Location | None, target_size: int | str | None, team: Team
) -> None:
    calibrates = method == CALIBRATED or target_size is not None
    if calibration is not None and not calibrates:
        raise QuantkitError(f"{method} uses no calibration text; pass --method gptq, or drop it")
    if calibration is not None and not Path(calibration).is_file():
        raise QuantkitError(
            f"there is no calibration file {str(calibration)!r}; name a file on disk"
        )
    if calibrates and team.size > 1:
        raise QuantkitError(
            "gptq and --target-size go through the layers in order, which ranks cannot share; "
            "run them without torchrun"
        )


def _lead(
    team: Team,
    source: Source,
    entries: list[Entry],
    card: str,
    output: Path,
    calibration: Location | None,
    device: torch.device,
    overwrite: bool,
    progress: bool,
) -> tuple[list[Entry], int]:
    """The entries as written, and how many of this rank's were left by an earlier run."""
    job, stamps = _describe(entries, source, device), _stamps(source.weight_files)
    text = calibration and manifest.file_checksum(Path(calibration))
    # A copy can keep a file's mtime, but never its ctime.
    changes = [path.stat().st_ctime_ns for path in sorted(source.weight_files)]
    sides = [manifest.file_checksum(path) for path in source.side_files.values()]
    key = manifest.text_checksum(json.dumps([job, stamps, changes, sides, text]))
    nbytes = sum(entry.nbytes for entry in entries)
    with staged(output, source.files, overwrite, nbytes, key) as folder:
        calibrated: Calibrated = {}
        if any(entry.packing and entry.packing.method == CALIBRATED for entry in entries):
            from quantkit.calibration.driver import calibrate

            (scratch := folder.with_name("scratch")).mkdir(exist_ok=True)
            calibrated = calibrate(source, entries, calibration, device, scratch, progress)
            names = set(calibrated)
            entries = [entry if entry.name in names else _rounded(entry) for entry in entries]
        shards = split_into_shards(entries)
        journal = Journal(folder, shards, team.rank)
        team.meet(json.dumps([job, str(folder)]))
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


def _follow(team: Team, source: Source, entries: list[Entry], device: torch.device) -> None:
    job, folder = json.loads(team.meet()[0])
    if job != _describe(entries, source, device):
        raise QuantkitError(
            f"rank {team.rank} has another source, options, version or kind of device than "
            "rank 0; start every rank alike"
        )
    if not Path(folder).is_dir():
        raise QuantkitError(
            f"rank {team.rank} cannot see {folder}; put the output on a shared file system"
        )
    journal = Journal(Path(folder), split_into_shards(entries), team.rank)
    write_entries(journal, team.share(entries), source, {}, device, progress=False)
    team.meet()


def _describe(entries: list[Entry], source: Source, device: torch.device) -> str:
    """All that decides the output's bytes, but for the source's values."""
    parts = [__version__, manifest.encode_manifest(entries), source.config, device.type]
    return manifest.text_checksum(json.dumps(parts))


def _stamps(files: Iterable[Path]) -> list[tuple[str, int, int]]:
    return [(str(p.resolve()), p.stat().st_size, p.stat().st_mtime_ns) for p in sorted(files)]


def _rounded(entry: Entry) -> Entry:
    if entry.packing is None:
        return entry
    return replace(entry, packing=replace(entry.packing, method="rtn"))
