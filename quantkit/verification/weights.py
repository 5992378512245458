"""A checkpoint and its source in one form: dense tensors that plain transformers can run."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from quantkit.checkpoint.manifest import is_packed
from quantkit.checkpoint.reader import Checkpoint
from quantkit.checkpoint.sources.source import Source, plain_config
from quantkit.ops.linear import fp8

if TYPE_CHECKING:
    from quantkit.models.key_mapping import Route


@dataclass(frozen=True)
class Weights:
    folder: Path
    config: dict[str, Any]
    shapes: dict[str, tuple[int, ...]]
    read: Callable[[str], Tensor]
    in_fp8: frozenset[str] = frozenset()  # the weights whose inputs are rounded to e4m3

    @classmethod
    def of_source(cls, source: Source) -> Self:
        return cls(source.path, source.config, source.shapes, lambda n: source.tensors[n].whole())

    @classmethod
    def of_checkpoint(
        cls, checkpoint: Checkpoint, device: torch.device, compute: str | None = None
    ) -> Self:
        read = partial(checkpoint.dequantized, device=device)
        shapes = {name: entry.source.shape for name, entry in checkpoint.entries.items()}
        packed = filter(is_packed, checkpoint.entries.values() if compute else ())
        in_fp8 = frozenset(entry.name for entry in packed if fp8.takes(entry.packing.scheme))
        return cls(checkpoint.folder, plain_config(checkpoint.config()), shapes, read, in_fp8)

    @contextmanager
    def rounding(self, model: Any, routes: Iterable["Route"]) -> Iterator[None]:
        """Round inputs as `compute` does in a long prompt, however few the tokens are here."""
        keys = {key for route in routes if self.in_fp8 & {*route.sources} for key in route.targets}
        ties = model.all_tied_weights_keys
        with ExitStack() as hooks:
            for path, layer in model.named_modules():
                is_taken = not keys.isdisjoint((key := f"{path}.weight", ties.get(key)))
                if is_taken and not isinstance(layer, nn.Embedding):
                    hooks.enter_context(layer.register_forward_pre_hook(_round_input))
            yield


def _round_input(layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return fp8.rounded(args[0]).to(args[0].dtype), *args[1:]
