"""int3: 8 even levels."""

from typing import ClassVar

from quantkit.schemes.integer import Integer


class Int3(Integer):
    format, bits, span = "int3", 3, 7
    scale_factors = (1.0, *(0.58 + 0.0225 * step for step in range(24)))
    policy = "Int3"
    ggml_types: ClassVar = {False: "Q4_0", True: "Q4_0"}  # Q3_K's scales are 6-bit multiples of one
