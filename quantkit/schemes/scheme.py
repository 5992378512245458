"""What methods, files, layers and kernels may ask of a number format."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from quantkit.errors import QuantkitError
from quantkit.schemes.layout import LineLayout
from quantkit.sizes import ceil_div

PER_CHANNEL = -1
GROUP_SIZES = (32, 64, 128, PER_CHANNEL)
FORMATS: dict[str, type["Scheme"]] = {}  # by name


class _Unstated(int):
    """A default that can be told from the same number when it is given."""


DEFAULT_BITS: int = _Unstated(4)


@dataclass(frozen=True)
class Scheme(LineLayout, ABC):
    """A subclass is a number format, and an instance says which weights share a scale.

    An unsigned code stands for a level, and a weight is its level times its group's scale. Groups
    run along K, and the last one of a row may be short.
    """

    group_size: int
    zero_point: bool = False

    format: ClassVar[str]
    format_version: ClassVar[int] = 2  # the first version of our checkpoints that has it
    span: ClassVar[float]  # from the lowest level to the highest
    table: ClassVar[Sequence[float]] = ()  # the level of each code, where levels are uneven
    default_group_size: ClassVar[int] = 128
    group_sizes: ClassVar[Sequence[int]] = GROUP_SIZES
    scale_dtypes: ClassVar[tuple[torch.dtype, ...]] = (torch.float16, torch.bfloat16, torch.float32)
    scale_fields: ClassVar[tuple[int, int] | None] = None  # a byte's bits of exponent and mantissa
    has_tensor_scale: ClassVar[bool] = False
    scale_factors: ClassVar[Sequence[float]]  # times rtn's scale: gptq tries all, auto every third
    policy: ClassVar[str]  # its C++ struct, from a header that csrc/schemes.cuh includes
    has_fp8_kernel: ClassVar[bool] = False
    # The foreign formats that hold it without loss, and ggml's type without and with zero points.
    held_by: ClassVar[Sequence[str]] = ()
    ggml_types: ClassVar[Mapping[bool, str]] = {}

    def __init_subclass__(cls) -> None:
        if "format" in vars(cls):
            FORMATS[cls.format] = cls

    def __post_init__(self) -> None:
        if type(self.group_size) is not int or self.group_size not in self.group_sizes:
            sizes = _one_of(self.group_sizes).replace("-1", "-1 (per channel)")
            raise QuantkitError(f"the group size must be {sizes}, not {self.group_size!r}")
        if self.zero_point and self.table:
            raise QuantkitError(f"{self.format} has no zero points; its levels are uneven")

    @staticmethod
    def widths() -> list[int]:
        """The `bits` that `of` takes, in rising order."""
        return sorted(kind.bits for name, kind in FORMATS.items() if name == f"int{kind.bits}")

    @staticmethod
    def of(bits: int, group_size: int | None = None, zero_point: bool = False) -> "Scheme":
        """The integer format of that many bits."""
        if type(bits) not in (int, _Unstated) or bits not in Scheme.widths():
            raise QuantkitError(f"bits must be {_one_of(Scheme.widths())}, not {bits!r}")
        kind = FORMATS[f"int{bits}"]
        return kind(kind.default_group_size if group_size is None else group_size, zero_point)

    @staticmethod
    def chosen(name: str | None, bits: int, group_size: int | None, zero_point: bool) -> "Scheme":
        """From a user's options: a name, or the three that `of` takes."""
        if name is None:
            return Scheme.of(bits, group_size, zero_point)
        if not isinstance(bits, _Unstated) or group_size is not None or zero_point:
            raise QuantkitError(
                "--scheme takes the place of --bits, --group-size and --zero-point; "
                "give it alone, such as int4-g64-zp"
            )
        return Scheme.parse(name)

    @staticmethod
    def parse(name: str) -> "Scheme":
        """Read `int4`, `int8-g64`, `int4-pc` (per channel) or `int4-g32-zp` (zero points)."""
        match = re.fullmatch(r"(\w+)(?:-g([0-9]{1,4})|(-pc))?(-zp)?", str(name))
        if not match or match[1] not in FORMATS:
            raise QuantkitError(
                f"{name!r} is not a scheme; write {_one_of(sorted(FORMATS))}, "
                "or one like int4-g32, int4-pc or int4-g64-zp"
            )
        kind = FORMATS[match[1]]
        size = PER_CHANNEL if match[3] else int(match[2] or kind.default_group_size)
        return kind(size, bool(match[4]))

    @property
    def name(self) -> str:
        if len(self.group_sizes) == 1:
            return self.format
        group = "pc" if self.group_size == PER_CHANNEL else f"g{self.group_size}"
        return f"{self.format}-{group}{'-zp' if self.zero_point else ''}"

    def group_width(self, k: int) -> int:
        """Inputs in a whole group of a row of `k`."""
        return k if self.group_size == PER_CHANNEL else self.group_size

    def groups(self, k: int) -> int:
        """Scales in a row of `k`."""
        return ceil_div(k, self.group_width(k))

    def split_groups(self, rows: Tensor) -> Tensor:
        """[..., K] as [..., G, width]: a view, unless the last group must be filled with zeros."""
        k = rows.shape[-1]
        width = self.group_width(k)
        whole = F.pad(rows, (0, -k % width)) if k % width else rows
        return torch.unflatten(whole, -1, (self.groups(k), width))

    @abstractmethod
    def levels(self, codes: Tensor, zeros: Tensor | int) -> Tensor:
        """The float32 levels of uint8 codes."""

    @abstractmethod
    def codes(self, levels: Tensor, zeros: Tensor) -> Tensor:
        """The inverse of `levels`. It may overwrite them."""

    @abstractmethod
    def lowest_level(self, zeros: Tensor) -> Tensor:
        """That of groups with these float32 zero points."""

    @abstractmethod
    def nearest(self, x: Tensor, lowest: Any, highest: Any, out: Tensor | None = None) -> Tensor:
        """Round to the format's levels, shifted so that they run from `lowest` to `highest`."""

    def scale_dtype(self, wanted: torch.dtype) -> torch.dtype:
        """That of the stored scales. A format whose scales are bytes leaves no choice."""
        return self.scale_dtypes[0] if self.scale_fields else wanted

    def for_tensor(self, pieces: Iterable[Tensor]) -> Self:
        """An equal scheme that rounds any part of this weight on the same tensor scale."""
        return self

    @abstractmethod
    def choose_scales(self, low: Tensor, high: Tensor, absmax: bool, dtype: torch.dtype) -> Tensor:
        """The scales of groups with these least and greatest weights.

        Methods work on the scales' values: floats of `dtype`, or float32 where that is a byte.
        """

    def nearest_scales(self, scales: Tensor, dtype: torch.dtype) -> Tensor:
        """Round float32 scales to those that the format can store."""
        return scales.to(dtype)

    def store_scales(self, scales: Tensor) -> tuple[Tensor, Tensor | None]:
        """The stored scales and any tensor scales, from values that the format can store."""
        return scales, None

    def scale_values(self, scales: Tensor, tensor_scales: Tensor | None) -> Tensor:
        """The inverse of `store_scales`."""
        return scales

    @abstractmethod
    def encode(self, ratios: Tensor, low: Tensor, absmax: bool) -> tuple[Tensor, Tensor | None]:
        """Codes and zero points, from groups and their least weights, both over their scales.

        It may overwrite `ratios`.
        """

    def decode(
        self, codes: Tensor, scales: Tensor, zeros: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        """What a weight means: to_dtype(fp32(level) * fp32(scale)), for scales' values."""
        offsets = self.midpoint if zeros is None else zeros.float()[..., None]
        groups = self.levels(self.split_groups(codes), offsets).mul_(scales.float()[..., None])
        return groups.flatten(-2)[..., : codes.shape[-1]].to(dtype).contiguous()


def divided(value: Tensor, steps: float) -> Tensor:
    """CUDA would multiply by the reciprocal of a Python number, which rounds differently."""
    return value / torch.full_like(value, steps)


def rounded_outward(exact: Tensor, dtype: torch.dtype) -> Tensor:
    """Away from zero: a scale that fell short would clip the largest weight of its group."""
    scales = exact.to(dtype)
    larger = scales.nextafter(torch.full_like(exact, torch.inf).copysign(exact).to(dtype))
    return torch.where(scales.float().abs() < exact.abs(), larger, scales)


def _one_of(choices: Sequence[object]) -> str:
    return " or ".join(", ".join(map(str, choices)).rsplit(", ", 1))
