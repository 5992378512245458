"""The `quantkit` command. Nothing here imports torch until a command runs."""

import io
import os
import sys
from contextlib import ExitStack, redirect_stdout

from quantkit.cli.terminal import INTERRUPTED, guarded
from quantkit.display import printable
from quantkit.errors import QuantkitError


def main() -> None:
    # glibc returns freed memory to the system above twice the largest block that it has seen freed,
    # up to 32 MiB. Without a large one, each block's temporaries would be faulted in afresh.
    # `verify` holds more at once, and stays under 0.5 GiB only with a smaller one.
    bytes((7 if sys.argv[1:2] == ["verify"] else 31) << 20)
    try:
        with guarded(), ExitStack() as stack:
            from quantkit.cli.commands import app

            if "TORCHELASTIC_RUN_ID" in os.environ and sys.argv[1:2] == ["quantize"]:
                from quantkit.running.ranks import joined

                stack.enter_context(joined())
                if os.environ["RANK"] != "0":  # one result is printed
                    stack.enter_context(redirect_stdout(io.StringIO()))
            app(prog_name="quantkit")
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except (QuantkitError, OSError) as error:
        with guarded():
            print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)


def __getattr__(name: str) -> object:
    """`app` is imported late, so that Ctrl-C is handled from the start."""
    if name != "app":
        raise AttributeError(name)
    from quantkit.cli.commands import app

    return app
