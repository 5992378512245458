"""A quantization's options. They are checked here, as an object is made, and nowhere else."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from decimal import Decimal
from functools import cached_property

import torch

from quantkit.calibration.options import QUICK, THOROUGH, Calibration
from quantkit.checkpoint.files import Location, as_path
from quantkit.devices import choose_device, choose_dtype
from quantkit.errors import QuantkitError
from quantkit.methods.rounding import AUTO, CALIBRATED, check_method
from quantkit.schemes import DEFAULT_BITS, Scheme

TABLES = "embedding", "head", "position table"  # roles
_CALIBRATION_TOKENS = range(512, (1 << 24) + 1)


@dataclass(frozen=True)
class Recipe:
    """What becomes of the weights, wherever they are.

    `embeddings` is a number of bits or a scheme's name. `overrides` maps glob patterns to a scheme
    or to "dense", and `dtype` is that of the scales.
    """

    bits: int = DEFAULT_BITS
    group_size: int | None = None
    method: str = "rtn"
    zero_point: bool = False
    _: KW_ONLY
    scheme: str | None = None
    embeddings: int | str | None = None
    overrides: Mapping[str, str] | None = None
    dtype: torch.dtype | str | None = None

    def __post_init__(self) -> None:
        choose_dtype(self.dtype)
        for scheme in filter(
            None, (self.layer_scheme, self.table_scheme, *self.override_schemes.values())
        ):
            check_method("rtn" if self.calibrates else self.method, scheme)

    @property
    def calibrates(self) -> bool:
        return self.method in (AUTO, CALIBRATED)

    def method_for(self, role: str, scheme: Scheme) -> str:
        """Tables are looked up, and eight bits lose too little to be worth the time unasked.

        A budget asks for the least loss. head.py may calibrate a head later.
        """
        if not self.calibrates:
            return self.method
        is_quick = self.method == AUTO and not self.has_budget
        return "rtn" if role in TABLES or (is_quick and scheme.bits >= 8) else CALIBRATED

    @property
    def has_budget(self) -> bool:
        return False

    def calibration_on(self, device: torch.device) -> Calibration:
        is_thorough = self.method == CALIBRATED
        return Calibration(
            device, effort=THOROUGH if is_thorough else QUICK, is_required=is_thorough
        )

    @cached_property
    def layer_scheme(self) -> Scheme:
        return Scheme.chosen(self.scheme, self.bits, self.group_size, self.zero_point)

    @cached_property
    def table_scheme(self) -> Scheme | None:
        """That of embeddings and heads. Bits alone take any group that the layers were given."""
        if self.embeddings is None:
            return None
        layers = self.layer_scheme
        names_a_group = layers.name == self.scheme != layers.format
        size = layers.group_size if names_a_group else self.group_size
        try:
            if isinstance(self.embeddings, str):
                return Scheme.parse(self.embeddings)
            return Scheme.of(self.embeddings, size, layers.zero_point)
        except QuantkitError as error:
            raise QuantkitError(f"for the embeddings, {error}") from None

    @cached_property
    def override_schemes(self) -> dict[str, Scheme | None]:
        """None means dense."""
        overrides = (self.overrides or {}).items()
        return {glob: None if name == "dense" else Scheme.parse(name) for glob, name in overrides}

    @property
    def scale_dtype(self) -> torch.dtype | None:
        return choose_dtype(self.dtype)


@dataclass(frozen=True)
class _Places:
    source: Location
    output: Location


@dataclass(frozen=True, kw_only=True)
class Options(Recipe, _Places):
    """The arguments of `quantize_checkpoint` and of the command: two places, a recipe, these."""

    method: str = field(default=AUTO, kw_only=False)
    calibration: Location | None = None
    calibration_tokens: int | None = None
    target_size: int | str | None = None
    target_bits: float | None = None
    adapter: Location | None = None
    revision: str | None = None
    subfolder: str | None = None
    include: Sequence[str] | None = None
    device: torch.device | str | None = None
    dry_run: bool = False
    overwrite: bool = False
    trust_remote_code: bool = False
    progress: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        choose_device(self.device)
        data, tokens = self.calibration, self.calibration_tokens
        if (bits := self.target_bits) is not None:
            if self.target_size is not None:
                raise QuantkitError("pass --target-size or --target-bits, not both")
            if type(bits) not in (int, float) or not 0 < bits <= 32:
                raise QuantkitError(f"--target-bits must be a number such as 4.5, not {bits!r}")
        if not (self.has_budget or self.calibrates) and (data is not None or tokens is not None):
            raise QuantkitError(
                f"{self.method} uses no calibration text; leave out --method, or the text"
            )
        if data is not None and not (as_path(data).is_file() or as_path(data).is_dir()):
            raise QuantkitError(
                f"there is no calibration file {str(data)!r}; name a file or a folder"
            )
        if tokens is not None and (type(tokens) is not int or tokens not in _CALIBRATION_TOKENS):
            first, last = _CALIBRATION_TOKENS[0], _CALIBRATION_TOKENS[-1]
            raise QuantkitError(
                f"--calibration-tokens must be from {first} to {last}, not {tokens!r}"
            )

    @property
    def has_budget(self) -> bool:
        return self.budget_bytes is not None or self.target_bits is not None

    @property
    def leaves_format_open(self) -> bool:
        """Whether a budget may choose any format, as neither `bits` nor `scheme` names one."""
        return self.has_budget and self.scheme is None and self.bits is DEFAULT_BITS

    @property
    def budget_bytes(self) -> int | None:
        return None if self.target_size is None else parse_size(self.target_size)


def parse_size(size: int | str) -> int:
    pattern = r"([0-9]{1,18}(?:\.[0-9]{1,18})?)\s*(?:([kmgt])(i?))?b?"
    match = re.fullmatch(pattern, str(size).strip().lower())
    if not match or ("." in match[1] and not match[2]):
        raise QuantkitError(f"write the target size like 4.5GB, 900MiB or 120000000, not {size!r}")
    number, prefix, binary = match.groups()
    return int(Decimal(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))
