"""The `quantkit` command. Nothing here imports torch until a command runs."""

import io
import os
import sys
from contextlib import ExitStack, redirect_stdout

from quantkit.display import printable
from quantkit.errors import QuantkitError

from .commands import app


def main() -> None:
    try:
        with ExitStack() as stack:
            if "TORCHELASTIC_RUN_ID" in os.environ and sys.argv[1:2] == ["quantize"]:
                from quantkit.pipeline.ranks import joined

                stack.enter_context(joined())
                if os.environ["RANK"] != "0":  # one result is printed
                    stack.enter_context(redirect_stdout(io.StringIO()))
            app(prog_name="quantkit")
    except (QuantkitError, OSError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
