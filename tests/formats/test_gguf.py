"""GGUF files, read back with the gguf package.

A small script stands in for llama.cpp's converter. Set LLAMA_CPP_CONVERTER to try the real one too.
"""

import os
import shutil
import sys

import numpy as np
import pytest
import torch
import transformers

import quantkit
from quantkit import QuantkitError
from quantkit.formats.gguf import TYPES, encode, ggml_type
from quantkit.formats.gguf_export import find_converter
from quantkit.schemes import Scheme
from tests import zoo
from tests.support import random_weight, saved_model

gguf = pytest.importorskip("gguf")

# It renames, permutes, joins, pads and scales, as the real one does for one model or another.
CONVERTER = """
import glob, sys, gguf, numpy as np
from safetensors.numpy import load_file

folder, _, path, _, dtype = sys.argv[1:]
writer = gguf.GGUFWriter(path, "test")
writer.add_token_list(["a", "é"])
writer.add_rope_freq_base(1e4)
tensors = load_file(glob.glob(f"{folder}/*.safetensors")[0])
for key in [key for key in tensors if "gate_proj" in key]:
    tensors[key] = np.stack([tensors[key], tensors.pop(key.replace("gate", "up"))])
for key, data in tensors.items():
    data = data[::-1] if "q_proj" in key else data * 2 if "1.self_attn.o_proj" in key else data
    data = np.pad(data, ((0, 3), (0, 0))) if "embed" in key else data
    writer.add_tensor(key.removeprefix("model."), np.ascontiguousarray(data))
writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
"""


@pytest.fixture
def converter(tmp_path_factory):
    (script := tmp_path_factory.mktemp("llama") / "convert_hf_to_gguf.py").write_text(CONVERTER)
    return script


def quantized(folder, dtype=torch.float16, **options):
    source = saved_model(folder / "source", dtype=dtype)
    quantkit.quantize_checkpoint(source, folder / "ours", device="cpu", **options)
    return folder / "ours"


def read(path):
    return {
        t.name: (t.tensor_type.name, torch.tensor(gguf.dequantize(t.data, t.tensor_type)))
        for t in gguf.GGUFReader(path).tensors
    }


def values(checkpoint, name):
    return quantkit.load_weights(checkpoint)[f"model.{name}.weight"].dequantize(torch.float32)


@pytest.mark.parametrize(
    ("options", "kind"),
    [({}, "Q4_0"), ({"bits": 8}, "Q8_0"), ({"group_size": 32, "zero_point": True}, "Q4_1")],
)
def test_our_codes_arrive_unrounded_wherever_the_rows_went(options, kind, converter, tmp_path):
    ours = quantized(tmp_path, embeddings=options.get("bits", 4), **options)
    summary = quantkit.convert(ours, tmp_path / "m.gguf", "gguf", converter=converter)
    tensors = read(tmp_path / "m.gguf")
    expected = {
        "layers.0.self_attn.q_proj": values(ours, "layers.0.self_attn.q_proj").flip(0),
        "layers.1.mlp.down_proj": values(ours, "layers.1.mlp.down_proj"),
        "layers.1.mlp.gate_proj": torch.stack(
            [values(ours, f"layers.1.mlp.{name}_proj") for name in ("gate", "up")]
        ),
        "embed_tokens": torch.cat([values(ours, "embed_tokens"), torch.zeros(3, 96)]),
    }
    for name, weight in expected.items():
        assert tensors[f"{name}.weight"][0] == kind
        tolerance = 1e-4 if kind == "Q4_1" else 0  # its offset is rounded to float16
        torch.testing.assert_close(tensors[f"{name}.weight"][1], weight, rtol=0, atol=tolerance)
    assert tensors["layers.1.self_attn.o_proj.weight"][0] == "F16"
    assert [note.partition(": ")[2] for note in summary.notes] == [
        "model.layers.1.self_attn.o_proj.weight."
    ]
    assert summary.stored_bytes == (tmp_path / "m.gguf").stat().st_size
    fields = gguf.GGUFReader(tmp_path / "m.gguf").fields
    assert fields["tokenizer.ggml.tokens"].contents() == ["a", "é"]
    assert fields["general.file_type"].contents() == gguf.LlamaFileType[f"MOSTLY_{kind}"]


@pytest.mark.parametrize(
    "name", ["mxfp4", "nl4-g64", "int3", "int3-zp", "int5-g32", "int5-zp", "int6-pc", "int6-zp"]
)
def test_ggml_reads_every_code_as_we_do(name):
    weight = random_weight(9, 192, Scheme.parse(name), dtype=torch.float16)
    kind = gguf.GGMLQuantizationType[ggml_type(weight.scheme)]
    assert gguf.GGML_QUANT_SIZES[kind] == (32, TYPES[kind.name].block_bytes)
    theirs = gguf.dequantize(encode(weight).numpy(), kind)
    assert np.array_equal(theirs, weight.dequantize(torch.float32))


