"""What methods, files, layers and kernels may ask of a number format."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from quantkit.errors import QuantkitError
from quantkit.schemes.layout import LineLayout
from quantkit.sizes import ceil_div

PER_CHANNEL = -1
GROUP_SIZES = (32, 64, 128, PER_CHANNEL)
FORMATS: dict[str, type["Scheme"]] = {}  # by name


@dataclass(frozen=True)
class Scheme(LineLayout, ABC):
    """A subclass is a number format, and an instance says which weights share a scale.

    An unsigned code stands for a level, and a weight is its level times its group's scale. Groups
    run along K, and the last one of a row may be short.
    """

    group_size: int
    zero_point: bool = False

    format: ClassVar[str]
    span: ClassVar[float]  # from the lowest level to the highest
    default_group_size: ClassVar[int]
    group_sizes: ClassVar[Sequence[int]] = GROUP_SIZES
    scale_dtypes: ClassVar[tuple[torch.dtype, ...]] = (torch.float16, torch.bfloat16, torch.float32)
    scale_factors: ClassVar[Sequence[float]]  # the multiples of rtn's scale that gptq tries
    policy: ClassVar[str]  # its C++ struct, from a header that csrc/schemes.cuh includes
    has_fp8_kernel: ClassVar[bool] = False
    has_cpu_kernel: ClassVar[bool] = False  # those of ops/linear/cpu_kernels.py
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

    @staticmethod
    def widths() -> list[int]:
        """The `bits` that `of` takes, in rising order."""
        return sorted(kind.bits for name, kind in FORMATS.items() if name == f"int{kind.bits}")

    @staticmethod
    def of(bits: int, group_size: int | None = None, zero_point: bool = False) -> "Scheme":
        """The integer format of that many bits."""
        if type(bits) is not int or bits not in Scheme.widths():
            raise QuantkitError(f"bits must be {_one_of(Scheme.widths())}, not {bits!r}")
        kind = FORMATS[f"int{bits}"]
        return kind(kind.default_group_size if group_size is None else group_size, zero_point)

    @staticmethod
    def parse(name: str) -> "Scheme":
        """Read `int4`, `int8-g64`, `int4-pc` (per channel) or `int4-g32-zp` (zero points)."""
        match = re.fullmatch(r"(\w+)(?:-g([0-9]{1,4})|(-pc))?(-zp)?", name)
        if not match or match[1] not in FORMATS:
            raise QuantkitError(
                f"{name!r} is not a scheme; write one like int8, int4-g32, int4-pc or int4-g64-zp"
            )
        kind = FORMATS[match[1]]
        size = PER_CHANNEL if match[3] else int(match[2] or kind.default_group_size)
        return kind(size, bool(match[4]))

    @property
    def name(self) -> str:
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

    @abstractmethod
    def choose_scales(self, low: Tensor, high: Tensor, absmax: bool, dtype: torch.dtype) -> Tensor:
        """The scales of groups with these least and greatest weights."""

    def nearest_scales(self, scales: Tensor, dtype: torch.dtype) -> Tensor:
        """Round float32 scales to those that the format can store."""
        return scales.to(dtype)

    @abstractmethod
    def encode(self, ratios: Tensor, low: Tensor, absmax: bool) -> tuple[Tensor, Tensor | None]:
        """Codes and zero points, from groups and their least weights, both over their scales.

        It may overwrite `ratios`.
        """

    def decode(
        self, codes: Tensor, scales: Tensor, zeros: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        """What a weight means: to_dtype(fp32(level) * fp32(scale))."""
        offsets = self.midpoint if zeros is None else zeros.float()[..., None]
        groups = self.levels(self.split_groups(codes), offsets).mul_(scales.float()[..., None])
        return groups.flatten(-2)[..., : codes.shape[-1]].to(dtype).contiguous()


def _one_of(numbers: Sequence[int]) -> str:
    return " or ".join(", ".join(map(str, numbers)).rsplit(", ", 1))
