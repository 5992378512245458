"""Quantize a checkpoint from disk to disk: plan it, stage it, share the work and publish it."""

import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from quantkit import __version__
from quantkit.calibration.budget import fit_to_size
from quantkit.calibration.driver import calibrate
from quantkit.calibration.options import Calibration
from quantkit.checkpoint import manifest
from quantkit.checkpoint.files import CARD, as_path
from quantkit.checkpoint.journal import Journal
from quantkit.checkpoint.side_files import SideFiles
from quantkit.checkpoint.sources.source import open_source
from quantkit.checkpoint.staging import check_output, scratch_folder, staged
from quantkit.checkpoint.summary import Summary, summarize
from quantkit.checkpoint.writer import finish_checkpoint, split_into_shards
from quantkit.devices import choose_device
from quantkit.display import some_of
from quantkit.errors import QuantkitError
from quantkit.formats.conversion import exports_possible
from quantkit.methods.rounding import CALIBRATED
from quantkit.models.opening import as_model
from quantkit.models.skeleton import checkpoint_roles
from quantkit.quantization.model_card import flags, model_card
from quantkit.quantization.options import Options
from quantkit.quantization.plan import check_ties, pinned_names, plan
from quantkit.quantization.writing import Calibrated, write_entries
from quantkit.running.ranks import RANKS
from quantkit.signature import takes


@takes(Options)
def quantize_checkpoint(options: Options) -> Summary:
    """Quantize a model folder, a weights file or a Hugging Face id into the folder `output`.

    The output appears whole or not at all, and the same call resumes a run that was killed.
    """
    return _Quantization(options).run()


class _Quantization:
    """Making one opens the source and plans. `entries` is the plan, and at the end the result."""

    def __init__(self, options: Options) -> None:
        self.options, self.output, self.ranks = options, Path(options.output), RANKS.get()
        self.device = self.ranks.place(choose_device(options.device))
        self.calibration = Calibration(
            self.device,
            None if options.calibration is None else as_path(options.calibration),
            options.calibration_tokens,
            options.trust_remote_code,
            options.progress,
            self.ranks,
        )
        check_output(self.output, [Path(options.source)], options.overwrite)  # before a download
        opened = open_source(
            options.source,
            options.revision,
            options.subfolder,
            headers_only=options.dry_run and options.target_size is None,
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
        if len({*self.ranks.gather((self._describe(), *flags(options, True)))}) > 1:
            raise QuantkitError(
                "the ranks differ in source, options, version or kind of device; "
                "start every rank alike"
            )
        if (budget := options.budget_bytes) is not None:
            self._fit_to_size(budget, pinned_names(specs, roles, options))
            check_ties(self.entries, roles)

    def _fit_to_size(self, budget: int, pinned: set[str]) -> None:
        # The model card at its longest, so that the smallest size does not depend on the target.
        longest = replace(
            self.options, method=CALIBRATED, target_size="0" * 18 + "." + "0" * 18 + "GiB"
        )
        self.entries = fit_to_size(
            self.source,
            self.entries,
            budget,
            self.calibration,
            pinned,
            lambda entries: model_card(self.source, entries, longest),
        )

    def run(self) -> Summary:
        exports = exports_possible(self.entries, self.source.config, self.source.skeleton)
        if self.options.dry_run:
            self.notes.append("This was a dry run: nothing was written.")
        else:
            self._follow() if self.ranks.rank else self._lead()
            self.ranks.gather(None)
        return summarize(
            self.options.output, self.entries, list(dict.fromkeys(self.notes)), exports
        )

    def _lead(self) -> None:
        source, options, device = self.source, self.options, self.device
        card, stamps = model_card(source, self.entries, options), _stamps(source.weight_files)
        nbytes = sum(entry.nbytes for entry in self.entries)
        with staged(self.output, source.files, options.overwrite, nbytes, self._key()) as folder:
            calibrated = self._calibrate(folder.with_name("scratch"))
            shards = split_into_shards(self.entries)
            journal = Journal(folder, shards, self.ranks.rank)
            self.ranks.gather(folder)
            mine = self.ranks.share(self.entries)
            if reused := write_entries(journal, mine, source, calibrated, device, options.progress):
                self.notes.append(f"Resumed: {reused} tensors came from an earlier run.")
            self.ranks.gather(None)
            # Reading back the others' work also catches a write that the file system lost.
            names = {entry.name for entry in mine}
            theirs = [entry for entry in self.entries if entry.name not in names]
            write_entries(journal, theirs, source, calibrated, device, progress=False)
            if _stamps(source.weight_files) != stamps:
                raise QuantkitError(f"{source.path} changed while it was being read; run again")
            journal.finish()
            merged = {"quantization_config": {"merged": "lora"}} if source.is_merged else {}
            sides: SideFiles = {**source.side_files, CARD: card}
            finish_checkpoint(folder, shards, source.config | merged, sides)

    def _follow(self) -> None:
        with scratch_folder() as scratch:
            calibrated = set(self._calibrate(scratch))  # rank 0 has those, and writes them
        if not (folder := self.ranks.gather(Path())[0]).is_dir():
            raise QuantkitError(
                f"rank {self.ranks.rank} cannot see {folder}; "
                "put the output on a shared file system"
            )
        journal = Journal(folder, split_into_shards(self.entries), self.ranks.rank)
        mine = [entry for entry in self.ranks.share(self.entries) if entry.name not in calibrated]
        write_entries(journal, mine, self.source, {}, self.device, progress=False)
        self.ranks.gather(None)

    def _calibrate(self, scratch: Path) -> Calibrated:
        """The weights that calibration reaches. The plan changes to rtn for the others."""
        planned = {e.name: e.packing for e in self.entries if e.packing}
        if not (wanted := [name for name in planned if planned[name].method == CALIBRATED]):
            return {}
        scratch.mkdir(exist_ok=True)
        reached = set(calibrated := calibrate(self.source, self.entries, self.calibration, scratch))
        if plain := {n: replace(planned[n], method="rtn") for n in wanted if n not in reached}:
            self.entries = [replace(e, packing=plain.get(e.name, e.packing)) for e in self.entries]
            names = some_of(list(plain), 3)
            self.notes.append(f"Calibration did not reach {names}, so they were rounded by rtn.")
        return calibrated

    def _describe(self) -> str:
        """All that decides the output's bytes, but for the values of the source and the data."""
        plan = manifest.encode_manifest(self.entries)
        parts = [__version__, plan, self.source.config, self.device.type, self.calibration.tokens]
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
