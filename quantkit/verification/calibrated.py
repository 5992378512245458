"""Check a calibrated weight, which no per-element bound describes."""

import math

import torch

from quantkit.checkpoint.blocks import blocks, read_block
from quantkit.checkpoint.manifest import PackedEntry
from quantkit.checkpoint.reader import Checkpoint
from quantkit.checkpoint.tensor_file import StoredTensor
from quantkit.errors import QuantkitError
from quantkit.methods.gptq import drift_limit, round_plainly

_TOLERANCE = 1e-4  # devices sum in different orders


def calibrated_faults(
    checkpoint: Checkpoint,
    entry: PackedEntry,
    source: StoredTensor,
    device: torch.device,
    relative_error: float,
    max_error: float,
) -> list[str]:
    """The errors are those measured against `source`, and may be NaN or Inf.

    They must be the ones recorded before packing, which tells of any change on either side. Each
    channel must also be within gptq's limit, which comes from the source alone.
    """
    if stray := _first_stray(checkpoint, entry, source, device):
        return [f"{entry.name} {stray}"]
    for figure, measured in (("relative_error", relative_error), ("max_error", max_error)):
        recorded, words = entry.record.get(figure), figure.replace("_", " ")
        if not isinstance(recorded, float):
            return [f"{entry.name} has no record of its {words}"]
        if not math.isclose(measured, recorded, rel_tol=_TOLERANCE, abs_tol=1e-30):
            return [
                f"{entry.name} has a {words} of {measured:.5g} against this source, "
                f"but had {recorded:.5g} when it was quantized"
            ]
    return []


def _first_stray(
    checkpoint: Checkpoint, entry: PackedEntry, source: StoredTensor, device: torch.device
) -> str | None:
    packing = entry.packing
    for block in blocks(entry.shape, packing.transposed, device):
        original = read_block(source, packing.transposed, block, device).float()
        ours = checkpoint.read_block(entry, block).to(device).dequantize(torch.float32)
        try:
            plain = round_plainly(original, packing.scheme, packing.scale_dtype)
        except QuantkitError as error:
            return f"cannot come from this source: {error}"
        drift = (ours - original).norm(dim=1)
        rounding = (plain.values(packing.scheme) - original).norm(dim=1)
        limit = torch.maximum(drift_limit(original), rounding) * (1 + _TOLERANCE)
        if len(strays := (~(drift <= limit)).nonzero()):
            row = int(strays[0])
            expert = f"expert {block.expert}, " if len(entry.shape) == 3 else ""
            return (
                f"is {drift[row]:.3g} from its source in {expert}channel {block.start + row}, "
                f"where gptq allows {limit[row]:.3g}"
            )
    return None
