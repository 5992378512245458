"""The loading rule that takes packed tensors and their companions along their routes.

transformers' own rules would leave a scale behind, or join packed bytes along the wrong axis.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from quantkit.checkpoint.manifest import CODES, PackedEntry
from quantkit.models.compat import Concatenate, WeightConverter
from quantkit.schemes import Scheme

Build = Callable[[Mapping[str, Tensor]], dict[str, Tensor]]


class Assembler(WeightConverter):
    """Claims the keys in `claims`: renamed key -> parameter. `builds` then makes the parameters.

    A build is removed once it has run, so any that remain were never loaded. With
    `read_themselves`, the loader reads no tensors for the builds, and only moves their results.
    """

    def __init__(
        self, claims: dict[str, str], builds: dict[str, Build], read_themselves: bool
    ) -> None:
        super().__init__("quantkit", "quantkit", [Concatenate()])  # it insists on some operation
        self.claims, self.builds, self.force_cpu = claims, builds, read_themselves

    def __deepcopy__(self, memo: object) -> "Assembler":
        """The loader takes a copy for every key, to collect tensors in."""
        duplicate = copy.copy(self)
        duplicate.collected_tensors = {}
        return duplicate

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        target = self.claims.get(source_key)
        return (source_key, None) if target is None else (target, self.source_patterns[0])

    def add_tensor(self, target_key: str, source_key: str, pattern: str, future: Any) -> None:
        if not self.force_cpu:
            self.collected_tensors[source_key] = [future]

    def convert(self, layer_name: str, *_: Any, **__: Any) -> dict[str, Tensor]:
        stored = {key: tensors[0] for key, tensors in self.materialize_tensors().items()}
        return self.builds.pop(layer_name)(stored)


def assemble(
    sources: Sequence[PackedEntry],
    targets: Sequence[str],
    channels: Mapping[str, Tensor] | None,
    stored: Mapping[str, Tensor],
) -> dict[str, dict[str, Tensor]]:
    """Each target's parts by suffix, from those of the sources' parts that are in `stored`."""
    first = sources[0]
    parts = {
        suffix: [stored[entry.name + suffix] for entry in sources]
        for suffix in first.parts
        if first.name + suffix in stored
    }
    if channels is None:
        return {key: {suffix: some[0] for suffix, some in parts.items()} for key in targets}
    shapes = [entry.shape for entry in sources]
    return {key: gather(parts, shapes, first.packing.scheme, channels[key]) for key in targets}


def gather(
    parts: Mapping[str, list[Tensor]],
    shapes: Sequence[Sequence[int]],
    scheme: Scheme,
    channels: Tensor,
) -> dict[str, Tensor]:
    """From several weights' parts, by suffix, those of `channels`, which count through them all."""
    return {
        suffix: _gather_codes(some, shapes, scheme, channels)
        if suffix == CODES
        else _take(some, -2, channels)
        for suffix, some in parts.items()
    }


def _gather_codes(
    parts: list[Tensor], shapes: Sequence[Sequence[int]], scheme: Scheme, channels: Tensor
) -> Tensor:
    """Lines move whole where they can, as experts' nearly always do."""
    r = scheme.channels_per_line
    lines = channels[..., ::r] // r
    if all(shape[-2] % r == 0 for shape in shapes) and torch.equal(
        channels, (lines[..., None] * r + torch.arange(r, device="cpu")).flatten(-2)
    ):
        return _take(parts, -3, lines)
    return scheme.pack(_take(list(map(scheme.unpack, parts, shapes)), -2, channels))


def _take(parts: list[Tensor], axis: int, rows: Tensor) -> Tensor:
    parts = [part.flatten(0, axis) for part in parts]
    return (torch.cat(parts) if parts[1:] else parts[0])[rows.to(parts[0].device)]
