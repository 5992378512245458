"""Measure several checkpoints against one run of their original."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from quantkit.checkpoint import files
from quantkit.checkpoint.card import RESULTS, Card
from quantkit.checkpoint.files import CARD, Location, as_path
from quantkit.checkpoint.manifest import file_checksum
from quantkit.checkpoint.ownership import adopt, is_checkpoint, own_files
from quantkit.checkpoint.pipeline import Pipeline
from quantkit.checkpoint.reader import Checkpoint, load_weights
from quantkit.checkpoint.sources.hub import Origin, is_local, locate
from quantkit.checkpoint.sources.source import open_source
from quantkit.checkpoint.staging import scratch_folder, staged_file
from quantkit.checkpoint.summary import summarize
from quantkit.devices import choose_device
from quantkit.errors import QuantkitError
from quantkit.formats.importing import import_checkpoint
from quantkit.generation.generate import generate
from quantkit.generation.opening import find_tokenizer
from quantkit.hf.loading import load, load_dense
from quantkit.models.opening import SourceModel, as_model
from quantkit.quality import Quality
from quantkit.verification.comparison_page import render_comparison
from quantkit.verification.folder import check_adapter_is_named
from quantkit.verification.language import LanguageCheck
from quantkit.verification.options import Options
from quantkit.verification.ranking import Candidate, Comparison, beaten_by
from quantkit.verification.running import fits
from quantkit.verification.scoring import Scoring, prepare_scoring

_PROMPTS = [
    "Why is the sky blue?",
    "Write a Python function that reverses a string.",
    "A shirt costs 20 euros after a discount of a fifth. What did it cost before?",
]
_REPLY_TOKENS = 64
_DATA_SET = "quantkit-compare"  # marks our result among those of a card
_SHAPE = "model_type", "num_hidden_layers", "hidden_size", "intermediate_size"
_METRICS = "kl", "perplexity", "top1", "cosine", "correlation", "neighbours", "word_error"


def compare(
    source: Location,
    checkpoints: Sequence[Location],
    *,
    text: Location | None = None,
    inputs: Location | None = None,
    report: Location | None = None,
    card: bool = False,
    adapter: Location | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    device: torch.device | str | None = None,
    progress: bool = False,
) -> Comparison:
    """The size, loss and speed of checkpoints of ours, or of any that `convert` reads.

    `report` names an HTML page to write. `card` writes each one's scores into its README.md, as Hub
    metadata. The other options are `verify`'s.
    """
    if isinstance(checkpoints, str | os.PathLike) or not checkpoints:
        raise QuantkitError("compare takes the original and a list of at least one checkpoint")
    options = Options(checkpoints[0], source, text=text, quality=True, inputs=inputs, report=report)
    place, names = choose_device(device), _distinct(checkpoints)
    if card and (remote := [name for name in names if not is_local(name)]):
        raise QuantkitError(f"--card writes into folders, and {remote[0]} is none; download it")
    for name in names if card else ():
        _check_card(as_path(name) / CARD)
    with scratch_folder() as scratch:
        opened = [_open(name, scratch / str(n), progress) for n, name in enumerate(names)]
        model = as_model(open_source(source, revision, subfolder), adapter, keep=opened[0].entries)
        for checkpoint in opened:
            check_adapter_is_named(checkpoint, model)
        scoring = prepare_scoring(opened, model, options, place)
        qualities = scoring.measure(progress)
        is_language = isinstance(scoring, LanguageCheck)
        trial = _Trial(scoring, place, _PROMPTS if report and is_language else [])
        original = trial.run(_original(os.fspath(source), model), _dense_loader(model, place))
        found = [
            trial.run(
                _candidate(name, checkpoint, quality), partial(load, checkpoint.folder, place)
            )
            for name, checkpoint, quality in zip(names, opened, qualities, strict=True)
        ]
        for name, checkpoint in zip(names, opened, strict=True):
            if field := _other_shape(checkpoint.folder, model.config):
                trial.notes.append(f"{name} was not made from this original: its {field} differs.")
        if any(checkpoint.folder.parent == scratch for checkpoint in opened):
            trial.notes.append("Other tools' checkpoints were converted, and ran on our kernels.")
    found = [replace(each, beaten_by=beaten_by(each, found)) for each in found]
    setting = qualities[0].measured_on, scoring.SPEED_UNIT, str(place)
    result = Comparison(original, found, *setting, trial.prompts, scoring.notes + trial.notes)
    if report:
        as_path(report).write_text(render_comparison(result), encoding="utf-8")
    for name, quality in zip(names if card else (), qualities, strict=False):
        _write_scores(as_path(name), quality, is_language)
    return result


def _distinct(checkpoints: Sequence[Location]) -> list[str]:
    """Each once, under the first of its spellings."""
    found: dict[str, str] = {}
    for each in checkpoints:
        found.setdefault(os.path.realpath(as_path(each)), os.fspath(each))
    return list(found.values())


def _check_card(path: Path) -> None:
    """Writing it again must lose none of its letters."""
    data = path.read_bytes() if path.exists() else b""
    try:
        data.decode(json.detect_encoding(data))
    except UnicodeError:
        raise QuantkitError(f"{path} is not UTF-8; save it as UTF-8, or drop --card") from None


def _other_shape(folder: Path, original: Mapping[str, Any]) -> str | None:
    config = files.read_config(folder)
    return next(
        (f for f in _SHAPE if f in config and config[f] != original.get(f, config[f])), None
    )


def _open(name: str, scratch: Path, progress: bool) -> Checkpoint:
    if Pipeline.at(folder := locate(name)):
        raise QuantkitError(
            f"{name} is a pipeline, whose pictures are not scored; compare one component, such as "
            f"{folder / 'text_encoder'} with --subfolder text_encoder"
        )
    if not is_checkpoint(folder):
        import_checkpoint(name, folder := scratch, False, progress, ())
    (checkpoint := load_weights(folder)).check_whole()
    return checkpoint


def _original(name: str, model: SourceModel) -> Candidate:
    specs = [tensor.spec for tensor in model.tensors.values()]
    nbytes = sum(spec.nbytes for spec in specs)
    return Candidate(name, nbytes, 8 * nbytes / sum(spec.numel for spec in specs))


def _dense_loader(model: SourceModel, device: torch.device) -> Callable[[], Any]:
    def loaded() -> Any:
        if model.is_merged:
            raise QuantkitError("its adapter is merged only on the way to a checkpoint")
        return load_dense(model.path, device, None)

    return loaded


def _candidate(name: str, checkpoint: Checkpoint, quality: Quality) -> Candidate:
    """Its size is that of its own weight files, whichever tool wrote them."""
    origin = Origin(locate(name))
    weights = files.weight_files(origin.folder, origin.weights())
    nbytes = sum((origin.folder / file).stat().st_size for file in weights)
    bits = summarize(name, list(checkpoint.entries.values())).bits_per_weight
    return Candidate(name, nbytes, bits, quality, quality.grade())


class _Trial:
    """Loads one model at a time as its users would, to time it and to ask it the prompts."""

    def __init__(self, scoring: Scoring, device: torch.device, prompts: list[str]) -> None:
        self._scoring, self._device, self.prompts = scoring, device, prompts
        self.notes: list[str] = []

    def run(self, candidate: Candidate, loaded: Callable[[], Any]) -> Candidate:
        try:
            if not fits(candidate.stored_bytes, self._device):
                raise QuantkitError(f"it does not fit on {self._device}")
            model = loaded()
            candidate = replace(candidate, speed=self._scoring.speed(model))
            settings: dict[str, Any] = dict(max_new_tokens=_REPLY_TOKENS, temperature=0)
            prompts = self.prompts if self.prompts and find_tokenizer(model) else []
            replies = [generate(model, prompt, **settings).text for prompt in prompts]
            return replace(candidate, replies=replies)
        except Exception as error:  # whatever it is, the scores still hold
            self.notes.append(f"{candidate.name} did not run to the end: {error}")
            return candidate


def _is_our_result(result: object) -> bool:
    match result:
        case {"dataset": {"type": str(kind)}}:
            return kind == _DATA_SET
    return False


def _write_scores(folder: Path, quality: Quality, is_language: bool) -> None:
    figures = {name: vars(quality)[name] for name in _METRICS}
    result = {
        "task": {"type": "text-generation" if is_language else "other"},
        "dataset": {"name": quality.measured_on, "type": _DATA_SET},
        "metrics": [
            {"type": name, "value": float(f"{value:.4g}")}
            for name, value in figures.items()
            if value is not None
        ],
    }
    path = folder / CARD
    card = Card.read(path if path.exists() else None)
    results = [*(each for each in card.results() if not _is_our_result(each)), result]
    text = card.front_matter({RESULTS: [{"name": folder.resolve().name, "results": results}]})
    is_ours = path.exists() and own_files(folder).get(CARD) == file_checksum(path)
    with staged_file(path, 0) as file:
        file.write_text(text + card.text, encoding="utf-8")
    if is_ours and is_checkpoint(folder):  # so that --overwrite leaves no stale scores
        adopt(folder, CARD)
