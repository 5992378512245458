"""Quantize a checkpoint from disk to disk: plan it, stage it, share the work and publish it."""

import json
import sys
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

from quantkit import __version__
from quantkit.checkpoint import manifest
from quantkit.checkpoint.files import CARD, as_path
from quantkit.checkpoint.journal import Journal
from quantkit.checkpoint.pipeline import Pipeline
from quantkit.checkpoint.side_files import SideFiles
from quantkit.checkpoint.sources.source import open_source
from quantkit.checkpoint.staging import check_output, scratch_folder, staged
from quantkit.checkpoint.summary import Summary, summarize
from quantkit.checkpoint.writer import finish_checkpoint, split_into_shards
from quantkit.devices import choose_device
from quantkit.errors import QuantkitError
from quantkit.formats.conversion import exports_possible
from quantkit.models.opening import as_model
from quantkit.models.skeleton import checkpoint_roles
from quantkit.quality import Quality
from quantkit.quantization.budget import Budget
from quantkit.quantization.calibrating import CalibrationJob
from quantkit.quantization.model_card import flags, model_card
from quantkit.quantization.options import Options
from quantkit.quantization.pipelines import quantize_pipeline
from quantkit.quantization.plan import check_ties, pinned_names, plan
from quantkit.quantization.writing import write_entries
from quantkit.running.ranks import RANKS
from quantkit.running.weights import Weights
from quantkit.signature import takes


@takes(Options)
def quantize_checkpoint(options: Options) -> Summary:
    """Quantize a model folder, a weights file or a Hugging Face id into the folder `output`.

    The output appears whole or not at all, and the same call resumes a run that was killed.
    """
    # This comes before any download.
    check_output(Path(options.output), [Path(options.source)], options.overwrite)
    if not options.subfolder and (pipeline := Pipeline.at(options.source, options.revision)):
        return quantize_pipeline(pipeline, options, lambda one: _Quantization(one).run())
    return _Quantization(options).run()


