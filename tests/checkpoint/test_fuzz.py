"""Any one value of an index, header or manifest, replaced or removed."""

import json
import shutil

import pytest
import torch
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

import quantkit
from quantkit import QuantkitError
from quantkit.checkpoint.sources.source import open_source
from tests.support import INDEX, SHARD, UP, plain_source

WORDS = ["", "..", "a/b", "\0", "\ud800", "x" * 300, "F16", "I8", "int8", "int4-g32", SHARD, UP]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 2**70) | st.floats() | st.sampled_from(WORDS),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner),
    max_leaves=3,
)


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def mutate(value, data):
    found = list(places(value))
    owner, key = found[data.draw(st.integers(0, len(found) - 1))]
    if data.draw(st.integers(0, 3)):
        owner[key] = data.draw(VALUES)
    else:
        del owner[key]
    return value


def values(folder):
    weights = quantkit.load_weights(folder).items()
    return {k: w if isinstance(w, torch.Tensor) else w.dequantize() for k, w in weights}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzz")
    source = plain_source(folder / "source")
    quantkit.quantize_checkpoint(source, folder / "clean", zero_point=True, device="cpu")
    return folder / "clean"


@pytest.mark.parametrize("part", ["index", "header", "manifest", "manifest with a new checksum"])
@settings(max_examples=200)
@given(data=st.data())
def test_a_right_result_or_a_clear_error(clean, part, data):
    folder = shutil.copytree(clean, clean.with_name("damaged"), dirs_exist_ok=True)
    index, shard = json.loads((clean / INDEX).read_text()), (clean / SHARD).read_bytes()
    end = 8 + int.from_bytes(shard[:8], "little")
    header = json.loads(shard[8:end])
    if part.startswith("manifest"):
        manifest = json.dumps(mutate(json.loads(header["__metadata__"]["quantkit"]), data))
        header["__metadata__"]["quantkit"] = manifest
        if part != "manifest":  # as a faulty writer would leave it
            checksum = xxhash.xxh3_64_hexdigest(manifest.encode())
            index["metadata"]["quantkit"]["shards"][SHARD] = checksum
    else:
        mutate(index if part == "index" else header, data)
    text = json.dumps(header).encode()
    (folder / SHARD).write_bytes(len(text).to_bytes(8, "little") + text + shard[end:])
    (folder / INDEX).write_text(json.dumps(index))
    try:
        found = values(folder)
    except QuantkitError as error:
        assert "damaged" in str(error)  # the folder's name
        found = None
    else:
        torch.testing.assert_close(found, values(clean), rtol=0, atol=0)
    try:
        report = quantkit.verify(folder, clean.with_name("source"), device="cpu")
    except QuantkitError as error:
        assert "upgrade" in str(error)
    else:
        assert found is not None or not report.ok


@given(data=st.data())
def test_the_index_of_a_source(clean, data):
    folder = clean.with_name("sharded")
    folder.mkdir(exist_ok=True)
    shutil.copy(clean.with_name("source") / "model.safetensors", folder / SHARD)
    names = open_source(folder / SHARD).tensors.keys()
    index = {"metadata": {"total_size": 1}, "weight_map": dict.fromkeys(names, SHARD)}
    (folder / INDEX).write_text(json.dumps(mutate(index, data)))
    try:
        assert open_source(folder).tensors.keys() == names
    except QuantkitError as error:
        assert "sharded" in str(error)
