"""int5: 32 even levels."""

from typing import ClassVar

from quantkit.schemes.integer import Integer


class Int5(Integer):
    format, bits, span = "int5", 5, 31
    scale_factors = (1.0, *(0.87 + 0.0115 * step for step in range(24)))
    policy = "Int5"
    ggml_types: ClassVar = {False: "Q5_0", True: "Q8_0"}  # Q5_1 would round its offset
