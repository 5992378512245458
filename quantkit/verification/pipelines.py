"""Verify a diffusers pipeline: each packed component, and the files of the others."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from quantkit.checkpoint.files import WEIGHT_SUFFIXES
from quantkit.checkpoint.manifest import file_checksum
from quantkit.checkpoint.ownership import own_files
from quantkit.checkpoint.pipeline import Pipeline
from quantkit.checkpoint.side_files import is_document
from quantkit.errors import QuantkitError
from quantkit.verification.options import Options
from quantkit.verification.report import Report
from quantkit.verification.tensors import TensorError


def verify_pipeline(
    pipeline: Pipeline, options: Options, verify: Callable[[Options], Report]
) -> Report:
    packed = pipeline.packed()
    if options.measures or options.report:
        raise QuantkitError(
            f"{options.checkpoint} is a pipeline, whose pictures are not scored; options of "
            f"quality and --report take one component, such as {pipeline.folder / packed[0]}"
        )
    reports = {}
    for name in packed:
        reports[name] = verify(replace(options, checkpoint=pipeline.folder / name, subfolder=name))
    faults = [f"{name}: {fault}" for name, report in reports.items() for fault in report.faults]
    faults += _file_faults(pipeline, options)
    tensors = [
        replace(tensor, name=f"{name}/{tensor.name}")
        for name, report in reports.items()
        for tensor in report.tensors
    ]
    tensors.sort(key=TensorError.rank)
    first = reports[packed[0]].checks
    checks = [check for check in first if all(check in each.checks for each in reports.values())]
    unchecked = [f"{name}: {item}" for name, report in reports.items() for item in report.unchecked]
    return Report(str(pipeline.folder), not faults, checks, faults, tensors, unchecked=unchecked)


def _file_faults(pipeline: Pipeline, options: Options) -> Iterator[str]:
    packed = pipeline.packed()
    expected = own_files(pipeline.folder)
    if options.against and (source := Pipeline.at(options.against, options.revision)):
        copied = source.files_but(packed).items()
        expected |= {n: file_checksum(path) for n, path in copied if n.endswith(WEIGHT_SUFFIXES)}
    for name, checksum in expected.items():
        if name.partition("/")[0] in packed or is_document(name.rpartition("/")[2]):
            continue
        if not (path := pipeline.folder / name).is_file():
            yield f"{name} is missing"
        elif checksum and file_checksum(path) != checksum:
            yield f"{name} has changed since it was copied"
