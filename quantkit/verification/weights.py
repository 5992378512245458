"""A checkpoint and its source in one form: dense tensors that plain transformers can run."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from quantkit.checkpoint.reader import Checkpoint
from quantkit.checkpoint.sources.source import Source, plain_config


@dataclass(frozen=True)
class Weights:
    folder: Path
    config: dict[str, Any]
    shapes: dict[str, tuple[int, ...]]
    read: Callable[[str], Tensor]

    @classmethod
    def of_source(cls, source: Source) -> Self:
        return cls(source.path, source.config, source.shapes, lambda n: source.tensors[n].whole())

    @classmethod
    def of_checkpoint(cls, checkpoint: Checkpoint, device: torch.device) -> Self:
        read = partial(checkpoint.dequantized, device=device)
        shapes = {name: entry.source.shape for name, entry in checkpoint.entries.items()}
        return cls(checkpoint.folder, plain_config(checkpoint.config()), shapes, read)
