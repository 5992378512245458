"""A checkpoint and a source in one form: dense tensors that plain transformers can run."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from quantkit.checkpoint.reader import Checkpoint
from quantkit.checkpoint.sources.hub import Origin
from quantkit.errors import QuantkitError
from quantkit.models.opening import SourceModel
from quantkit.models.skeleton import Skeleton
from quantkit.models.tokenizer import load_tokenizer


@dataclass(frozen=True)
class Weights:
    """`read` gives a tensor by its key. `purpose` says, in errors, what needs to run the model."""

    folder: Path
    skeleton: Skeleton
    shapes: dict[str, tuple[int, ...]]
    read: Callable[[str], Tensor]
    purpose: str
    side_files: Mapping[str, Path]
    trusted: bool = False  # whether the code among them may run

    @classmethod
    def of_source(
        cls, source: SourceModel, device: torch.device, purpose: str, trusted: bool = False
    ) -> Self:
        if source.skeleton is None:
            remedy = "pass --trust-remote-code" if "auto_map" in source.config else "leave it out"
            raise QuantkitError(
                f"{purpose} runs the model, and this source names no class that transformers "
                f"ships; {remedy}"
            )

        def read(name: str) -> Tensor:
            return source.tensors[name].on(device)

        files = source.side_files
        return cls(source.path, source.skeleton, source.shapes, read, purpose, files, trusted)

    @classmethod
    def of_checkpoint(
        cls, checkpoint: Checkpoint, skeleton: Skeleton, device: torch.device, purpose: str
    ) -> Self:
        read = partial(checkpoint.dequantized, device=device)
        shapes = {name: entry.source.shape for name, entry in checkpoint.entries.items()}
        return cls(
            checkpoint.folder,
            skeleton,
            shapes,
            read,
            purpose,
            Origin(checkpoint.folder).side_files(),
        )

    @property
    def vocabulary(self) -> int:
        model: Any = self.skeleton.model
        try:
            return int(model.get_input_embeddings().weight.shape[0])
        except NotImplementedError:  # a model of two towers names no table as its own
            return int(model.config.get_text_config().vocab_size)

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.folder, self.purpose, self.trusted, self.side_files)
