"""The `quantkit` command. Nothing here imports torch until a command runs."""

import sys

from quantkit.errors import QuantkitError

from .commands import app
from .output import printable


def main() -> None:
    try:
        app(prog_name="quantkit")
    except (QuantkitError, OSError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
