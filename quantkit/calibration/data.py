"""Open a source for calibration, with batches of whatever it takes: text, images or sound."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import cycle
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from tqdm import tqdm

from quantkit.calibration import sampling, text
from quantkit.calibration.inputs import is_media, read_inputs
from quantkit.calibration.options import Calibration
from quantkit.errors import QuantkitError
from quantkit.running import forward
from quantkit.running.causal import CausalRunner
from quantkit.running.forward import Inputs
from quantkit.running.runner import BlockRunner, UnfitError
from quantkit.running.weights import Weights
from quantkit.sizes import ceil_div

T = TypeVar("T")
Remember = Callable[[Callable[[], Tensor]], Tensor]

GRADIENT_WINDOWS = 16
_BATCH_WINDOWS = {"cpu": 2, "cuda": 8}
_FILES = 128  # of images or sound, by default
_ANSWER_TOKENS = 32


class Data(NamedTuple):
    """`measured` is the part of `batches` that gradients are taken on."""

    model: BlockRunner
    batches: list[Inputs]
    measured: list[Inputs]


def prepare(
    weights: Weights,
    options: Calibration,
    windows: int,
    remember: Remember = lambda write: write(),
) -> Data:
    """`windows` is how many to use by default. `remember` may keep text that the model wrote."""
    model, skeleton = BlockRunner(weights, options.device), weights.skeleton
    if options.data and is_media(weights, options.data):
        return _from_files(model, options)
    if (takes := skeleton.model.main_input_name) != "input_ids":
        raise QuantkitError(
            f"{skeleton.name} takes {takes}, not text; for {weights.purpose}, pass "
            "--calibration with a folder of images or recordings like those it will get"
        )
    length = text.window_length(model)
    count = ceil_div(options.tokens, length) if options.tokens else windows
    if not skeleton.is_causal:
        return _from_passages(model, options, count)
    if options.data:  # before the probe, so that a bad file is reported at once
        corpus = text.corpus_of(model, options.data, count)
        ids = text.calibration_windows(model, corpus, count)
        options.notes.append(corpus.describe(ids.numel()))
    chain = None
    with suppress(UnfitError):
        (candidate := CausalRunner(weights, options.device)).probe()
        chain = candidate
    if chain is None:
        model.survey({"input_ids": torch.arange(min(length, 16))[None] % model.vocabulary})
    if not options.data:
        ids = remember(lambda: sampling.own_text(chain or model, count, options))
    few = ids[text.spread(len(ids), max(GRADIENT_WINDOWS, len(ids) // 8))]
    batches = ids.split(_BATCH_WINDOWS[options.device.type]), few.split(2)  # type: ignore[no-untyped-call]
    return Data(chain or model, *([{"input_ids": rows} for rows in each] for each in batches))


def _from_passages(model: BlockRunner, options: Calibration, count: int) -> Data:
    """An encoder's real inputs are mostly far shorter than it allows, so lengths vary."""
    if options.data is None:
        raise QuantkitError(
            f"{type(model.model).__name__} cannot write its own text; "
            f"for {model.weights.purpose}, pass --calibration with text like what it will get"
        )
    corpus = text.corpus_of(model, options.data, count)
    batches = text.passages(model, corpus, count, cycle([16, 4, 1]))
    options.notes.append(corpus.describe(sum(ids.numel() for ids in batches)))
    inputs = [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in batches]
    room = min(_ANSWER_TOKENS, text.window_length(model) // 2)
    settings = {"do_sample": True, "min_new_tokens": room // 4, "max_new_tokens": room}
    inputs = _answered(model, inputs, options, settings)
    model.survey(inputs[0])
    return Data(model, inputs, _quarter(inputs))


def _from_files(model: BlockRunner, options: Calibration) -> Data:
    assert options.data is not None
    read = partial(read_inputs, model.weights, options.data)
    tokens = model.survey(*_answered(model, read(1), options, {}))
    most = ceil_div(options.tokens, tokens) if options.tokens else _FILES
    inputs = _answered(model, read(most), options, {})
    options.notes.append(
        f"Read {options.data}: {len(inputs)} files, of about {tokens:,} tokens each."
    )
    return Data(model, inputs, _quarter(inputs))


def _quarter(inputs: Sequence[T]) -> list[T]:
    return [inputs[n] for n in text.spread(len(inputs), max(8, len(inputs) // 4)).tolist()]


@torch.no_grad()
def _answered(
    model: BlockRunner, inputs: list[Inputs], options: Calibration, settings: dict[str, int]
) -> list[Inputs]:
    """A model that writes is calibrated on its own answers too."""
    calls, mine = [], options.ranks.mine(list(enumerate(inputs)))
    with model.whole(), model.running_on(", ".join(inputs[0])):
        for seed, call in tqdm(mine, "Reading", unit="batch", disable=not options.progress):
            call = forward.on_device(model.model, call)
            if model.model.can_generate():
                with sampling.seeded(seed, model.device):
                    call = forward.continued(
                        model.model, call, forward.write(model.model, call, **settings)
                    )
            calls.append({name: value.cpu() for name, value in call.items()})
    return options.ranks.merge(calls)
