import json

import pytest
import torch
from safetensors.torch import save_file

from quantkit import QuantkitError
from quantkit.checkpoint.source import open_source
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
        ("two.safetensors", lambda data: data + b"x", "two.safetensors is too long"),
        ("two.safetensors", lambda _: b"version https://git-lfs.github.com/", "git lfs pull"),
        ("two.safetensors", lambda data: data.replace(b"[4,4]", b"[4,5]"), "header entry for b"),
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
