import json
import os

import pytest
import torch
from safetensors.torch import save_file

import quantkit
from quantkit import QuantkitError
from quantkit.checkpoint import tensor_file
from quantkit.checkpoint.sources.source import open_source
from tests.support import INDEX, UP, edit_json, plain_source, read_all


@pytest.fixture
def sharded(tmp_path):
    save_file({"a": torch.randn(4, 4)}, tmp_path / "one.safetensors")
    save_file({"b": torch.randn(4, 4)}, tmp_path / "two.safetensors")
    weight_map = {"a": "one.safetensors", "b": "two.safetensors"}
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    return tmp_path


def test_reads_what_the_stock_library_wrote(tmp_path):
    folder = plain_source(tmp_path / "modèle one")
    tensors = open_source(folder).tensors
    torch.testing.assert_close(
        {name: tensor.whole() for name, tensor in tensors.items()}, read_all(folder), rtol=0, atol=0
    )


def test_reads_a_band_of_columns(tmp_path):
    folder = plain_source(tmp_path / "source")
    band = open_source(folder).tensors[UP].read(5, 9, runs=70, stride=200)
    assert torch.equal(band, read_all(folder)[UP][:, 5:14])


def test_an_index_hides_a_duplicate_file(sharded):
    save_file({"c": torch.zeros(1)}, sharded / "consolidated.safetensors")
    assert set(open_source(sharded).tensors) == {"a", "b"}


def test_a_config_saved_on_windows(sharded):
    (sharded / "config.json").write_bytes(b'\xef\xbb\xbf{\r\n"a": 1}')
    assert open_source(sharded).config == {"a": 1}


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("two.safetensors", lambda data: data[:-1], "two.safetensors is truncated"),
        ("two.safetensors", lambda data: data[:20], "two.safetensors is truncated"),
        ("two.safetensors", lambda data: data + b"x", "two.safetensors .* not fully covered"),
        ("two.safetensors", lambda _: b"version https://git-lfs.github.com/", "git lfs pull"),
        (
            "two.safetensors",
            lambda data: data.replace(b"[4,4]", b"[4,5]"),
            "two.safetensors .* invalid shape",
        ),
        (INDEX, lambda data: data[:-1], "not valid JSON"),
        (INDEX, lambda data: data.replace(b"two", b"../two"), "outside its folder"),
        (INDEX, lambda data: data.replace(b"two", b"three"), "three.safetensors is missing"),
        (INDEX, lambda data: data.replace(b'"b"', b'"c"'), "holds b, but"),
    ],
)
def test_a_broken_source_is_named(sharded, file, change, message):
    (sharded / file).write_bytes(change((sharded / file).read_bytes()))
    with pytest.raises(QuantkitError, match=message):
        open_source(sharded)


def test_an_index_that_promises_too_much(sharded):
    edit_json(sharded / INDEX, lambda index: index["weight_map"].update(c="one.safetensors"))
    with pytest.raises(QuantkitError, match="puts c in one"):
        open_source(sharded)


def test_fp8_is_not_mistaken_for_dense_weights(tmp_path):
    folder = plain_source(tmp_path / "source", w=torch.zeros(4, 4, dtype=torch.float8_e4m3fn))
    with pytest.raises(QuantkitError, match="has no scale"):
        open_source(folder)


def test_a_cache_of_links_with_templates_and_windows_files(tmp_path):
    blobs, snapshot = plain_source(tmp_path / "blobs"), tmp_path / "snap shot é"
    (blobs / "LICENSE").write_text("free")
    (blobs / "tokenizer_config.json").write_bytes('{"a": "é"}'.encode("utf-16"))
    (blobs / "consolidated.safetensors").write_text("never read")
    (snapshot / "additional_chat_templates").mkdir(parents=True)
    (snapshot / "additional_chat_templates" / "tools.jinja").write_text("{{ tools }}")
    for blob in blobs.iterdir():
        (snapshot / blob.name).symlink_to(blob)
    quantkit.quantize_checkpoint(snapshot, output := tmp_path / "sortie é")
    assert (output / "tokenizer_config.json").read_bytes() == '{"a": "é"}'.encode()
    assert (output / "additional_chat_templates" / "tools.jinja").read_text() == "{{ tools }}"
    assert (output / "LICENSE").read_text() == "free"
    assert not any(path.is_symlink() or "consolidated" in path.name for path in output.iterdir())
    assert quantkit.verify(output, snapshot, device="cpu").ok


@pytest.mark.parametrize("limit", ["MAX_TENSORS", "MAX_JSON_BYTES"])
def test_limits(sharded, monkeypatch, limit):
    monkeypatch.setattr(tensor_file, limit, 1)
    with pytest.raises(QuantkitError, match="over the limit of 1"):
        open_source(sharded)


def test_a_header_over_the_librarys_limit(tmp_path):
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write((100_000_001).to_bytes(8, "little"))
        file.truncate(100_000_009)
    with pytest.raises(QuantkitError, match="header too large"):
        open_source(tmp_path)


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(plain_source(tmp_path / "source"))
    quantkit.quantize_checkpoint("~/source", "~/out")
    assert quantkit.verify("~/out", "~/source", report="~/page.html", device="cpu").ok
    quantkit.convert("~/out", "~/dense")
    assert sorted(os.listdir(tmp_path)) == ["dense", "out", "page.html", "source"]
