"""Names and numbers as the terminal and the report page show them."""


def printable(text: str) -> str:
    """Names come from other people's files: spell out whatever a terminal would act on."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def printable_lines(text: str) -> str:
    """The same, but line breaks and tabs stay."""
    return "".join(c if c in "\n\t" else printable(c) for c in text)


def size(nbytes: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes} B"


def number(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)


def some_of(names: list[str], most: int = 12) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
