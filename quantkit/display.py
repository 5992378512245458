"""Names and numbers as the terminal and the report page show them."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from quantkit.verification.comparison import TensorError

ERROR_COLUMNS = "scheme", "max error", "relative", "SQNR dB", "bound"


def printable(text: str) -> str:
    """Names come from other people's files: spell out whatever a terminal would act on."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def size(nbytes: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes} B"


def number(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)


def error_cells(tensor: "TensorError") -> list[str]:
    """Its name, and then the `ERROR_COLUMNS`."""
    return [
        tensor.name,
        tensor.scheme,
        number(tensor.max_error, ".3g"),
        number(tensor.relative_error, ".4f"),
        number(tensor.sqnr_db, ".1f"),
        "within" if tensor.within_bound else "EXCEEDED",
    ]
