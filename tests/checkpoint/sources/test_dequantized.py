"""bitsandbytes and GGUF sources. The library of the former comes with the `peers` extra."""

import gc
import json
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import quantkit
from quantkit import QuantkitError
from quantkit.checkpoint.sources.source import open_source
from tests.language import language_model
from tests.support import edit_json, rewrite

pytestmark = pytest.mark.filterwarnings("ignore")
UP = "model.layers.0.mlp.up_proj.weight"


def by_its_library(weight, storage=torch.uint8, **options):
    functional = pytest.importorskip("bitsandbytes").functional
    codes, state = functional.quantize_4bit(weight, quant_storage=storage, **options)
    parts = {name: tensor.clone() for name, tensor in state.as_dict(packed=True).items()}
    return codes, parts, functional.dequantize_4bit(codes, state)


def by_its_description(weight):
    """Any codes, with nested scales. Blocks of both kinds end within rows."""
    codes, bytes_ = torch.randint(16, [count := weight.numel()]), torch.randint(256, [count // 64])
    parts = dict(quant_map=torch.randn(16), nested_quant_map=torch.randn(256), absmax=bytes_.byte())
    parts["nested_absmax"] = torch.rand(-(-len(bytes_) // 50)) / 16
    state = dict(dtype="bfloat16", shape=weight.shape, blocksize=64)
    state |= dict(nested_blocksize=50, nested_offset=0.0625)
    parts["quant_state.bitsandbytes__nf4"] = torch.tensor([*json.dumps(state).encode()]).byte()
    outer = parts["nested_absmax"].repeat_interleave(50)[: len(bytes_)]
    scales = parts["nested_quant_map"][bytes_] * outer + 0.0625
    values = parts["quant_map"][codes].view(-1, 64) * scales[:, None]
    return (16 * codes[::2] + codes[1::2]).byte()[:, None], parts, values.view_as(weight).bfloat16()


def write_bitsandbytes(folder, writer=by_its_description):
    expected = {}

    def pack(tensors, _):
        for key in [key for key in tensors if key.endswith("_proj.weight")]:
            tensors[key], parts, expected[key] = writer(tensors[key])
            tensors |= {f"{key}.{name}": part for name, part in parts.items()}

    rewrite(language_model(folder, dtype=torch.bfloat16) / "model.safetensors", pack)
    settings = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    edit_json(folder / "config.json", lambda c: c.update(quantization_config=settings))
    return expected


@pytest.mark.parametrize(
    "writer",
    [
        by_its_description,
        partial(by_its_library, quant_type="nf4", compress_statistics=True),
        partial(by_its_library, quant_type="nf4", blocksize=128),
        partial(by_its_library, quant_type="fp4", storage=torch.bfloat16),
    ],
)
def test_bitsandbytes_is_quantized_from_its_values(writer, tmp_path):
    expected = write_bitsandbytes(source := tmp_path / "source", writer)
    tensors = open_source(source).tensors
    assert len(expected) == 14 and all(tensors[k].whole().equal(w) for k, w in expected.items())
    assert tensors[UP].read(77 * 96 + 5, 30, 41, 96).equal(expected[UP][77:118, 5:35])
    with pytest.raises(QuantkitError, match="run `quantkit quantize"):
        quantkit.convert(source, tmp_path / "out", "quantkit")
    assert "stays lost" in quantkit.quantize_checkpoint(source, tmp_path / "out", 8).notes[0]
    assert quantkit.verify(tmp_path / "out", source, device="cpu").ok


def test_bitsandbytes_stores_a_conv1d_as_a_linear_layer(tmp_path):
    source, expected = language_model(tmp_path / "source", "GPT2", torch.bfloat16), {}

    def pack(tensors, _):
        for key in [key for key in tensors if ".c_" in key and key.endswith("weight")]:
            tensors[key], parts, values = by_its_description(tensors[key].t())
            tensors |= {f"{key}.{name}": part for name, part in parts.items()}
            expected[key] = values.t()

    rewrite(source / "model.safetensors", pack)
    tensors = open_source(source).tensors
    assert len(expected) == 8 and all(tensors[k].whole().equal(w) for k, w in expected.items())
    quantkit.quantize_checkpoint(source, tmp_path / "out", 8, method="rtn")
    assert quantkit.verify(tmp_path / "out", source, device="cpu").ok


@pytest.mark.parametrize(
    "part", ["", ".absmax", ".nested_absmax", ".quant_state.bitsandbytes__nf4"]
)
def test_a_short_part_is_refused(part, tmp_path):
    write_bitsandbytes(tmp_path)
    rewrite(tmp_path / "model.safetensors", lambda t, _: t.update({UP + part: t[UP + part][1:]}))
    with pytest.raises(QuantkitError, match=f"{UP} is no whole bitsandbytes weight"):
        open_source(tmp_path)


def write_gguf(folder, change=lambda writer, tensors: None, kind="Llama"):
    """A model in Q4_0. Returns the file and the dense weights that it means."""
    gguf = pytest.importorskip("gguf")
    model, arch = language_model(folder / "model", kind, num_hidden_layers=1), kind.lower()
    writer = gguf.GGUFWriter(path := folder / "model.gguf", arch)
    sizes = {"block_count": 1, "embedding_length": 96, "feed_forward_length": 160}
    sizes |= {"attention.head_count": 2, "attention.head_count_kv": 1, "context_length": 1 << 17}
    for name, size in (sizes | {"rope.dimension_count": 48, "attention.key_length": 48}).items():
        writer.add_uint32(f"{arch}.{name}", size)
    writer.add_name("tiny")
    writer.add_rope_freq_base(5e5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "</s>", *(chr(256 + n) for n in range(98))])
    writer.add_token_scores([0.0] * 101)
    writer.add_token_types([2, 3, 3, *[1] * 98])
    writer.add_unk_token_id(0), writer.add_bos_token_id(1), writer.add_eos_token_id(2)
    names, tensors, expected = gguf.get_tensor_name_map(gguf.MODEL_ARCH[arch.upper()], 1), {}, {}
    for key, weight in load_file(model / "model.safetensors").items():
        kind = gguf.GGMLQuantizationType["Q4_0" if weight.ndim == 2 else "F32"]
        data = gguf.quantize(weight.numpy(), kind)
        expected[key] = torch.tensor(gguf.dequantize(data, kind)).bfloat16()
        if "q_proj" in key or "k_proj" in key:  # llama.cpp interleaves the halves of each head
            data = data.reshape(-1, 2, 24, data.shape[1]).swapaxes(1, 2).reshape(data.shape)
        tensors[names.get_name(key, [".weight"])] = data, kind
    change(writer, tensors)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    return path, expected


def test_gguf_is_quantized_from_its_values(tmp_path):
    path, expected = write_gguf(tmp_path)
    with pytest.raises(QuantkitError, match="run `quantkit quantize"):
        quantkit.convert(path, tmp_path / "out", "quantkit")
    with pytest.raises(QuantkitError, match="run `quantkit quantize"):
        quantkit.load(path)
    source = open_source(path)
    found, scratch = {key: t.whole() for key, t in source.tensors.items()}, source.path
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    del source
    gc.collect()
    assert not scratch.exists()
    summary = quantkit.quantize_checkpoint(path, tmp_path / "out", 8)
    assert "Q4_0 weights were dequantized" in summary.notes[1]
    assert quantkit.verify(tmp_path / "out", path, device="cpu").ok
    assert len(transformers.AutoTokenizer.from_pretrained(tmp_path / "out")) == 101
    assert quantkit.load(tmp_path / "out", "cpu")(torch.arange(4)[None]).logits.isfinite().all()


def test_gemma_scales_its_attention_as_llama_cpp_does(tmp_path):
    path, _ = write_gguf(tmp_path, kind="Gemma2")
    assert open_source(path).config["query_pre_attn_scalar"] == 48


def test_the_scaling_of_positions_is_kept(tmp_path):
    plain = 5e5 ** (-np.arange(0, 48, 2) / 48)
    blend = ((8192 * plain / (2 * np.pi) - 1) / 3).clip(0, 1)
    divisors = (1 / ((1 - blend) / 32 + blend)).astype(np.float32)
    path, _ = write_gguf(tmp_path, lambda _, t: t.update({"rope_freqs.weight": (divisors, None)}))
    quantkit.quantize_checkpoint(path, tmp_path / "out", 8)
    found = quantkit.load(tmp_path / "out", "cpu").model.rotary_emb.inv_freq
    np.testing.assert_allclose(found, plain / divisors, rtol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _, tensors: tensors.pop("blk.0.ffn_up.weight"), f"finds no {UP}"),
        (lambda writer, _: writer.add_string("llama.rope.scaling.type", "yarn"), "drop its yarn"),
        (lambda writer, _: writer.add_float32("llama.rope.scale_linear", 4), "drop its linear"),
        (lambda writer, _: writer.add_rope_scaling_factor(4), "drop its linear"),
        (
            lambda _, t: t.update({"blk.0.attn_v.bias": (np.ones(48, np.float32), None)}),
            r"drop .* \*\.bias",
        ),
        (
            lambda _, t: t.update({"blk.0.attn_v.scale": (np.ones(1, np.float32), None)}),
            r"drop .* \*\.scale",
        ),
        (lambda writer, _: writer.add_uint16("split.count", 2), "llama-gguf-split --merge"),
        (
            lambda _, t: t.update({"rope_freqs.weight": (np.full(24, 2, np.float32), None)}),
            "drop its rope_freqs",
        ),
    ],
)
def test_a_gguf_that_would_load_as_another_model_is_refused(change, message, tmp_path):
    with pytest.raises(QuantkitError, match=message):
        open_source(write_gguf(tmp_path, change)[0])
