import logging
import os
import signal
import subprocess
import sys
import warnings

import pytest

import quantkit
from quantkit.cli.terminal import guarded
from tests.support import SHARD, UP, flip_bit, plain_source

COMMAND = [sys.executable, "-m", "quantkit"]


def test_a_closed_pipe_leaves_the_status_and_a_full_disk_is_an_error(tmp_path):
    quantkit.quantize_checkpoint(plain_source(tmp_path / "source"), output := tmp_path / "out")
    reader, writer = os.pipe()
    os.close(reader)
    verify = [*COMMAND, "verify", output, "--device", "cpu"]
    assert subprocess.run(verify, stdout=writer, stderr=writer).returncode == 0
    flip_bit(output / SHARD, UP)
    assert subprocess.run(verify, stdout=writer, stderr=writer).returncode == 1
    os.close(writer)
    with open("/dev/full", "w") as full:
        done = subprocess.run([*COMMAND, "--version"], stdout=full, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (2, b"error: [Errno 28] No space left on device\n")


@pytest.mark.parametrize("module", ["typer", "torch._C"])
def test_ctrl_c_during_start_up(tmp_path, module):
    code = (
        "import os, runpy, sys\n"
        f"sys.addaudithook(lambda e, a: e == 'import' and a[0] == {module!r}"
        f" and os.kill(os.getpid(), {signal.SIGINT}))\n"
        "runpy.run_module('quantkit', run_name='__main__')"
    )
    done = subprocess.run([sys.executable, "-c", code, "inspect", tmp_path], capture_output=True)
    assert (done.returncode, done.stderr) == (130, b"")


def test_warnings_and_logs_cannot_drive_the_terminal(caplog):
    with guarded():
        logging.getLogger("a library").warning("\x1b[1mname\x1b[0m %s", "\x1b]0;title\x07")
        shown = warnings.formatwarning("\x1b[2J", UserWarning, "file", 1)
    assert (caplog.messages, shown) == ([r"name \x1b]0;title\x07"], "warning: \\x1b[2J\n")
