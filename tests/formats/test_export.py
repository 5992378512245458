"""Our exports, read by the real compressed-tensors package."""

import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file

import quantkit
from quantkit.checkpoint.sources.source import plain_config
from quantkit.formats.conversion import exports_possible
from quantkit.models.skeleton import Skeleton
from tests import zoo
from tests.support import edit_json, read_all

pytestmark = pytest.mark.filterwarnings("ignore:quantkit")
SIZES = dict(vocab_size=64, hidden_size=192, intermediate_size=256, num_hidden_layers=2)
SIZES |= dict(num_attention_heads=2, num_key_value_heads=1, bos_token_id=0, eos_token_id=0)


def quantized(folder, name="LlamaForCausalLM", sizes=None, **options):
    cls = getattr(transformers, name)
    cls(cls.config_class(**SIZES | (sizes or {}))).save_pretrained(folder / "dense")
    quantkit.quantize_checkpoint(folder / "dense", folder / "ours", device="cpu", **options)
    return folder / "ours"


@pytest.mark.parametrize(
    "options",
    [
        {},  # negative scales, and a short last group
        {"bits": 8, "sizes": {"tie_word_embeddings": True}},
        {"group_size": 64, "method": "absmax"},
        {"bits": 8, "group_size": 32, "zero_point": True},
        {"group_size": -1, "overrides": {"*.0.mlp.down_proj": "int8", "*.o_proj": "dense"}},
        {"overrides": {"lm_head": "int4", "*.1.*.[qkv]_proj": "int8"}},
        {"embeddings": 8, "bits": 8},
        {"embeddings": 4, "group_size": 64, "sizes": {"tie_word_embeddings": True}},
        {"sizes": {"intermediate_size": 72}},  # one short group is a scale per channel
        {"name": "Qwen3MoeForCausalLM", "sizes": {"num_experts": 8, "moe_intermediate_size": 64}},
    ],
    ids=str,
)
def test_the_export_has_our_logits_and_imports_without_loss(options, tmp_path):
    pytest.importorskip("compressed_tensors")
    ours, ids = quantized(tmp_path, **options), torch.arange(12).view(2, 6)
    quantkit.convert(ours, tmp_path / "export", "compressed-tensors")
    expand = {"quantization_config": transformers.CompressedTensorsConfig(dequantize=True)}
    settings = expand if "embeddings" in options else {}
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export", **settings)
    with torch.no_grad():
        torch.testing.assert_close(theirs(ids).logits, quantkit.load(ours, "cpu")(ids).logits)

    quantkit.convert(tmp_path / "export", tmp_path / "back", "quantkit")
    before, after = quantkit.load_weights(ours), quantkit.load_weights(tmp_path / "back")
    assert before.keys() == after.keys()
    for key, weight in before.items():
        if isinstance(weight, quantkit.QuantizedWeight):
            assert torch.equal(weight.dequantize(), after[key].dequantize())


@pytest.mark.parametrize(
    ("options", "has_zeros", "has_negatives"),
    [({}, True, False), ({"method": "absmax"}, False, False), ({"bits": 8}, False, True)],
)
def test_only_negative_int4_scales_are_rewritten(options, has_zeros, has_negatives, tmp_path):
    quantkit.convert(quantized(tmp_path, **options), tmp_path / "export", "compressed-tensors")
    tensors = load_file(next((tmp_path / "export").glob("*.safetensors")))
    assert any(key.endswith("zero_point") for key in tensors) == has_zeros
    assert any((t < 0).any() for key, t in tensors.items() if "scale" in key) == has_negatives


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"overrides": {"*.v_proj": "int8"}}, r"v_proj.weight \(int8-pc\) as one matmul"),
        ({"overrides": {"*.1.mlp.up_proj": "dense"}}, r"1.mlp.up_proj.weight \(dense\)"),
        ({"name": "T5ForConditionalGeneration", "embeddings": 8}, "cannot tie the packed"),
        ({"name": "GPT2LMHeadModel"}, "c_attn.weight .* nn.Linear"),
        ({"scheme": "nl4"}, "no type for nl4"),
        ({"bits": 5}, "no type for int5"),
        ({"embeddings": "mxfp4"}, "an embedding in mxfp4"),
        ({"scheme": "nvfp4", "sizes": {"intermediate_size": 200}}, "200 inputs"),
        ({"sizes": {"intermediate_size": 200}}, "down_proj.weight .* 200 inputs"),
    ],
)
def test_what_cannot_be_expressed_is_named_before_writing(options, message, tmp_path):
    ours = quantized(tmp_path, **options)
    with pytest.raises(quantkit.QuantkitError, match=message):
        quantkit.convert(ours, tmp_path / "export", "compressed-tensors")
    assert not (tmp_path / "export").exists()
    opened = quantkit.load_weights(ours)
    config = plain_config(opened.config())
    foretold = exports_possible(list(opened.entries.values()), config, Skeleton.of(config))
    assert re.search(f"Not compressed-tensors: .*{message}", foretold)


