"""Apply a planned entry's rounding method."""

from torch import Tensor

from quantkit.checkpoint.manifest import Entry
from quantkit.errors import QuantkitError
from quantkit.methods.quantize import quantize
from quantkit.weight import QuantizedWeight


def round_weight(entry: Entry, channels: Tensor) -> QuantizedWeight:
    """Quantize some or all [channels, K] of a packed entry. An error names the tensor."""
    packing = entry.packing
    assert packing is not None
    scheme = packing.scheme
    try:
        return quantize(
            channels,
            scheme.bits,
            scheme.group_size,
            packing.method,
            scheme.zero_point,
            dtype=packing.scale_dtype,
        )
    except QuantkitError as error:
        raise QuantkitError(f"{entry.name}: {error}") from None
