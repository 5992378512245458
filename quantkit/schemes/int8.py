"""int8: 256 even levels."""

from typing import ClassVar

from quantkit.schemes.integer import Integer
from quantkit.schemes.scheme import PER_CHANNEL


class Int8(Integer):
    format, bits, span = "int8", 8, 255
    format_version, default_group_size = 1, PER_CHANNEL
    scale_factors = 1.0, 0.97, 0.985, 1.015, 1.03
    policy = "Int8"
    held_by = "compressed-tensors", "paddle"
    ggml_types: ClassVar = {False: "Q8_0"}
