"""Our exports, read by the real compressed-tensors package."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

import quantkit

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
        {"name": "Qwen3MoeForCausalLM", "sizes": {"num_experts": 8, "moe_intermediate_size": 64}},
    ],
    ids=str,
)
def test_the_export_has_our_logits_and_imports_without_loss(options, tmp_path):
    pytest.importorskip("compressed_tensors")
    ours, ids = quantized(tmp_path, **options), torch.arange(12).view(2, 6)
    quantkit.convert(ours, tmp_path / "export", "compressed-tensors")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export")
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
        ({"embeddings": 8}, r"embed_tokens.weight \(an embedding\)"),
        ({"name": "GPT2LMHeadModel"}, "c_attn.weight .* nn.Linear"),
        ({"sizes": {"intermediate_size": 200}}, "down_proj.weight .* 200 inputs"),
    ],
)
def test_what_cannot_be_expressed_is_named_before_writing(options, message, tmp_path):
    ours = quantized(tmp_path, **options)
    with pytest.raises(quantkit.QuantkitError, match=message):
        quantkit.convert(ours, tmp_path / "export", "compressed-tensors")
    assert not (tmp_path / "export").exists()
