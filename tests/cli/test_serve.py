import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import pytest
from typer.testing import CliRunner

import quantkit
from quantkit.cli import serve
from quantkit.cli.commands import app
from tests.language import language_model
from tests.support import flip_bit


@pytest.fixture
def checkpoint(tmp_path):
    source = language_model(tmp_path / "source", max_position_embeddings=128, eos_token_id=None)
    quantkit.quantize_checkpoint(source, tmp_path / "ours", method="rtn", device="cpu")
    return tmp_path / "ours"


@contextmanager
def served(checkpoint, *flags, settings=os.environ):
    """A client of the running command, which Ctrl-C then has to end whole."""
    openai = pytest.importorskip("openai")
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    command = [sys.executable, "-m", "quantkit", "serve", checkpoint, "--port", str(port), *flags]
    server, family = psutil.Popen(command, env=settings, start_new_session=True), []
    try:
        while not (
            ears := [
                c.laddr
                for c in server.net_connections()
                if c.laddr[1:] == (port,) and c.status == "LISTEN"
            ]
        ):
            assert server.poll() is None
            time.sleep(0.2)
        assert ears == [("127.0.0.1", port)]
        yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none")
        family = server.children(recursive=True)
        os.killpg(server.pid, signal.SIGINT)
        assert server.wait(60) in (0, 130)
        alive = psutil.wait_procs(family, 30)[1]
        assert not [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)


def assert_greedy_reply(client, checkpoint):
    messages = [{"role": "user", "content": "w3 w4 café"}]
    stream = client.chat.completions.create(
        model=str(checkpoint), messages=messages, temperature=0, max_tokens=12, stream=True
    )
    pieces = [chunk.choices[0].delta.content or "" for chunk in stream if chunk.choices]
    ours = quantkit.generate(checkpoint, messages, max_new_tokens=12, temperature=0, device="cpu")
    assert "".join(pieces).split() == ours.text.split() and sum(map(bool, pieces)) > 1


def test_transformers_streams_our_greedy_reply(checkpoint):
    pytest.importorskip("uvicorn")
    with served(checkpoint, "--engine", "transformers", "--device", "cpu") as client:
        assert_greedy_reply(client, checkpoint)


def test_the_engines_refusal_is_the_commands(checkpoint):
    pytest.importorskip("uvicorn")
    command = [sys.executable, "-m", "quantkit", "serve", checkpoint, "--engine", "transformers"]
    done = subprocess.run([*command, "--no-such-option"], capture_output=True, text=True)
    assert done.returncode == 2 and "Usage: transformers serve" in done.stderr


def test_vllm_comes_first_and_gets_its_options(checkpoint, monkeypatch):
    started = []
    monkeypatch.setattr(serve, "find_spec", bool)
    monkeypatch.setattr(os, "execv", lambda _, command: started.extend(command))
    CliRunner().invoke(app, ["serve", str(checkpoint), "-tp", "2", "--seed=1", "--port", "9"])
    assert started[3:6] == ["vllm.entrypoints.cli.main", "serve", str(checkpoint)]
    assert started[-7:] == ["--host", "127.0.0.1", "--port", "9", "-tp", "2", "--seed=1"]


def test_nothing_starts_without_an_engine_or_with_a_damaged_checkpoint(checkpoint, monkeypatch):
    monkeypatch.setattr(os, "execv", lambda *_: pytest.fail("it started"))
    monkeypatch.setattr(serve, "find_spec", lambda _: None)
    assert "pip install vllm" in str(CliRunner().invoke(app, ["serve", str(checkpoint)]).exception)
    monkeypatch.setattr(serve, "find_spec", bool)
    flip_bit(next(checkpoint.glob("*.safetensors")), "model.norm.weight")
    assert "damaged" in str(CliRunner().invoke(app, ["serve", str(checkpoint)]).exception)
