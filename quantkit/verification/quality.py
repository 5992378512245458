"""What a user lost: perplexity, KL divergence and agreement with the original, on their text."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, NoReturn

import torch
from torch import Tensor
from tqdm import tqdm

from quantkit import ops
from quantkit.checkpoint.files import CONFIG
from quantkit.checkpoint.reader import Checkpoint
from quantkit.checkpoint.sources.hub import Location
from quantkit.checkpoint.sources.source import Source
from quantkit.checkpoint.tensor_file import read_json
from quantkit.errors import QuantkitError, warn_once

if TYPE_CHECKING:
    from quantkit.calibration.blockwise import BlockModel

_PURPOSE = "--text"
_WINDOWS = 16


@dataclass(frozen=True)
class Quality:
    """`kl` is the mean KL(original || quantized) in nats per token, and `top1` the share of tokens
    for which both models rank the same one first. Without the original, its figures are None.
    """

    tokens: int
    perplexity: float
    original_perplexity: float | None = None
    kl: float | None = None
    kl_standard_error: float | None = None
    top1: float | None = None

    def figures(self) -> list[tuple[str, str]]:
        """Labels and values, for people."""
        if self.original_perplexity is None:
            return [("perplexity", f"{self.perplexity:.2f}")]
        change = self.perplexity / self.original_perplexity - 1
        spread = f" +/- {self.kl_standard_error:.2g}" if self.kl_standard_error else ""
        return [
            ("original's perplexity", f"{self.original_perplexity:.2f}"),
            ("perplexity", f"{self.perplexity:.2f} ({change:+.1%})"),
            ("KL, nats per token", f"{self.kl:.3g}{spread}"),
            ("same top token", f"{self.top1:.1%}"),
        ]


class QualityCheck:
    """Making one reads the text, so that bad input is reported before any long work."""

    def __init__(
        self, checkpoint: Checkpoint, source: Source | None, text: Location, device: torch.device
    ) -> None:
        from quantkit.calibration.blockwise import BlockModel  # slow to import
        from quantkit.calibration.text import read_windows, window_length

        def read(name: str) -> Tensor:
            """As `convert --to dense` writes it."""
            value, entry = checkpoint[name], checkpoint.entries[name]
            if isinstance(value, Tensor):
                return value
            dense = ops.dequantize(value.to(device), entry.source.dtype)
            return dense.mT.contiguous() if entry.packing and entry.packing.transposed else dense

        config = read_json(checkpoint.folder / CONFIG)
        config.pop("quantization_config", None)
        shapes = {name: entry.source.shape for name, entry in checkpoint.entries.items()}
        self.models = [BlockModel(config, shapes, read, device, _PURPOSE)]
        self.windows = read_windows(self.models[0], checkpoint.folder, text, _WINDOWS).to(device)
        if self.windows.numel() < window_length(self.models[0]):
            warn_once(f"{text} has only {self.windows.numel()} tokens, too few for sure figures")
        if source:
            if "architectures" in config:  # quantizing fills it in, if the source had none
                source.config["architectures"] = config["architectures"]
            self.models.append(BlockModel.of(source, device, _PURPOSE))
            if len({model.vocabulary for model in self.models}) > 1:
                raise QuantkitError(
                    f"{source.path} has another vocabulary; name the original model"
                )

    @torch.no_grad()
    def measure(self, progress: bool) -> Quality:
        """In float32, a block at a time. Each window's first token is context only."""
        total = sum(len(model.blocks) for model in self.models)
        with tqdm(desc="Scoring", total=total, unit="block", disable=not progress) as bar:
            ends = [self._last_states(model, bar) for model in self.models]
        with ExitStack() as stack:
            for model in self.models:
                stack.enter_context(model.holding(model.outer_keys))
            rows = [list(self._score(w, *s)) for w, *s in zip(self.windows, *ends, strict=True)]
        figures = torch.tensor(rows, dtype=torch.float64)
        if not figures.isfinite().all():
            raise QuantkitError("a model predicts NaN or Inf for this text; check its weights")
        tokens, (loss, *compared) = self.windows[:, 1:].numel(), figures.mean(0).tolist()
        if not compared:
            return Quality(tokens, _perplexity(loss))
        original_loss, kl, top1 = compared
        spread = figures[:, 2].std().item() / math.sqrt(len(rows)) if len(rows) > 1 else None
        return Quality(tokens, _perplexity(loss), _perplexity(original_loss), kl, spread, top1)

    def _last_states(self, model: "BlockModel", bar: "tqdm[NoReturn]") -> Sequence[Tensor]:
        model.probe()
        batches, states = model.embed(self.windows[:, None])
        for index in range(len(model.blocks)):
            with model.holding(model.keys(index)):
                states = [model.run(index, *pair) for pair in zip(states, batches, strict=True)]
            bar.update()
        return states

    def _score(self, window: Tensor, *states: Tensor) -> Iterator[float]:
        """Each model's loss, and then KL and agreement if there are two."""
        predictions = [
            model.logits(hidden, window[None])[0, :-1].float().log_softmax(-1)
            for model, hidden in zip(self.models, states, strict=True)
        ]
        for prediction in predictions:
            yield -prediction.gather(1, window[1:, None]).mean().item()
        if len(predictions) == 2:
            ours, original = predictions
            terms = (original.exp() * (original - ours)).masked_fill_(original.isneginf(), 0)
            yield terms.sum(-1).mean().item()
            yield (ours.argmax(-1) == original.argmax(-1)).float().mean().item()


def _perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))  # a float ends near e^709
