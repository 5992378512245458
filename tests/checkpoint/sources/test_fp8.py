import json

import pytest
import torch
from safetensors.torch import save_file

import quantkit
from quantkit import QuantkitError
from quantkit.checkpoint.sources.source import open_source
from tests.support import INDEX, plain_source

NAME = "up.weight"


def fp8_source(folder, shape, suffix, scales, **settings):
    """The scales lie in another shard than their weight."""
    codes = (40 * torch.randn(shape)).to(torch.float8_e4m3fn)
    shards = {"a": {NAME: codes}, "b": {NAME + suffix: scales, "up.input_scale": torch.ones(1)}}
    folder.mkdir()
    for file, tensors in shards.items():
        save_file(tensors, folder / file)
    weight_map = {name: file for file, tensors in shards.items() for name in tensors}
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    config = {"dtype": "float32", "quantization_config": {"quant_method": "fp8", **settings}}
    (folder / "config.json").write_text(json.dumps(config))
    return codes.float()


@pytest.mark.parametrize(
    ("shape", "grid", "block"),
    [
        ((70, 200), (), (70, 200)),
        ((70, 200), (70,), (1, 200)),
        ((70, 200), (70, 1), (1, 200)),
        ((70, 200), (3, 2), (32, 128)),
        ((3, 70, 200), (3, 3, 2), (32, 128)),
        ((3, 70, 200), (3, 1, 200), (70, 1)),
    ],
)
def test_tensor_channel_and_block_scales(tmp_path, shape, grid, block):
    scales, source = torch.rand(grid) + 0.5, tmp_path / "source"
    suffix = "_scale_inv" if block == (32, 128) else "_scale"
    codes = fp8_source(source, shape, suffix, scales, weight_block_size=[32, 128])
    spread = scales.view(*grid, *[1] * (len(shape) - len(grid)))
    spread = spread.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    dense = codes * spread[..., :70, :200]
    ((name, tensor),) = open_source(source).tensors.items()
    assert name == NAME and torch.equal(tensor.whole(), dense)
    assert torch.equal(tensor.read(6120, 20, 9, 200), dense.view(-1, 200)[30:39, 120:140])
    quantkit.quantize_checkpoint(source, tmp_path / "out", overrides={NAME: "int4"})
    stored = quantkit.load_weights(tmp_path / "out")[NAME]
    assert torch.equal(stored.dequantize(), quantkit.quantize(dense).dequantize())
    assert quantkit.verify(tmp_path / "out", source, device="cpu").ok


@pytest.mark.parametrize("settings", [{}, dict(weight_block_size=[64, 64])])
def test_blocks_of_uncertain_size_are_refused(tmp_path, settings):
    fp8_source(tmp_path / "source", (192, 256), "_scale_inv", torch.ones(2, 2), **settings)
    with pytest.raises(QuantkitError, match=f"{NAME}.*weight_block_size"):
        open_source(tmp_path / "source")


@pytest.mark.parametrize("names", [["a.qweight"], ["a.weight", "a.weight_scale"]])
def test_integer_weights_are_refused_without_any_config(tmp_path, names):
    extra = {name: torch.ones(4, 4, dtype=torch.int8) for name in names}
    with pytest.raises(QuantkitError, match=r"already quantized \(a\."):
        open_source(plain_source(tmp_path / "source", **extra))


def test_exponents_stored_as_bytes(tmp_path):
    exponents = torch.randint(120, 130, (70, 4), dtype=torch.uint8)
    codes = fp8_source(tmp_path / "source", (70, 128), "_scale", exponents, quant_method="mxfp8")
    expected = codes * 2.0 ** (exponents.float() - 127).repeat_interleave(32, 1)
    assert torch.equal(open_source(tmp_path / "source").tensors[NAME].whole(), expected)


def test_modelopts_scale_per_channel(tmp_path):
    settings = dict(quant_method="modelopt", quant_algo="FP8_PER_CHANNEL_PER_TOKEN")
    codes = fp8_source(tmp_path / "source", (64, 64), "_scale", s := torch.rand(64), **settings)
    assert torch.equal(open_source(tmp_path / "source").tensors[NAME].whole(), codes * s[:, None])


@pytest.mark.parametrize("name", ["weight_scale_2", "weight_scale_inv", "pre_quant_scale", "bias"])
def test_an_unknown_companion_is_refused_by_name(tmp_path, name):
    extra = {key: torch.ones(()) for key in ("up.weight_scale", f"up.{name}", "up_norm.weight")}
    extra[NAME] = torch.ones(4, 4).to(torch.float8_e4m3fn)
    source = plain_source(tmp_path / "source", **extra)
    if name == "bias":
        assert {"up.bias", "up_norm.weight"} <= open_source(source).tensors.keys()
    else:
        with pytest.raises(QuantkitError, match=f"what up.{name.removesuffix('_inv')} does"):
            open_source(source)
