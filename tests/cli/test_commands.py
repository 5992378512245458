import json
import subprocess
import sys

import pytest
import torch

import quantkit
from quantkit.cli import main
from tests.language import language_model, write_text
from tests.support import SHARD, UP, flip_bit, plain_source, read_all


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    plain_source(tmp_path / "source", **{"\x1b[2J[red].weight": torch.randn(8, 64)})

    def run(command):
        monkeypatch.setattr(sys, "argv", ["quantkit", *command.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


def test_the_whole_job_as_json(run, tmp_path):
    status, out, err = run("quantize source out --bits 8 --set *.up.*=int4-g32 --json")
    schemes = {tensor["name"]: tensor["scheme"] for tensor in json.loads(out)["tensors"]}
    assert (status, schemes[UP], schemes["layers.0.down.weight"]) == (0, "int4-g32", "int8-pc")
    assert "Quantizing" in err
    assert json.loads(run("inspect out --json")[1])["tensors"] == json.loads(out)["tensors"]
    status, out, _ = run("verify out --against source --device cpu --json")
    assert status == 0 and json.loads(out)["ok"]
    assert run("convert out dense --to dense")[0] == 0
    assert read_all(tmp_path / "dense").keys() == read_all(tmp_path / "source").keys()


def test_a_fault_exits_with_1_and_stops_a_conversion(run, tmp_path):
    run("quantize source out")
    flip_bit(tmp_path / "out" / SHARD, UP)
    status, out, _ = run("verify out --device cpu")
    assert status == 1 and f"fault: {UP}" in out and "FAILED" in out
    status, _, err = run("convert out dense --to dense")
    assert status == 2 and UP in err and not (tmp_path / "dense").exists()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("quantize ./nowhere out", "no file or folder"),
        ("quantize source source --overwrite", "holds the source"),
        ("quantize source out --bits 7", "bits must be 3, 4, 5, 6 or 8"),
        ("quantize source out --bits 4 --scheme nl4", "--scheme takes the place of --bits"),
        ("quantize source out --embeddings fp4", "for the embeddings, 'fp4' is not a scheme"),
        ("quantize source out --set int8", "GLOB=SCHEME"),
        ("verify source", "not a quantkit checkpoint"),
        ("convert source out --to gguf", "gguf"),
    ],
)
def test_bad_input_exits_with_2(run, command, message):
    status, out, err = run(command)
    assert (status, out) == (2, "") and message in err


def test_names_cannot_drive_the_terminal(run):
    run("quantize source out")
    for command in ("inspect out", "verify out --against source --device cpu"):
        out = run(command)[1]
        assert "\x1b" not in out and r"\x1b[2J[red].weight" in out


def test_help_does_not_import_torch(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "quantkit", "quantize", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True, cwd=tmp_path)
    assert "--group-size" in result.stdout
    assert "typer" in result.stderr and "torch" not in result.stderr


def test_every_public_name_resolves():
    assert [getattr(quantkit, name).__name__.split(".")[-1] for name in quantkit.__all__] == (
        quantkit.__all__
    )


def test_calibrate_to_a_size_and_gate_on_quality(run, tmp_path):
    language_model(tmp_path / "lm")
    write_text(tmp_path / "a.txt")
    status, out, _ = run("quantize lm out --method gptq --calibration a.txt --target-size 200kB")
    assert status == 0 and "gptq" in out
    status, out, _ = run("verify out --against lm --text a.txt --max-kl 1e-9 --report a.html")
    assert status == 1 and "same top token" in out and "above the limit of 1e-09" in out
    assert "FAILED" in (tmp_path / "a.html").read_text()
