"""How many bits a weight has, and which weights share a scale."""

import re
from dataclasses import dataclass

from quantkit.errors import QuantkitError
from quantkit.layout import ceil_div

PER_CHANNEL = -1
GROUP_SIZES = (32, 64, 128, PER_CHANNEL)


@dataclass(frozen=True)
class Scheme:
    """Groups run along K, and the last one of a row may be short."""

    bits: int
    group_size: int
    zero_point: bool = False

    def __post_init__(self) -> None:
        if type(self.bits) is not int or self.bits not in (4, 8):
            raise QuantkitError(f"bits must be 4 or 8, not {self.bits!r}")
        if type(self.group_size) is not int or self.group_size not in GROUP_SIZES:
            raise QuantkitError(
                f"the group size must be 32, 64, 128 or -1 (per channel), not {self.group_size!r}"
            )

    @classmethod
    def of(cls, bits: int, group_size: int | None = None, zero_point: bool = False) -> "Scheme":
        """Without a group size, int4 gets groups of 128 and int8 one scale per channel."""
        if group_size is None:
            group_size = 128 if bits == 4 else PER_CHANNEL
        return cls(bits, group_size, zero_point)

    @classmethod
    def parse(cls, name: str) -> "Scheme":
        """Read `int4`, `int8-g64`, `int4-pc` (per channel) or `int4-g32-zp` (zero points)."""
        match = re.fullmatch(r"int([48])(?:-g([0-9]{1,4})|(-pc))?(-zp)?", name)
        if not match:
            raise QuantkitError(
                f"{name!r} is not a scheme; write one like int8, int4-g32, int4-pc or int4-g64-zp"
            )
        bits, group, per_channel, zero_point = match.groups()
        group_size = PER_CHANNEL if per_channel else int(group) if group else None
        return cls.of(int(bits), group_size, bool(zero_point))

    @property
    def name(self) -> str:
        group = "pc" if self.group_size == PER_CHANNEL else f"g{self.group_size}"
        return f"int{self.bits}-{group}{'-zp' if self.zero_point else ''}"

    @property
    def midpoint(self) -> int:
        """The code that means zero where there are no zero points."""
        return 1 << (self.bits - 1)

    def group_width(self, k: int) -> int:
        """Inputs in a whole group of a row of `k`."""
        return k if self.group_size == PER_CHANNEL else self.group_size

    def groups(self, k: int) -> int:
        """Scales in a row of `k`."""
        return ceil_div(k, self.group_width(k))
