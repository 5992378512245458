"""One file for each number format. Importing it here enters the format in `FORMATS`."""

from quantkit.schemes import int3, int4, int5, int6, int8, mxfp4, nl4, nvfp4  # noqa: F401
from quantkit.schemes.scheme import DEFAULT_BITS, FORMATS, GROUP_SIZES, PER_CHANNEL, Scheme

__all__ = ["DEFAULT_BITS", "FORMATS", "GROUP_SIZES", "PER_CHANNEL", "Scheme"]
