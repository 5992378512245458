"""int4: 16 even levels."""

from typing import ClassVar

from quantkit.schemes.integer import Integer


class Int4(Integer):
    format, bits, span = "int4", 4, 15
    format_version = 1
    # Factors above 1 waste range, but may put a vital weight right on a level.
    scale_factors = (1.0, *(0.76 + 0.0175 * step for step in range(24)))
    policy, has_fp8_kernel = "Int4", True
    held_by = "compressed-tensors", "paddle"
    ggml_types: ClassVar = {False: "Q4_0", True: "Q4_1"}
