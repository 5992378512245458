"""MXFP4 and NVFP4, in and out, against compressed-tensors and transformers' own readers."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import quantkit
from quantkit import QuantkitError
from tests.language import language_model
from tests.support import edit_json, read_all, rewrite

pytestmark = pytest.mark.filterwarnings("ignore")
compressors = pytest.importorskip("compressed_tensors.compressors")
presets = pytest.importorskip("compressed_tensors.quantization")
UP = "model.layers.0.mlp.up_proj"
IDS = torch.arange(12).view(2, 6)


def any_bytes(*shape, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8)


def decompressed(tensors, module, kind):
    own = {
        k.removeprefix(f"{module}."): t for k, t in tensors.items() if k.startswith(f"{module}.")
    }
    reader = compressors.BaseCompressor.get_value_from_registry(f"{kind}-pack-quantized")
    return reader.decompress(own, presets.preset_name_to_scheme(f"{kind}A16", []))["weight"]


def write_theirs(folder, kind):
    """Returns the dense weights that the files mean. Activations are quantized too."""
    language_model(folder, dtype=torch.bfloat16)
    expected, packed = {}, "nvfp4" if kind == "modelopt" else kind

    def pack(tensors, _):
        for key in [key for key in tensors if key.endswith("_proj.weight")]:
            (n, k), module = tensors.pop(key).shape, key.removesuffix(".weight")
            codes, size = any_bytes(n, k // 2), torch.rand(1) * 5000 + 1000
            scales = any_bytes(n, k // 16, high=127).view(torch.float8_e4m3fn)
            parts = dict(weight_packed=codes, weight_scale=scales, weight_global_scale=size)
            if kind == "mxfp4":
                parts = dict(
                    weight_packed=codes, weight_scale=any_bytes(n, k // 32, low=115, high=123)
                )
            if kind == "modelopt":
                parts = dict(weight=codes, weight_scale=scales, weight_scale_2=1 / size[0])
                levels = compressors.unpack_fp4_from_uint8(codes, n, k, torch.float32)
                steps = (scales.float() * parts["weight_scale_2"]).repeat_interleave(16, 1)
                expected[key] = (levels * steps).bfloat16()
            parts["input_scale" if kind == "modelopt" else "input_global_scale"] = torch.ones(1)
            tensors |= {f"{module}.{name}": part for name, part in parts.items()}
            if kind != "modelopt":
                expected[key] = decompressed(tensors, module, kind)

    rewrite(folder / "model.safetensors", pack)
    group = presets.preset_name_to_scheme(packed, ["Linear"]).model_dump(mode="json")
    settings = dict(quant_method="compressed-tensors", format=f"{kind}-pack-quantized")
    settings["config_groups"] = {"group_0": group}
    if kind == "modelopt":
        (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    else:
        edit_json(folder / "config.json", lambda c: c.update(quantization_config=settings))
    return expected


def assert_imports_as(expected, tmp_path, scheme, device):
    theirs, ours, dense = (tmp_path / name for name in ("theirs", "ours", "dense"))
    with pytest.raises(QuantkitError, match=r"run `quantkit convert .* --to quantkit`"):
        quantkit.quantize_checkpoint(theirs, ours)
    summary = quantkit.convert(theirs, ours, "quantkit")
    assert {tensor.name for tensor in summary.tensors if tensor.scheme == scheme} == {*expected}
    assert quantkit.verify(ours, device=device).ok
    quantkit.convert(ours, dense)
    found = read_all(dense)
    torch.testing.assert_close({key: found[key] for key in expected}, expected, rtol=0, atol=0)
    twin = transformers.AutoModelForCausalLM.from_pretrained(dense, dtype=torch.float32)
    with torch.no_grad():
        logits = quantkit.load(ours, device, torch.float32)(IDS.to(device)).logits.cpu()
        assert (logits - twin(IDS).logits).norm() < 0.02 * logits.norm()
    return summary


@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4", "modelopt"])
def test_an_import_keeps_every_value(kind, tmp_path, device):
    expected = write_theirs(tmp_path / "theirs", kind)
    summary = assert_imports_as(expected, tmp_path, kind.replace("modelopt", "nvfp4"), device)
    assert "Scales for activations" in summary.notes[0]


def write_gpt_oss(theirs, **settings):
    language_model(theirs, "GptOss", torch.bfloat16, **settings)
    expected = {}

    def pack(tensors, _):
        for key in [key for key in tensors if key.endswith("_proj")]:
            experts, k, n = tensors.pop(key).shape
            blocks = tensors[f"{key}_blocks"] = any_bytes(experts, n, k // 32, 16)
            scales = tensors[f"{key}_scales"] = any_bytes(experts, n, k // 32, low=118, high=123)
            expected[key] = convert_moe_packed_tensors(blocks, scales)

    rewrite(theirs / "model.safetensors", pack)
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    edit_json(theirs / "config.json", lambda c: c.update(quantization_config=settings))
    assert len(expected) == 4
    return expected


def test_gpt_oss_keeps_its_experts_packed(tmp_path, device):
    assert_imports_as(write_gpt_oss(tmp_path / "theirs"), tmp_path, "mxfp4", device)


def test_square_experts_of_an_unknown_class_are_not_transposed(tmp_path):
    expected = write_gpt_oss(theirs := tmp_path / "theirs", intermediate_size=96)
    edit_json(theirs / "config.json", lambda c: c.update(model_type="own", architectures=["Own"]))
    quantkit.convert(theirs, tmp_path / "ours", "quantkit")
    quantkit.convert(tmp_path / "ours", tmp_path / "dense")
    found = read_all(tmp_path / "dense")
    assert all(torch.equal(found[key], weight) for key, weight in expected.items())


def test_experts_that_are_joined_to_a_dense_one_become_dense(tmp_path):
    source = language_model(tmp_path / "source", "Mixtral", torch.bfloat16)
    first, theirs, ours = (tmp_path / name for name in ("first", "theirs", "ours"))
    quantkit.quantize_checkpoint(source, first, scheme="mxfp4", method="rtn")
    quantkit.convert(first, theirs, "compressed-tensors")
    module = "model.layers.0.block_sparse_moe.experts.1.w3"

    def exclude(tensors, _):
        tensors[f"{module}.weight"] = decompressed(tensors, module, "mxfp4")
        del tensors[f"{module}.weight_packed"], tensors[f"{module}.weight_scale"]

    rewrite(shard := next(theirs.glob("*.safetensors")), exclude)
    shard.rename(theirs / "model.safetensors")
    (theirs / "model.safetensors.index.json").unlink()
    assert "7 packed tensors became dense" in quantkit.convert(theirs, ours, "quantkit").notes[-1]
    with torch.no_grad():
        logits = [quantkit.load(each, "cpu", torch.float32)(IDS).logits for each in (first, ours)]
    torch.testing.assert_close(*logits, atol=1e-4, rtol=0)


def test_fp8_beside_nvfp4_takes_its_blocks_from_the_config(tmp_path):
    write_theirs(theirs := tmp_path / "theirs", "nvfp4")
    codes, scales = torch.randn(160, 96).to(torch.float8_e4m3fn), torch.tensor([[1.0], [2.0]])
    group = presets.preset_name_to_scheme("FP8_BLOCK", [UP]).model_dump(mode="json")

    def change(tensors, _):
        del tensors[f"{UP}.weight_packed"], tensors[f"{UP}.weight_global_scale"]
        tensors |= {f"{UP}.weight": codes, f"{UP}.weight_scale": scales}

    rewrite(theirs / "model.safetensors", change)
    more = {"group_1": group | {"format": "float-quantized"}}
    edit_json(
        theirs / "config.json", lambda c: c["quantization_config"]["config_groups"].update(more)
    )
    quantkit.convert(theirs, tmp_path / "ours", "quantkit")
    expected = codes.float() * scales.repeat_interleave(128, 0)[:160]
    assert quantkit.load_weights(tmp_path / "ours")[f"{UP}.weight"].equal(expected.bfloat16())


def test_fp8_layers_beside_nvfp4_become_dense(tmp_path):
    write_theirs(theirs := tmp_path / "theirs", "modelopt")
    codes = torch.randn(160, 96).to(torch.float8_e4m3fn)

    def change(tensors, _):
        tensors |= {
            f"{UP}.weight": codes,
            f"{UP}.weight_scale": tensors.pop(f"{UP}.weight_scale_2").fill_(0.25),
        }

    rewrite(theirs / "model.safetensors", change)
    quantkit.convert(theirs, tmp_path / "ours", "quantkit")
    assert torch.equal(
        quantkit.load_weights(tmp_path / "ours")[f"{UP}.weight"], codes.bfloat16() / 4
    )


@pytest.mark.parametrize(
    ("kind", "part", "byte", "message"),
    [
        ("mxfp4", "weight_scale", 255, "NaN"),
        ("nvfp4", "weight_scale", 127, "NaN"),
        ("nvfp4", "weight_scale", 130, "negative"),
        ("nvfp4", "weight_global_scale", 0, "is 0.0"),
        ("modelopt", "pre_quant_scale", 1, "AWQ scales its input.*original"),
    ],
)
def test_scales_that_we_cannot_apply_are_refused(kind, part, byte, message, tmp_path):
    def spoil(tensors, _):
        tensors.setdefault(f"{UP}.{part}", torch.ones(1)).view(torch.uint8).fill_(byte)

    write_theirs(tmp_path / "theirs", kind)
    rewrite(tmp_path / "theirs" / "model.safetensors", spoil)
    with pytest.raises(QuantkitError, match=f"up_proj cannot be imported: .*{message}"):
        quantkit.convert(tmp_path / "theirs", tmp_path / "ours", "quantkit")


@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4"])
def test_an_export_keeps_every_value_and_comes_back(kind, tmp_path):
    def shrink(model):
        model.model.layers[0].mlp.up_proj.weight *= 0.1

    source = language_model(tmp_path / "source", dtype=torch.bfloat16, change=shrink)
    ours, export, back = (tmp_path / name for name in ("ours", "export", "back"))
    quantkit.quantize_checkpoint(
        source, ours, scheme=kind, method="rtn", overrides={"*.o_proj": "int8"}
    )
    quantkit.convert(ours, export, "compressed-tensors")
    quantkit.convert(export, back, "quantkit")
    tensors = load_file(next(export.glob("*.safetensors")))
    before, after = quantkit.load_weights(ours), quantkit.load_weights(back)
    names = [tensor.name for tensor in quantkit.inspect(ours).tensors if tensor.scheme == kind]
    assert len(names) == 12
    for key in names:
        theirs = decompressed(tensors, key.removesuffix(".weight"), kind)
        assert torch.equal(theirs, before[key].dequantize())
        assert torch.equal(*(w[key].dequantize(torch.float32) for w in (before, after)))
    if kind == "nvfp4":  # vLLM keeps one for the layers that it joins
        pair = (f"{name}.weight_global_scale" for name in (UP, UP.replace("up_", "gate_")))
        assert torch.equal(*map(tensors.get, pair))
    settings = json.loads((export / "config.json").read_text())["quantization_config"]
    assert settings["format"] == "mixed-precision"
    quantkit.convert(ours, tmp_path / "dense")
    load = transformers.AutoModelForCausalLM.from_pretrained
    with torch.no_grad():
        assert torch.equal(load(export)(IDS).logits, load(tmp_path / "dense")(IDS).logits)


def test_scales_that_no_divisor_gives_are_not_rounded(tmp_path):
    write_theirs(tmp_path / "theirs", "modelopt")
    quantkit.convert(tmp_path / "theirs", tmp_path / "ours", "quantkit")
    with pytest.raises(QuantkitError, match=r"cannot express model\.layers\.0.* no divisor"):
        quantkit.convert(tmp_path / "ours", tmp_path / "export", "compressed-tensors")
    assert not (tmp_path / "export").exists()


def test_an_export_of_float16_says_how_transformers_runs_it(tmp_path):
    source, ours = language_model(tmp_path / "source", dtype=torch.float16), tmp_path / "ours"
    quantkit.quantize_checkpoint(source, ours, scheme="mxfp4", method="rtn")
    summary = quantkit.convert(ours, export := tmp_path / "export", "compressed-tensors")
    assert any('dtype="bfloat16"' in note for note in summary.notes)
    model = transformers.AutoModelForCausalLM.from_pretrained(export, dtype="bfloat16")
    assert model(IDS).logits.isfinite().all()


@pytest.mark.parametrize(("kind", "scheme"), [("GPT2", "int5"), ("GptOss", "mxfp4")])
def test_no_other_scheme_is_advised_where_none_would_export(kind, scheme, tmp_path):
    source, ours = language_model(tmp_path / "source", kind), tmp_path / "ours"
    quantkit.quantize_checkpoint(source, ours, scheme=scheme, method="rtn")
    with pytest.raises(QuantkitError, match=r"nn.Linear\); quantize the original with those dense"):
        quantkit.convert(ours, tmp_path / "export", "compressed-tensors")
