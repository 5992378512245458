"""Open a source for calibration, with batches of whatever it takes: text, images or sound."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from quantkit.calibration import built_in, sampling, text
from quantkit.calibration.built_in import BuiltInCorpus
from quantkit.calibration.dataflow import Dataflow, trace_blocks
from quantkit.calibration.inputs import is_media, read_inputs
from quantkit.calibration.options import Calibration
from quantkit.calibration.sampling import sample_windows
from quantkit.calibration.text import HELD_BACK
from quantkit.errors import QuantkitError
from quantkit.running import forward
from quantkit.running.causal import CausalRunner
from quantkit.running.forward import Inputs
from quantkit.running.runner import BlockRunner, UnfitError
from quantkit.running.weights import Weights
from quantkit.sizes import ceil_div

Remember = Callable[[Callable[[], Tensor]], Tensor]

_BATCH_TOKENS = {"cpu": 1024, "cuda": 4096}
_GRADIENT_BATCH_TOKENS = {"cpu": 512, "cuda": 1024}  # each has its logits in memory
_FEWEST_FOR_GRADIENTS = 8  # windows, or batches of other inputs
_ANSWER_TOKENS = 32


class Data(NamedTuple):
    """`measured` is the part of `batches` that gradients are taken on. `held_back` may be empty."""

    model: BlockRunner
    dataflows: list[Dataflow]
    batches: list[Inputs]
    measured: list[Inputs]
    held_back: list[Inputs]


def check_takes_text(weights: Weights) -> None:
    if (takes := weights.skeleton.model.main_input_name) != "input_ids":
        raise QuantkitError(
            f"{weights.skeleton.name} takes {takes}, not text; for {weights.purpose}, pass "
            "--calibration with a folder of images or recordings like those it will get"
        )


def prepare(
    weights: Weights,
    options: Calibration,
    tokens: int,
    wanted: Collection[str] = (),
    remember: Remember = lambda write: write(),
) -> Data:
    """`tokens` is how many to use by default, and `wanted` names the tensors to be rounded.

    `remember` may keep text that the model wrote.
    """
    if options.data and is_media(weights, options.data):
        return _from_files(BlockRunner(weights, options.device), options, wanted)
    check_takes_text(weights)
    model = BlockRunner(weights, options.device)
    length = text.window_length(model, text.CALIBRATION_WINDOW)
    count = ceil_div(options.tokens or tokens, length)
    rows = _text_rows(model, options, count)  # before the probe, so that a bad file is told at once
    if not weights.skeleton.is_causal:
        assert rows
        return _from_passages(model, options, wanted, *rows)
    try:
        dataflows = trace_blocks(chain := CausalRunner(weights, options.device), wanted)
        model = chain
    except UnfitError:
        model.survey({"input_ids": torch.arange(min(length, 16))[None] % model.vocabulary})
        dataflows = trace_blocks(model, wanted)
    if rows:
        ids, held = (text.windows(model, each) for each in rows)
    else:
        written = remember(lambda: sample_windows(model, count + HELD_BACK, length, options))
        ids, held = written[:count], written[count:]

    def batched(windows: Tensor, sizes: Mapping[str, int]) -> list[Inputs]:
        each = torch.split(windows, max(sizes[options.device.type] // windows.shape[1], 1))
        return [{"input_ids": some} for some in each if len(some)]

    # Gradients cost five times what a forward pass does. Many beginnings tell more than few whole
    # windows, since each has an attention sink.
    measured = batched(
        ids[_for_gradients(len(ids)), : max(length // 2, 16)], _GRADIENT_BATCH_TOKENS
    )
    batches, held_back = batched(ids, _BATCH_TOKENS), batched(held, _GRADIENT_BATCH_TOKENS)
    return Data(model, dataflows, batches, measured, held_back)


def _text_rows(
    model: BlockRunner, options: Calibration, count: int
) -> tuple[Tensor, Tensor] | None:
    """Those to calibrate on, and those held back. None if the model has to write its own."""
    weights = model.weights
    if options.data:
        corpus = text.corpus_of(model, options.data, count)
    elif obstacle := built_in.obstacle(weights):
        if weights.skeleton.is_causal and options.is_required:
            return None
        raise QuantkitError(f"{obstacle}; pass --calibration with text like what it will get")
    else:
        corpus = BuiltInCorpus(built_in.CALIBRATION, weights.tokenizer)
    rows, held = text.sample_rows(model, corpus, count, HELD_BACK)
    options.notes.append(corpus.describe(rows.numel()))
    if not options.data or (len(held) < HELD_BACK and not built_in.obstacle(weights)):
        held = text.held_back_rows(model)
    return rows, held


def _from_passages(
    model: BlockRunner, options: Calibration, wanted: Collection[str], rows: Tensor, held: Tensor
) -> Data:
    room = min(_ANSWER_TOKENS, text.window_length(model) // 2)
    settings = {"do_sample": True, "min_new_tokens": room // 4, "max_new_tokens": room}
    batches, held_back = text.passages(model, rows), text.passages(model, held) if len(held) else []
    calls = [{"input_ids": x, "attention_mask": torch.ones_like(x)} for x in batches + held_back]
    calls = _answered(model, calls, options, settings)
    model.survey(calls[0])
    return _recorded(model, options, wanted, calls[: len(batches)], calls[len(batches) :])


def _from_files(model: BlockRunner, options: Calibration, wanted: Collection[str]) -> Data:
    assert options.data is not None
    read = partial(read_inputs, model.weights, options.data)
    tokens = model.survey(*_answered(model, read(1), options, {}))
    most = ceil_div(options.tokens, tokens) if options.tokens else options.effort.files
    calls = _answered(model, read(most + HELD_BACK), options, {})
    inputs, held = ([calls[n] for n in ns] for ns in text.split_off(len(calls), most, HELD_BACK))
    options.notes.append(
        f"Read {options.data}: {len(inputs)} files, of about {tokens:,} tokens each."
    )
    return _recorded(model, options, wanted, inputs, held)


def _recorded(
    model: BlockRunner,
    options: Calibration,
    wanted: Collection[str],
    inputs: list[Inputs],
    held_back: list[Inputs],
) -> Data:
    measured = [inputs[n] for n in _for_gradients(len(inputs))]
    return Data(model, trace_blocks(model, wanted), inputs, measured, held_back)


def _for_gradients(count: int) -> Tensor:
    return text.spread(count, max(count // 4, _FEWEST_FOR_GRADIENTS))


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
