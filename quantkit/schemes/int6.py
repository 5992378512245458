"""int6: 64 even levels."""

from quantkit.schemes.integer import Integer


class Int6(Integer):
    format, bits, span = "int6", 6, 63
    scale_factors = (1.0, *(0.935 + 0.0075 * step for step in range(24)))
    policy = "Int6"
