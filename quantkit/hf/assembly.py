"""The loading rule that takes packed tensors and their companions along their routes.

transformers' own rules would leave a scale behind, or join packed bytes along the wrong axis.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from quantkit import layout
from quantkit.checkpoint.manifest import CODES, PackedEntry
from quantkit.models.compat import Concatenate, WeightConverter

Build = Callable[[Mapping[str, Tensor]], dict[str, Tensor]]


class Assembler(WeightConverter):
    """Claims the keys in `claims`: renamed key -> parameter. `builds` then makes the parameters.

    A build is removed once it has run, so any that remain were never loaded. Builds that
    read the source themselves get no tensors from the loader, which moves their results for them.
    """

    def __init__(
        self, claims: dict[str, str], builds: dict[str, Build], read_themselves: bool
    ) -> None:
        super().__init__("quantkit", "quantkit", [Concatenate()])  # it insists on some operation
        self.claims, self.builds, self.force_cpu = claims, builds, read_themselves

    def __deepcopy__(self, memo: object) -> "Assembler":
        """The loader takes a copy for every key, to collect tensors in."""
        twin = copy.copy(self)
        twin.collected_tensors = {}
        return twin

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
    made: dict[str, dict[str, Tensor]] = {key: {} for key in targets}
    shapes, bits = [entry.shape for entry in sources], sources[0].packing.scheme.bits
    for suffix in (suffix for suffix in sources[0].parts if sources[0].name + suffix in stored):
        parts = [stored[entry.name + suffix] for entry in sources]
        for key in targets:
            if channels is None:
                made[key][suffix] = parts[0]
            elif suffix == CODES:
                made[key][suffix] = gather_codes(parts, shapes, bits, channels[key])
            else:
                made[key][suffix] = gather_groups(parts, channels[key])
    return made


def gather_groups(parts: Sequence[Tensor], channels: Tensor) -> Tensor:
    """The scales or zero points of `channels`, which count through all the parts."""
    return _take([part.flatten(0, -2) for part in parts], channels)


def gather_codes(
    parts: Sequence[Tensor], shapes: Sequence[Sequence[int]], bits: int, channels: Tensor
) -> Tensor:
    """The same for packed codes. Lines move whole where they can, as experts' nearly always do."""
    r = layout.channels_per_line(bits)
    lines = channels[..., ::r] // r
    if all(shape[-2] % r == 0 for shape in shapes) and torch.equal(
        channels, (lines[..., None] * r + torch.arange(r, device="cpu")).flatten(-2)
    ):
        return _take([part.flatten(0, -3) for part in parts], lines)
    codes = [layout.unpack(part, shape, bits) for part, shape in zip(parts, shapes, strict=True)]
    return layout.pack(gather_groups(codes, channels), bits)


def _take(parts: list[Tensor], rows: Tensor) -> Tensor:
    return (torch.cat(parts) if parts[1:] else parts[0])[rows.to(parts[0].device)]
