import json

import pytest
import torch
import xxhash
from safetensors import safe_open

import quantkit
from quantkit import QuantkitError
from tests.support import INDEX, SHARD, UP, edit_json, flip_bit, plain_source, read_all, rewrite


@pytest.fixture
def checkpoint(tmp_path):
    source = plain_source(tmp_path / "source")
    quantkit.quantize_checkpoint(source, tmp_path / "out", zero_point=True, device="cpu")
    return tmp_path / "out"


def test_the_stock_reader_sees_the_documented_format(checkpoint):
    with safe_open(checkpoint / SHARD, "pt") as file:
        entry = json.loads(file.metadata()["quantkit"])["tensors"][UP]
    stored = read_all(checkpoint)
    assert (entry["scheme"], entry["shape"], entry["dtype"]) == ("int4-g128-zp", [70, 200], "BF16")
    for suffix, shape, dtype in [
        ("", (18, 4, 128), torch.int8),
        ("_scale", (70, 2), torch.bfloat16),
        ("_zero", (70, 2), torch.uint8),
    ]:
        part = stored[UP + suffix]
        assert (part.shape, part.dtype) == (shape, dtype)
        data = part.view(torch.uint8).numpy().tobytes()
        assert entry["checksums"][suffix] == xxhash.xxh3_64_hexdigest(data)


def test_weights_are_checked_when_they_are_read(checkpoint):
    flip_bit(checkpoint / SHARD, UP + "_zero")
    weights = quantkit.load_weights(checkpoint)
    assert UP in weights and weights["steps"] == 7
    with pytest.raises(QuantkitError, match=f"{UP}_zero .* checksum"):
        weights[UP]


def test_a_newer_version_is_refused_by_name(checkpoint):
    edit_json(checkpoint / INDEX, lambda index: index["metadata"]["quantkit"].update(version=3))
    with pytest.raises(QuantkitError, match=r"format version 3.*upgrade"):
        quantkit.verify(checkpoint)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [('"sm80"', '"sm999"', "sm999"), ('"_zero":', '"_rest":"0","_zero":', "weight_rest")],
)
def test_an_unknown_feature_is_refused_by_name(checkpoint, old, new, message):
    rewrite(checkpoint / SHARD, lambda _, m: m.update(quantkit=m["quantkit"].replace(old, new)))
    with pytest.raises(QuantkitError, match=f"{message}.*upgrade"):
        quantkit.load_weights(checkpoint)


def test_a_shard_of_a_lookalike_checkpoint_is_refused(checkpoint, tmp_path):
    other = tmp_path / "other"
    quantkit.quantize_checkpoint(plain_source(tmp_path / "tuned"), other, zero_point=True)
    (other / SHARD).replace(checkpoint / SHARD)
    with pytest.raises(QuantkitError, match="another checkpoint"):
        quantkit.load_weights(checkpoint)


@pytest.mark.parametrize("file", [SHARD, INDEX])
def test_a_flipped_bit_in_a_header_is_an_error_or_harmless(checkpoint, file):
    def values():
        weights = quantkit.load_weights(checkpoint).items()
        return {k: w if isinstance(w, torch.Tensor) else w.dequantize() for k, w in weights}

    expected, clean = values(), (checkpoint / file).read_bytes()
    end = 8 + int.from_bytes(clean[:8], "little") if file == SHARD else len(clean)
    refused = 0
    for position in range(0, end, 3):
        damaged = bytearray(clean)
        damaged[position] ^= 1 << position % 8
        (checkpoint / file).write_bytes(damaged)
        try:
            torch.testing.assert_close(values(), expected, rtol=0, atol=0)
        except QuantkitError:
            refused += 1
    assert refused > end // 6
