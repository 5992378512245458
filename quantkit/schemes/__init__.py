"""One file for each number format. Importing it here enters the format in `FORMATS`."""

from quantkit.schemes.int4 import Int4
from quantkit.schemes.int8 import Int8
from quantkit.schemes.scheme import FORMATS, GROUP_SIZES, PER_CHANNEL, Scheme

__all__ = ["FORMATS", "GROUP_SIZES", "PER_CHANNEL", "Int4", "Int8", "Scheme"]
