"""Runs are really killed: each is a forked child that sends itself SIGKILL."""

import errno
import json
import os
import signal
import subprocess
import sys

import pytest
import torch

import quantkit
from quantkit import QuantkitError
from quantkit.checkpoint import blocks, writer
from quantkit.checkpoint.tensor_file import StoredTensor
from quantkit.quantization import writing
from tests.support import INDEX, UP, contents, plain_source, rewrite, saved_model

DISK_EVENTS = {"open", "os.rename", "os.mkdir", "os.remove", "os.rmdir", "fcntl.flock"}


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "rows_per_piece", lambda k, device: 32)
    monkeypatch.setattr(writer, "SHARD_BYTES", 9000)
    source = plain_source(tmp_path / "source")
    run(source, tmp_path / "clean")
    return source


def run(source, output, **options):
    return quantkit.quantize_checkpoint(source, output, device="cpu", **options)


def killed_at(step, source, output, **options):
    """Whether the run came as far as its `step`th use of the file system."""
    if not (child := os.fork()):
        countdown = iter(range(step, -1, -1))

        def watch(event, _):
            if event in DISK_EVENTS and not next(countdown, 0):
                os.kill(os.getpid(), signal.SIGKILL)

        try:
            torch.set_num_threads(1)  # the parent's thread pool is not inherited
            sys.addaudithook(watch)
            run(source, output, **options)
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


def is_complete(folder):
    index = folder / INDEX
    shards = json.loads(index.read_text())["weight_map"].values() if index.exists() else [INDEX]
    return all((folder / shard).exists() for shard in shards)


def stopped_late(source, output, monkeypatch):
    """The disk fills up at the last tensor, `steps`."""
    write = StoredTensor.write

    def write_until_full(self, *args):
        if self.spec.dtype == torch.int64:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(self, *args)

    with monkeypatch.context() as patch:
        patch.setattr(StoredTensor, "write", write_until_full)
        with pytest.raises(QuantkitError, match=r"No space left.*resume"):
            run(source, output)
    assert not output.exists()


def test_a_run_killed_anywhere_ends_with_the_bytes_of_a_clean_one(source, tmp_path):
    clean, output = contents(tmp_path / "clean"), tmp_path / "out"
    run(source, output, bits=8)
    earlier, step, resumed = contents(output), 0, 0
    while killed_at(step, source, output, overwrite=True):
        if is_complete(output):  # as another tool would find it
            assert {p.name: p.read_bytes() for p in output.glob("[!.]*")} in (earlier, clean)
        quantkit.load_weights(output)
        assert contents(output) in (earlier, clean)
        for partial in tmp_path.glob(".out.partial/run-*/new"):
            try:
                quantkit.load_weights(partial)
            except QuantkitError:
                continue
            assert contents(partial) == clean
        resumed += "Resumed" in str(run(source, output, overwrite=True).notes)
        assert contents(output) == clean
        assert not list(tmp_path.glob(".*"))
        run(source, output, bits=8, overwrite=True)
        step += 2
    assert step > 60 and resumed > 10


def test_only_missing_or_damaged_tensors_are_made_again(source, tmp_path, monkeypatch):
    stopped_late(source, tmp_path / "out", monkeypatch)
    shard = next(tmp_path.glob(".out.partial/*/new/model-00001-*"))
    shard.write_bytes(shard.read_bytes()[:-1] + b"?")
    made, round_weight = set(), writing.round_weight
    monkeypatch.setattr(
        writing, "round_weight", lambda e, w: made.add(e.name) or round_weight(e, w)
    )
    run(source, tmp_path / "out")
    assert made == {"layers.0.down.weight"}
    assert contents(tmp_path / "out") == contents(tmp_path / "clean")


@pytest.mark.parametrize("options", [{}, dict(method="absmax")])
def test_parts_of_another_job_are_not_reused(source, tmp_path, monkeypatch, options):
    stopped_late(source, tmp_path / "out", monkeypatch)
    if not options:  # other values, under the same name, size and modification time
        before = (path := source / "model.safetensors").stat()
        rewrite(path, lambda tensors, _: tensors[UP].neg_())
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "Resumed" not in str(run(source, tmp_path / "out", **options).notes)
    run(source, tmp_path / "fresh", **options)
    assert (
        contents(tmp_path / "out") == contents(tmp_path / "fresh") != contents(tmp_path / "clean")
    )


def test_ranks_share_the_work_and_give_the_bytes_of_one_process(tmp_path, device):
    source = saved_model(tmp_path / "source", "mixtral")
    summary = quantkit.quantize_checkpoint(source, tmp_path / "one", device=device)
    # `python -m quantkit`, but telling which rank writes each tensor.
    (script := tmp_path / "watched.py").write_text(
        "import os, runpy\n"
        "from quantkit.checkpoint.journal import Journal\n"
        "note, rank = Journal.note, os.environ['RANK']\n"
        "Journal.note = lambda self, e: (os.write(2, f'<{rank}>'.encode()), note(self, e))\n"
        "runpy.run_module('quantkit', run_name='__main__')\n"
    )
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += [script, "quantize", source, tmp_path / "two", "--device", device]
    package_root = os.path.dirname(quantkit.__path__[0])
    path = os.pathsep.join([package_root, *sys.path])
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": path}
    result = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("bits per packed weight") == 1
    shares = [result.stderr.count(f"<{rank}>") for rank in range(2)]
    assert sum(shares) == len(summary.tensors) and min(shares) > 10
    assert contents(tmp_path / "two") == contents(tmp_path / "one")


def test_a_torn_line_of_the_journal_is_ignored(source, tmp_path, monkeypatch):
    stopped_late(source, tmp_path / "out", monkeypatch)
    journal = next(tmp_path.glob(".out.partial/*/journal-0"))
    journal.write_text(journal.read_text()[:-5])
    assert "Resumed" in run(source, tmp_path / "out").notes[-1]
    assert contents(tmp_path / "out") == contents(tmp_path / "clean")


def test_a_source_that_changes_during_the_run(source, tmp_path, monkeypatch):
    round_weight = writing.round_weight

    def touching(*args):
        os.utime(source / "model.safetensors", (1, 1))
        return round_weight(*args)

    monkeypatch.setattr(writing, "round_weight", touching)
    with pytest.raises(QuantkitError, match="changed while"):
        run(source, tmp_path / "out")
    assert not (tmp_path / "out").exists()