def test_a_file_of_several_types_names_the_wider_and_the_dense(converter, tmp_path):
    kinds = {"down": ("nl4", "IQ4_NL"), "k": ("int5", "Q5_0"), "v": ("int6", "Q8_0")}
    overrides = {f"*.{layer}_proj": name for layer, (name, _) in kinds.items()}
    overrides["*.o_proj"] = "nvfp4"
    ours = quantized(tmp_path, scheme="mxfp4", overrides=overrides)
    notes = " ".join(quantkit.convert(ours, tmp_path / "m.gguf", "gguf", converter=converter).notes)
    assert "holds nvfp4: model.layers.0.self_attn.o_proj" in notes and "int6-g128 as Q8_0." in notes
    tensors = read(tmp_path / "m.gguf")
    assert tensors["layers.0.mlp.gate_proj.weight"][0] == "MXFP4"
    for layer, (_, kind) in kinds.items():
        name = f"layers.0.{'mlp' if layer == 'down' else 'self_attn'}.{layer}_proj"
        assert tensors[f"{name}.weight"][0] == kind
        assert torch.equal(tensors[f"{name}.weight"][1], values(ours, name))


def test_what_ggml_cannot_hold_is_named(converter, tmp_path):
    ours = quantized(tmp_path, overrides={"*.0.mlp.down_proj": "int8-zp"})
    summary = quantkit.convert(ours, tmp_path / "out", "gguf", converter=converter.parent)
    kind, weight = read(summary.path)["layers.0.mlp.down_proj.weight"]
    assert kind == "F16" and torch.equal(
        weight, values(ours, "layers.0.mlp.down_proj").half().float()
    )
    assert "zero points: model.layers.0.mlp.down_proj" in summary.notes[0]


def test_scales_are_never_rounded(converter, tmp_path):
    ours = quantized(tmp_path, torch.float32)
    with pytest.raises(quantkit.QuantkitError, match="--dtype float16"):
        quantkit.convert(ours, tmp_path / "out", "gguf", converter=converter.parent)


def test_gguf_is_offered_only_for_language_models(tmp_path):
    zoo.build("WhisperForConditionalGeneration").half().save_pretrained(tmp_path / "source")
    summary = quantkit.quantize_checkpoint(tmp_path / "source", tmp_path / "out", method="rtn")
    assert "Not gguf: llama.cpp runs only language models" in summary.exports


@pytest.mark.parametrize("name", ["m.gguf", "folder"])
def test_a_failing_converter_leaves_nothing_behind(name, converter, tmp_path):
    ours = quantized(tmp_path)
    converter.write_text("import sys; open(sys.argv[3], 'w'); sys.exit('no such architecture')")
    with pytest.raises(QuantkitError, match=r"failed \(no such architecture\)"):
        quantkit.convert(ours, tmp_path / name, "gguf", converter=converter)
    assert sorted(os.listdir(tmp_path)) == ["ours", "source"]


def test_only_our_own_file_is_overwritten(converter, tmp_path):
    ours, path = quantized(tmp_path), tmp_path / "m.gguf"
    for overwrite in (False, True):
        quantkit.convert(ours, path, "gguf", converter=converter, overwrite=overwrite)
    with pytest.raises(QuantkitError, match="pass --overwrite"):
        quantkit.convert(ours, path, "gguf", converter=converter)
    path.write_bytes(b"GGUF of another tool")
    with pytest.raises(QuantkitError, match="did not write it"):
        quantkit.convert(ours, path, "gguf", converter=converter, overwrite=True)


@pytest.mark.parametrize("place", ["module", "PATH", "source tree", None])
def test_an_installed_converter_is_found(place, converter, tmp_path, monkeypatch):
    (programs := tmp_path / "llama.cpp/build/bin").mkdir(parents=True)
    (programs / "llama-cli").touch(0o755)
    monkeypatch.setenv("PATH", f"{programs}{os.pathsep}.")
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site")])
    monkeypatch.chdir(converter.parent)  # a script that merely lies here is not run
    homes = {"module": tmp_path / "site", "PATH": programs, "source tree": programs.parents[1]}
    if place:
        homes[place].mkdir(exist_ok=True)
        script = shutil.copy(converter, homes[place])
        assert str(find_converter(None)) == script
    else:
        with pytest.raises(QuantkitError, match="pip install --no-deps"):
            find_converter(None)


@pytest.mark.skipif("LLAMA_CPP_CONVERTER" not in os.environ, reason="needs llama.cpp's source")
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "gemma3_text"])
def test_the_real_converter(kind, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.save_pretrained(tmp_path / "source")
    sizes = dict(vocab_size=len(tokenizer), hidden_size=64, intermediate_size=128, head_dim=32)
    sizes |= dict(num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=1)
    experts = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=64)
    config = transformers.AutoConfig.for_model(kind, **sizes | (experts if "moe" in kind else {}))
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.bfloat16().save_pretrained(tmp_path / "source")
    quantkit.quantize_checkpoint(tmp_path / "source", ours := tmp_path / "ours", group_size=64)
    real = os.environ["LLAMA_CPP_CONVERTER"]
    assert quantkit.convert(ours, tmp_path / "m.gguf", "gguf", converter=real).notes == []
    theirs = [w.view(-1, w.shape[-1]) for t, w in read(tmp_path / "m.gguf").values() if t == "Q4_0"]
    weights = quantkit.load_weights(ours).values()
    packed = [w.dequantize(torch.float32) for w in weights if not torch.is_tensor(w)]

    def rows(matrices):
        return sorted(row.tobytes() for matrix in matrices for row in np.asarray(matrix + 0))

    assert rows(theirs) == rows(packed)
