"""Each format of version 2 in whole models: written, checked, loaded, run and saved again."""

import json

import pytest
import torch
import transformers
from safetensors import safe_open

import quantkit
from quantkit.checkpoint import blocks, wide
from quantkit.schemes import FORMATS
from tests.causal import decode, distance, packed_and_dense, replayed
from tests.support import INDEX, SHARD, logits, plain_source, read_all, saved_model

NEWER = [name for name, kind in FORMATS.items() if kind.format_version == 2]
KINDS = [("mixtral", name) for name in NEWER] + [("llama", "nvfp4"), ("gpt2", "nvfp4")]


def versions(folder):
    config, index = (json.loads((folder / name).read_text()) for name in ("config.json", INDEX))
    with safe_open(folder / SHARD, "pt") as shard:
        manifest = json.loads(shard.metadata()["quantkit"])
    in_config = config["quantization_config"]["format_version"]
    return {in_config, index["metadata"]["quantkit"]["version"], manifest["version"]}


@pytest.mark.parametrize(("kind", "scheme"), KINDS)
def test_a_model_computes_what_its_dense_export_does(tmp_path, kind, scheme, device):
    source, out = saved_model(tmp_path / "source", kind), tmp_path / "out"
    quantkit.quantize_checkpoint(source, out, method="rtn", scheme=scheme, embeddings=scheme)
    assert versions(out) == {2}
    assert not quantkit.verify(out, source, device="cpu").faults
    quantkit.convert(out, tmp_path / "dense", to="dense")
    dense = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "dense")
    model = quantkit.load(out, device=device)
    torch.testing.assert_close(logits(model), logits(dense), atol=2e-5, rtol=1e-4)
    model.save_pretrained(tmp_path / "again")
    before, after = read_all(out), read_all(tmp_path / "again")
    packed = [key for key, part in before.items() if "_scale" in key or part.dtype == torch.int8]
    assert all(torch.equal(before[key], after[key]) for key in packed)


def test_the_released_schemes_stay_in_version_1(tmp_path):
    source, out = saved_model(tmp_path / "source"), tmp_path / "out"
    quantkit.quantize_checkpoint(source, out, method="rtn", scheme="int4-g64-zp", embeddings=8)
    assert versions(out) == {1}
    table = quantkit.load_weights(out)["model.embed_tokens.weight"]
    assert table.scheme.name == "int8-g64-zp"


def test_loading_and_packing_in_memory_give_what_the_command_does(tmp_path):
    source, out = saved_model(tmp_path / "source", dtype=torch.bfloat16), tmp_path / "out"
    quantkit.quantize_checkpoint(source, out, method="rtn", scheme="nvfp4")
    load, config = transformers.AutoModelForCausalLM.from_pretrained, quantkit.QuantkitConfig
    expected = logits(quantkit.load(out, device="cpu"))
    for model in (
        quantkit.quantize_model(load(source), scheme="nvfp4"),
        load(source, quantization_config=config(scheme="nvfp4")),
    ):
        assert torch.equal(logits(model), expected)
        assert next(model.model.layers[0].mlp.parameters()).dtype == torch.bfloat16


@pytest.mark.parametrize("scheme", ["nvfp4", "int5-pc"])
def test_blocks_and_slabs_share_the_scale_of_the_whole(tmp_path, monkeypatch, scheme):
    monkeypatch.setattr(wide, "SLAB", 128)
    monkeypatch.setattr(blocks, "rows_per_piece", lambda *_: 64)
    weight = torch.randn(130, 300) * torch.logspace(-7, 0, 130)[:, None]
    source = plain_source(tmp_path / "source", **{"layers.1.up.weight": weight})
    quantkit.quantize_checkpoint(source, tmp_path / "out", method="rtn", scheme=scheme)
    stored = quantkit.load_weights(tmp_path / "out")["layers.1.up.weight"]
    whole = quantkit.quantize(weight, scheme=scheme)
    assert torch.equal(stored.scales, whole.scales)
    assert torch.equal(stored.dequantize(), whole.dequantize())
    assert not quantkit.verify(tmp_path / "out", source, device="cpu").faults


@pytest.mark.parametrize(("kind", "scheme"), [("llama", "nvfp4"), ("gpt_oss", "mxfp4")])
def test_the_fast_path_gives_the_dense_models_logits(kind, scheme, fast):
    dtype = torch.float32 if fast == "cpu" else torch.float16
    model, dense = packed_and_dense(kind, fast, dtype, scheme)
    tokens, expected = decode(dense, 5)
    assert distance(decode(model, 5, follow=tokens)[1], expected) < (
        1e-4 if fast == "cpu" else 0.01
    )
    assert replayed(model)
