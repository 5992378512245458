"""Run every check on a checkpoint, and give the verdict."""

import re
import shlex
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from quantkit.checkpoint.files import CONFIG, Location, as_path
from quantkit.checkpoint.manifest import IMPORTED, Packing, is_packed
from quantkit.checkpoint.pipeline import Pipeline
from quantkit.checkpoint.progress import progress_bar
from quantkit.checkpoint.reader import Checkpoint
from quantkit.checkpoint.sources.hub import is_local, locate
from quantkit.checkpoint.sources.source import open_source, plain_config
from quantkit.checkpoint.summary import summarize
from quantkit.checkpoint.tensor_file import same_bytes
from quantkit.checkpoint.writer import describe
from quantkit.devices import choose_device
from quantkit.display import size
from quantkit.errors import QuantkitError
from quantkit.hf.loading import load
from quantkit.models.loadable import check_loadable
from quantkit.models.opening import SourceModel, as_model
from quantkit.models.skeleton import Skeleton
from quantkit.quality import GRADES, Quality
from quantkit.quantization.options import TABLES
from quantkit.quantization.plan import DENSE_TABLE
from quantkit.schemes import Scheme
from quantkit.signature import takes
from quantkit.verification.folder import check_adapter_is_named, side_file_faults, source_faults
from quantkit.verification.kernels import kernel_faults
from quantkit.verification.layout import layout_faults
from quantkit.verification.options import Options
from quantkit.verification.page import render_page
from quantkit.verification.pipelines import verify_pipeline
from quantkit.verification.report import Report
from quantkit.verification.running import fits
from quantkit.verification.scoring import Scoring, prepare_scoring
from quantkit.verification.tensors import TensorError, compare_packed
from quantkit.weight import QuantizedWeight

_SIMILAR_SIZE = 1.25  # times the size of a checkpoint that advice may call for
# Masks and tables that older files hold, and that models now make for themselves.
_REBUILT = re.compile(r"\.(masked_bias|position_ids|inv_freq|causal_mask|(attn|attention)\.bias)$")


@takes(Options)
def verify(options: Options) -> Report:
    """Check completeness and checksums; with a source, every value; on a GPU, the kernels too.

    A damaged checkpoint gives a report whose `ok` is false. Only unusable arguments raise.
    """
    against = options.against
    of_source = against is not None and (not is_local(against) or is_local(options.checkpoint))
    ours = None if of_source else options.revision, options.subfolder if against is None else None
    folder = locate(options.checkpoint, *ours)
    options = replace(options, checkpoint=folder, revision=options.revision if of_source else None)
    if pipeline := Pipeline.at(folder):
        return verify_pipeline(pipeline, options, _verify_model)
    return _verify_model(options)


def _verify_model(options: Options) -> Report:
    run, against, max_kl = _Verification(options), options.against, options.max_kl
    scoring = None
    if options.measures and run.can_run:
        scoring = prepare_scoring([run.checkpoint], run.source, options, run.device)
    errors = run.check_tensors()
    measured = run.measure(scoring) if scoring and run.can_run else None
    if measured and scoring and options.report and errors:
        shares = scoring.loss_shares(options.progress)
        if (total := sum(shares.get(error.name, 0) for error in errors)) > 0:
            errors = [replace(e, loss_share=shares.get(e.name, 0) / total) for e in errors]
    if not measured:
        why = (
            "the checkpoint is too damaged" if options.measures else "pass --against and --quality"
        )
        run.unchecked.append(f"the model's quality, and that it runs: {why}")
    elif max_kl is not None and measured.kl is None:
        raise QuantkitError("this model predicts no choices, so it has no KL; leave out --max-kl")
    elif max_kl is not None and measured.kl is not None and measured.kl > max_kl:
        run.faults.append(f"the KL divergence is {measured.kl:.4g}, above the limit of {max_kl:g}")

    grade, advice, opened = measured.grade() if measured else None, None, run.checkpoint
    run.notes += scoring.notes if scoring else []
    if grade == GRADES[-1]:
        run.faults.append(f"the model is {grade}: little is left of the original")
    if grade in GRADES[2:] and scoring:
        given = {flag: vars(options)[flag] for flag in ("adapter", "revision", "subfolder")}
        words = [
            word for flag, value in given.items() if value for word in (f"--{flag}", str(value))
        ]
        words += _better_options(opened, options.inputs)
        advice = shlex.join(["quantkit", "quantize", str(against), "OUTPUT", *words])
    found = run.checks, run.faults, errors, measured, grade, advice, run.unchecked, run.notes
    report = Report(str(opened.folder), not run.faults, *found)
    if options.report:
        summary = summarize(opened.folder, list(opened.entries.values()))
        as_path(options.report).write_text(render_page(report, summary), encoding="utf-8")
    return report


