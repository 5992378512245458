"""End cleanly on Ctrl-C or a closed pipe, and keep text from files from driving the terminal."""

import logging
import os
import re
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from types import FrameType
from typing import Any, TextIO

from quantkit.display import printable_lines

INTERRUPTED = 128 + signal.SIGINT


@contextmanager
def guarded() -> Iterator[None]:
    make_record, stdout = logging.getLogRecordFactory(), _Stream(sys.stdout)

    def plain_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        uncoloured = re.sub(r"\x1b\[[0-9;]*m", "", record.getMessage())
        record.msg, record.args = printable_lines(uncoloured), ()
        return record

    with ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, _interrupt))
        logging.setLogRecordFactory(plain_record)
        stack.callback(logging.setLogRecordFactory, make_record)
        stack.callback(setattr, warnings, "formatwarning", warnings.formatwarning)
        warnings.formatwarning = _format_warning
        stack.enter_context(redirect_stdout(stdout))
        stack.enter_context(redirect_stderr(_Stream(sys.stderr)))
        stack.callback(stdout.flush)  # a full disk must show now, not as the interpreter ends
        yield


def _format_warning(message: object, *_: object, **__: object) -> str:
    return f"warning: {printable_lines(str(message).removeprefix('quantkit: '))}\n"


def _interrupt(_: int, frame: FrameType | None) -> None:
    # Within an import, extension modules turn the exception into a crash or another error.
    if any("importlib" in outer.f_code.co_filename for outer, _ in traceback.walk_stack(frame)):
        os._exit(INTERRUPTED)
    raise KeyboardInterrupt


class _Stream:
    """Once nobody reads it, it takes text and drops it. So the exit status is still the job's."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        encoding = self._stream.encoding or "utf-8"
        spelt = str.encode(text, encoding, "backslashreplace").decode(encoding)
        self._attempt(self._stream.write, spelt)
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, action: Callable[..., object], *args: str) -> None:
        try:
            action(*args)
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
            if not isinstance(error, BrokenPipeError):
                raise

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