def test_a_round_trip_keeps_the_source_dtype_beside_other_scales(tmp_path):
    ours = quantized(tmp_path, dtype="float16")
    quantkit.convert(ours, tmp_path / "export", "compressed-tensors")
    quantkit.convert(tmp_path / "export", tmp_path / "back", "quantkit")
    for name in ("ours", "back"):
        quantkit.convert(tmp_path / name, tmp_path / f"{name}-dense")
    card = (tmp_path / "export" / "README.md").read_text()
    assert "quantkit quantize" in card and "quantkit.load" not in card
    dense, again = (read_all(tmp_path / f"{name}-dense") for name in ("ours", "back"))
    torch.testing.assert_close(again, dense, rtol=0, atol=0)


def exported_config(ours):
    quantkit.convert(ours, export := ours.with_name("export"), "compressed-tensors")
    config = json.loads((export / "config.json").read_text())["quantization_config"]
    groups = config["config_groups"].values()
    return {name: g["weights"] for g in groups for name in g["targets"]}, config["ignore"]


def test_layers_go_under_the_names_that_runtimes_look_for(tmp_path):
    sizes = dict(num_key_value_heads=2, q_lora_rank=64, kv_lora_rank=64, first_k_dense_replace=1)
    sizes |= dict(n_routed_experts=2, num_experts_per_tok=1, moe_intermediate_size=64, n_group=1)
    options = dict(group_size=64, overrides={"lm_head": "int4-g64"})
    targets, _ = exported_config(quantized(tmp_path, "DeepseekV3ForCausalLM", sizes, **options))
    for name in ("self_attn.fused_qkv_a_proj", "mlp.gate_up_proj", "mlp.gate_proj"):
        assert not targets[f"model.layers.0.{name}"]["symmetric"]
    assert targets["Linear"]["symmetric"] and not targets["lm_head"]["symmetric"]
    assert "model.layers.0.self_attn.kv_b_proj" not in targets  # so it is symmetric


def test_a_head_that_ends_within_a_word_gets_no_zero_points(tmp_path):
    ours = quantized(tmp_path, sizes={"vocab_size": 67}, overrides={"lm_head": "int4"})
    targets, _ = exported_config(ours)
    assert targets["lm_head"]["symmetric"] and not targets["Linear"]["symmetric"]


def test_a_vision_model_is_described_by_both_names_and_comes_back(tmp_path):
    zoo.build("LlavaForConditionalGeneration").save_pretrained(tmp_path / "dense")
    overrides = {"*.down_proj": "int8", "*.fc1": "dense"}
    ours = tmp_path / "ours"
    quantkit.quantize_checkpoint(tmp_path / "dense", ours, group_size=32, overrides=overrides)
    targets, ignore = exported_config(ours)
    on_disk = [key.removesuffix(".weight") for key in quantkit.load_weights(ours)]
    assert {name for name in on_disk if name.endswith("down_proj")} <= targets.keys()
    assert {name for name in on_disk if name.endswith("fc1")} <= set(ignore)
    theirs = transformers.LlavaForConditionalGeneration.from_pretrained(tmp_path / "export")
    expected = zoo.outputs(quantkit.load(ours, "cpu"))
    torch.testing.assert_close(zoo.outputs(theirs), expected)

    def name_only_modules(config):  # as llm-compressor does
        for group in config["quantization_config"]["config_groups"].values():
            group["targets"] = [name for name in group["targets"] if name not in on_disk]

    edit_json(tmp_path / "export" / "config.json", name_only_modules)
    quantkit.convert(tmp_path / "export", tmp_path / "back", "quantkit")
    torch.testing.assert_close(zoo.outputs(quantkit.load(tmp_path / "back", "cpu")), expected)


@pytest.mark.filterwarnings("ignore")
def test_dense_experts_and_a_class_that_reads_weights_as_it_loads(tmp_path):
    sizes = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=64)
    mixture = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**SIZES | sizes))
    mixture.save_pretrained(tmp_path / "stacked", save_original_format=False)
    mixture.save_pretrained(tmp_path / "apart")
    sizes = dict(num_heads=8, head_dim=48, n_groups=1, state_size=16, chunk_size=16)
    mamba = transformers.Mamba2ForCausalLM(transformers.Mamba2Config(**SIZES | sizes))
    mamba.save_pretrained(tmp_path / "mamba")

    def exported(name, **options):
        quantkit.quantize_checkpoint(tmp_path / name, ours, 8, overwrite=True, **options)
        return " ".join(quantkit.convert(ours, export, "compressed-tensors", overwrite=True).notes)

    def check(**options):
        theirs = transformers.AutoModelForCausalLM.from_pretrained(export, **options)
        pair = (m(torch.arange(9)[None]).logits for m in (theirs, quantkit.load(ours, "cpu")))
        torch.testing.assert_close(*pair, atol=1e-4, rtol=1e-4)

    ours, export, dense = tmp_path / "ours", tmp_path / "export", {"*.experts.*": "dense"}
    assert "transformers stops" in exported("apart", overrides=dense)
    assert exported("stacked", overrides=dense) == ""
    assert "model.layers.1.mlp.experts" in (export / "config.json").read_text()
    check()
    assert "dequantize=True" in exported("mamba")
    check(quantization_config=transformers.CompressedTensorsConfig(dequantize=True))