class _Verification:
    """What has been found so far. Making one checks all but the tensors' bytes."""

    def __init__(self, options: Options) -> None:
        self.options, self.device, against = options, choose_device(options.device), options.against
        self.checkpoint = checkpoint = Checkpoint(options.checkpoint)
        self.checks, self.unchecked = ["completeness", "checksums"], list[str]()
        faults, self.notes = side_file_faults(checkpoint)
        self.faults = checkpoint.faults + faults
        self._skeleton: Skeleton | None = None
        self._config: dict[str, Any] | None = None
        if not checkpoint.faults:
            self._check_loading()
        self.can_run = not self.faults
        self.source: SourceModel | None = None
        if against is None:
            self.unchecked.append("the weights against the original's: pass --against")
        else:
            source = open_source(against, options.revision, options.subfolder)
            self._compare_with(as_model(source, options.adapter, keep=checkpoint.entries))

    def _check_loading(self) -> None:
        try:
            self._config = self.checkpoint.config()
            self._skeleton = Skeleton.of(plain_config(self._config))
            if self._skeleton:
                self.checks.append("loading")
                check_loadable(self._skeleton, self.checkpoint.entries)
                return
            self.unchecked.append(f"that it loads: {CONFIG} names no class that transformers ships")
        except QuantkitError as error:
            if not any(fault.startswith(CONFIG) for fault in self.faults):
                self.faults.append(f"load would refuse it: {error}")

    def _compare_with(self, source: SourceModel) -> None:
        checkpoint, self.source = self.checkpoint, source
        if any(e.packing and e.packing.method == IMPORTED for e in checkpoint.entries.values()):
            # Other tools rescale and cast weights, as AWQ does, so only their predictions compare.
            if not self.options.measures:
                raise QuantkitError(
                    f"{checkpoint.folder} was quantized by another tool, so no bound holds for its "
                    "weights; add --text FILE or --quality to compare the two models' predictions"
                )
            self.unchecked.append("each weight against the original's: another tool rounded them")
            return
        self.checks.append("source")
        faults = _unmatched_tensors(checkpoint, source)
        self.can_run &= not faults
        self.faults += faults
        if self._config is not None:
            check_adapter_is_named(checkpoint, source)
            faults, unchecked = source_faults(checkpoint, self._skeleton, source)
            self.faults += faults
            self.unchecked += unchecked

    def check_tensors(self) -> list[TensorError]:
        checkpoint, errors = self.checkpoint, []
        originals = self.source.tensors if self.source and "source" in self.checks else {}
        if self.device.type == "cuda":
            self.checks.append("kernels")
        else:
            self.unchecked.append("the GPU kernels: this ran on a CPU")
        with progress_bar("Verifying", checkpoint.entries.values(), self.options.progress) as bar:
            for name, entry in checkpoint.entries.items():
                damage = checkpoint.checksum_faults(entry)
                self.faults += damage
                self.can_run &= not damage
                if (original := originals.get(name)) and original.spec == entry.source:
                    if is_packed(entry):
                        error, faults = compare_packed(checkpoint, entry, original, self.device)
                        errors.append(error)
                        self.faults += faults
                    elif not same_bytes(checkpoint.stored[name], original):
                        self.faults.append(f"{name} is dense, but differs from its source")
                if is_packed(entry) and not damage:
                    self.faults += layout_faults(checkpoint, entry)
                    if "kernels" in self.checks:
                        weight = checkpoint[name]
                        assert isinstance(weight, QuantizedWeight)
                        self.faults += kernel_faults(
                            name, weight.to(self.device), self.options.compute
                        )
                bar.update(entry.source.nbytes)
        return sorted(errors, key=TensorError.rank)

    def measure(self, scoring: Scoring) -> Quality | None:
        try:
            (quality,) = scoring.measure(self.options.progress)
        except QuantkitError as error:
            if not self.faults:
                raise
            self.faults.append(f"the model could not be scored: {error}")
            return None
        self.checks.append("quality")
        if not fits(sum(entry.nbytes for entry in self.checkpoint.entries.values()), self.device):
            self.unchecked.append(f"that the loaded model runs: it does not fit on {self.device}")
            return quality
        try:
            self.faults += scoring.running_faults(
                partial(load, self.checkpoint.folder, self.device)
            )
        except torch.OutOfMemoryError:
            self.unchecked.append(f"that the loaded model runs: {self.device} ran out of memory")
            return quality
        except Exception as error:  # whatever it is, the user would meet it too
            self.faults.append(f"the loaded model does not run: {error!r}")
        self.checks.append("running")
        return quality


def _unmatched_tensors(checkpoint: Checkpoint, source: SourceModel) -> list[str]:
    faults = []
    for name, entry in checkpoint.entries.items():
        if name not in source.tensors:
            faults += [f"{name} is not in the source"] * (entry.role != "buffer")
        elif (spec := source.tensors[name].spec) != entry.source:
            faults.append(f"{name} was made from {entry.source}, but the source has {spec}")
    if not checkpoint.faults:  # else these would only repeat that a shard is lost
        absent = (n for n in source.tensors if n not in checkpoint and n not in source.copies)
        needed = (name for name in absent if not _REBUILT.search(name))
        faults += [f"{name} of the source is not in the checkpoint" for name in needed]
    return faults


def _better_options(checkpoint: Checkpoint, inputs: Location | None) -> list[str]:
    """The options that lose least at a size near the checkpoint's."""
    entries = checkpoint.entries.values()
    made, bits = describe(entries), Scheme.widths()[-1]
    if made.get("bits") == bits:
        return ["--bits", str(bits), "--group-size", "32"]
    packable = [e for e in entries if e.packing or e.why_dense == DENSE_TABLE]
    tables = [entry for entry in packable if entry.role in TABLES]
    widest = (replace(e, packing=Packing(Scheme.of(bits), "rtn", e.source.dtype)) for e in packable)
    growth = sum(entry.nbytes for entry in widest) - sum(entry.nbytes for entry in packable)
    if growth <= (_SIMILAR_SIZE - 1) * sum(entry.nbytes for entry in entries):
        return ["--bits", str(bits), *["--embeddings", str(bits)] * bool(tables)]
    data = ["--calibration", str(inputs)] if inputs else []
    if made.get("method") != "gptq":
        kept = ["--embeddings", str(bits)] * any(map(is_packed, tables))
        return ["--group-size", "32" if made.get("group_size") == 32 else "64", *kept, *data]
    files = sum(path.stat().st_size for path in checkpoint.folder.iterdir() if path.is_file())
    return ["--target-size", size(int(_SIMILAR_SIZE * files)).replace(" ", ""), *data]
