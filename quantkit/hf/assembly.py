"""The loading rule that takes packed tensors and their companions along their routes.

transformers' own rules would leave a scale behind, or join packed bytes along the wrong axis.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from quantkit import layout
from quantkit.checkpoint.manifest import PackedEntry
from quantkit.hf.compat import Concatenate, WeightConverter

Build = Callable[[Mapping[str, Tensor]], dict[str, Tensor]]


class Assembler(WeightConverter):
    """Claims the keys in `claims`: renamed key -> parameter. `builds` then makes the parameters.

    A build is removed once it has run, so any that remain were never loaded.
    """

    def __init__(self, claims: dict[str, str], builds: dict[str, Build]) -> None:
        super().__init__("quantkit", "quantkit", [Concatenate()])  # it insists on some operation
        self.claims, self.builds = claims, builds

    def __deepcopy__(self, memo: object) -> "Assembler":
        """The loader takes a copy for every key, to collect tensors in."""
        twin = copy.copy(self)
        twin.collected_tensors = {}
        return twin

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        target = self.claims.get(source_key)
        return (source_key, None) if target is None else (target, self.source_patterns[0])

    def add_tensor(self, target_key: str, source_key: str, pattern: str, future: Any) -> None:
        self.collected_tensors[source_key] = [future]

    def convert(self, layer_name: str, *_: Any, **__: Any) -> dict[str, Tensor]:
        stored = {key: tensors[0] for key, tensors in self.materialize_tensors().items()}
        return self.builds.pop(layer_name)(stored)


def gather_groups(parts: Sequence[Tensor], channels: Tensor) -> Tensor:
    """The scales or zero points of `channels`, which count through all the parts."""
    return torch.cat([part.flatten(0, -2) for part in parts])[channels.to(parts[0].device)]


def gather_codes(
    parts: Sequence[Tensor], entries: Sequence[PackedEntry], channels: Tensor
) -> Tensor:
    """The same for packed codes. Lines move whole where they can, as experts' nearly always do."""
    bits = entries[0].packing.scheme.bits
    r = layout.channels_per_line(bits)
    lines = channels[..., ::r] // r
    if all(entry.shape[-2] % r == 0 for entry in entries) and torch.equal(
        channels, (lines[..., None] * r + torch.arange(r, device="cpu")).flatten(-2)
    ):
        return torch.cat([part.flatten(0, -3) for part in parts])[lines.to(parts[0].device)]
    codes = [layout.unpack(p, entry.shape, bits) for p, entry in zip(parts, entries, strict=True)]
    return layout.pack(gather_groups(codes, channels), bits)
