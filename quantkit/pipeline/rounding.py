"""Apply a planned entry's rounding method."""

from torch import Tensor

from quantkit.checkpoint.manifest import PackedEntry
from quantkit.errors import QuantkitError
from quantkit.methods.quantize import quantize
from quantkit.weight import QuantizedWeight


def round_weight(entry: PackedEntry, channels: Tensor) -> QuantizedWeight:
    """Quantize some or all [channels, K] of a packed entry. An error names the tensor."""
    scheme, method, dtype = entry.packing.scheme, entry.packing.method, entry.packing.scale_dtype
    try:
        return quantize(
            channels, scheme.bits, scheme.group_size, method, scheme.zero_point, dtype=dtype
        )
    except QuantkitError as error:
        raise QuantkitError(f"{entry.name}: {error}") from None