class _Quantization:
    """Making one opens the source and plans. `entries` is the plan, and at the end the result."""

    def __init__(self, options: Options) -> None:
        self.options, self.output, self.ranks = options, Path(options.output), RANKS.get()
        self.device = self.ranks.place(choose_device(options.device))
        self.calibration = replace(
            base := options.calibration_on(self.device),
            data=None if options.calibration is None else as_path(options.calibration),
            tokens=options.calibration_tokens,
            progress=options.progress,
            ranks=self.ranks,
            is_required=base.is_required or options.calibration is not None,
        )
        opened = open_source(
            options.source,
            options.revision,
            options.subfolder,
            headers_only=options.dry_run and not options.has_budget,
            include=options.include or (),
        )
        source = as_model(opened, options.adapter, options.trust_remote_code)
        check_output(self.output, source.files, options.overwrite)

        specs = {name: tensor.spec for name, tensor in source.tensors.items()}
        roles, notes = checkpoint_roles(source.skeleton, source.config, source.shapes)
        self.notes = self.calibration.notes
        self.notes += [*source.notes, *notes]
        self.entries = [e for e in plan(specs, roles, options) if e.name not in source.copies]
        self.source = replace(
            source, tensors={e.name: source.tensors[e.name] for e in self.entries}
        )
        if len({*self.ranks.gather(self._describe())}) > 1:
            raise QuantkitError(
                "the ranks differ in source, options, version or kind of device; "
                "start every rank alike"
            )
        self.roles, self.budget = roles, None
        self.weights = partial(
            Weights.of_source,
            self.source,
            self.device,
            trusted=options.trust_remote_code,
        )
        if options.has_budget:
            self.budget = Budget(
                self.source, self.entries, pinned_names(specs, roles, options), options, self.device
            )
        self.quality: Quality | None = None

    def run(self) -> Summary:
        if self.options.dry_run:
            with scratch_folder() as scratch:
                job = self._plan(scratch)
                self.notes += [*job.exceptions, *job.estimate()]
            self.notes.append("This was a dry run: nothing was written.")
        else:
            self._follow() if self.ranks.rank else self._lead()
            self.ranks.gather(None)
        quality, source = self.quality, self.source
        self.notes += [quality.sentence()] if quality else []
        exports = exports_possible(self.entries, source.config, source.skeleton)
        summary = summarize(self.options.output, self.entries, dict.fromkeys(self.notes), exports)
        return replace(summary, quality=quality, grade=quality.grade() if quality else None)

    def _lead(self) -> None:
        source, options, device = self.source, self.options, self.device
        stamps = _stamps(source.weight_files)
        nbytes = self.budget.most_bytes if self.budget else sum(e.nbytes for e in self.entries)
        with staged(self.output, source.files, options.overwrite, nbytes, self._key()) as folder:
            (scratch := folder.with_name("scratch")).mkdir(exist_ok=True)
            job = self._calibrate(scratch)
            self.quality = job.measure()
            shards = split_into_shards(self.entries)
            journal = Journal(folder, shards, self.ranks.rank)
            self.ranks.gather(folder)
            mine = self.ranks.share(self.entries)
            if reused := write_entries(
                journal, mine, source, job.results, device, options.progress
            ):
                self.notes.append(f"Resumed: {reused} tensors came from an earlier run.")
            self.ranks.gather(None)
            # Reading back the others' work also catches a write that the file system lost.
            names = {entry.name for entry in mine}
            theirs = [entry for entry in self.entries if entry.name not in names]
            write_entries(journal, theirs, source, job.results, device, progress=False)
            if _stamps(source.weight_files) != stamps:
                raise QuantkitError(f"{source.path} changed while it was being read; run again")
            journal.finish()
            merged = {"quantization_config": {"merged": "lora"}} if source.is_merged else {}
            loss = self.quality.sentence() if self.quality else ""
            sides: SideFiles = {
                **source.side_files,
                CARD: model_card(source, self.entries, options, loss),
            }
            finish_checkpoint(folder, shards, source.config | merged, sides)

    def _follow(self) -> None:
        with scratch_folder() as scratch:
            calibrated = set(self._calibrate(scratch).results)  # rank 0 has those, and writes them
        if not (folder := self.ranks.gather(Path())[0]).is_dir():
            raise QuantkitError(
                f"rank {self.ranks.rank} cannot see {folder}; "
                "put the output on a shared file system"
            )
        journal = Journal(folder, split_into_shards(self.entries), self.ranks.rank)
        mine = [entry for entry in self.ranks.share(self.entries) if entry.name not in calibrated]
        write_entries(journal, mine, self.source, {}, self.device, progress=False)
        self.ranks.gather(None)

    def _plan(self, scratch: Path) -> CalibrationJob:
        """Settle each weight's scheme, and its method as far as that is known without running."""
        if self.budget:
            self.entries = self.budget.spend(self.calibration, scratch)
            check_ties(self.entries, self.roles)
        job = CalibrationJob(self.entries, self.options, self.weights, self.calibration, scratch)
        self.entries = job.entries
        return job

    def _calibrate(self, scratch: Path) -> CalibrationJob:
        job = self._plan(scratch)
        if self.options.progress and not self.ranks.rank:
            for line in job.estimate():
                print(line, file=sys.stderr)
        job.run()
        self.entries = job.entries
        self.notes += job.exceptions
        return job

    def _describe(self) -> str:
        """All that decides the output's bytes, but for the values of the source and the data."""
        plan = manifest.encode_manifest(self.entries)
        options = [*flags(self.options, True)]
        parts = [__version__, plan, options, self.source.config, self.device.type]
        return manifest.text_checksum(json.dumps(parts))

    def _key(self) -> str:
        """It is the same for a run that may resume this one."""
        weights, data = sorted(self.source.weight_files), self.calibration.data
        small = [
            *self.source.side_files.values(),
            *([data, *sorted(data.rglob("*"))] if data else []),
        ]
        checksums = [manifest.file_checksum(path) for path in small if path.is_file()]
        changes = [path.stat().st_ctime_ns for path in weights]  # a copy can keep only the mtime
        parts = [self._describe(), _stamps(weights), changes, checksums]
        return manifest.text_checksum(json.dumps(parts))


def _stamps(files: Iterable[Path]) -> list[tuple[str, int, int]]:
    return [(str(p.resolve()), p.stat().st_size, p.stat().st_mtime_ns) for p in sorted(files)]
