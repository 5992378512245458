"""int6: 64 even levels."""

from typing import ClassVar

from quantkit.schemes.integer import Integer


class Int6(Integer):
    format, bits, span = "int6", 6, 63
    scale_factors = (1.0, *(0.935 + 0.0075 * step for step in range(24)))
    policy = "Int6"
    ggml_types: ClassVar = {False: "Q8_0", True: "Q8_0"}  # Q6_K's scales are 8-bit multiples of one
