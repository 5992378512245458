import copy
import io

import pytest
import torch
import transformers
from torch import nn

import quantkit
from quantkit.fusion.fused_base import Fused, Projecting
from quantkit.fusion.fusing import fuse_model
from quantkit.fusion.joint import JointWeight

pytestmark = pytest.mark.filterwarnings("ignore:quantkit")
DECODER = dict(vocab_size=101, hidden_size=96, intermediate_size=160, num_hidden_layers=2)
DECODER |= dict(num_attention_heads=4, num_key_value_heads=2, pad_token_id=0, initializer_range=0.1)
LLAMA = {"RMSNorm", "GatedMLP", "LlamaBlock"}
BERT = {"BertAttention", "BertIntermediate", "BertOutput"}
FAMILIES = {
    "LlamaForCausalLM": ({"attention_bias": True, "mlp_bias": True}, {*LLAMA, "LlamaAttention"}),
    "MistralForCausalLM": ({"sliding_window": 4}, {*LLAMA, "MistralAttention"}),
    "Qwen2ForCausalLM": ({}, {*LLAMA, "Qwen2Attention"}),
    "Qwen3ForCausalLM": ({"head_dim": 32}, {*LLAMA, "Qwen3Attention"}),
    "GPT2LMHeadModel": ({}, {"LayerNorm", "GPT2MLP", "GPT2Block"}),
    "BertForMaskedLM": ({}, BERT),
    "RobertaForMaskedLM": ({}, BERT),
    "GraniteForCausalLM": ({"residual_multiplier": 0.5}, {"LlamaAttention", "GatedMLP", "RMSNorm"}),
    # Its attention has Llama's code, but the rotation that this calls pairs neighbours.
    "Ernie4_5ForCausalLM": ({"head_dim": 24}, LLAMA),
    "OPTForCausalLM": ({"ffn_dim": 160, "word_embed_proj_dim": 96}, set()),
}


def plain_and_fused(name="LlamaForCausalLM", device="cpu", dtype=torch.float32, **options):
    cls = getattr(transformers, name)
    model = cls(cls.config_class(**DECODER, **FAMILIES[name][0])).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # ones and zeros would hide a lost norm or bias
                parameter.add_(torch.randn_like(parameter) * 0.2)
    plain = quantkit.quantize_model(model.to(device, dtype), group_size=32, **options)
    fused = copy.deepcopy(plain)
    fuse_model(fused)
    return plain, fused


def logits(model):
    ids = torch.arange(3, 21, device=model.device).view(2, 9)
    mask = (ids != 3).long()
    return model(ids, attention_mask=mask).logits.float()[mask.bool()]


@torch.no_grad()
def assert_agree(plain, fused):
    expected = logits(plain)
    allowed = 5 * max(torch.finfo(plain.dtype).eps, 1e-6)
    assert (logits(fused) - expected).norm() <= allowed * expected.norm()


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_logits_agree_to_rounding(name, dtype, device):
    plain, fused = plain_and_fused(name, device, dtype)
    mixins = {type(m).__bases__[0].__name__ for m in fused.modules() if isinstance(m, Fused)}
    assert mixins == FAMILIES[name][1]
    assert_agree(plain, fused)
    torch.testing.assert_close(fused.state_dict(), plain.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["MistralForCausalLM", "Qwen3ForCausalLM", "GPT2LMHeadModel"])
def test_transformers_generate_with_its_cache(name, device):
    ids = torch.tensor([[5, 6, 7], [8, 9, 10]], device=device)
    plain, fused = (m.generate(ids, max_new_tokens=8) for m in plain_and_fused(name, device))
    assert torch.equal(plain, fused)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_work_is_really_fused(mode, device, monkeypatch):
    _, fused = plain_and_fused(device=device, dtype=torch.bfloat16)
    calls = []

    def count(name, op):
        monkeypatch.setattr(quantkit.ops, name, lambda *a, **k: calls.append(name) or op(*a, **k))

    count("rms_norm", quantkit.ops.rms_norm), count("linear", quantkit.ops.linear)
    with mode():
        logits(fused)
    assert calls.count("rms_norm") == 5  # so none of the four additions' norms ran twice
    assert calls.count("linear") == (6 if device == "cuda" else 14)  # besides `gated_linear`


@pytest.mark.parametrize("name", ["Qwen3ForCausalLM", "GPT2LMHeadModel", "BertForMaskedLM"])
def test_a_hook_on_any_module_sees_and_changes_the_same(name, device):
    plain, fused = plain_and_fused(name, device)
    for path, _ in plain.named_modules():
        seen = []

        def hook(module, inputs, output, seen=seen):
            if isinstance(output, torch.Tensor) and output.is_floating_point():
                seen.append(output.add_(0.1))

        handles = [m.get_submodule(path).register_forward_hook(hook) for m in (plain, fused)]
        assert_agree(plain, fused)
        half = len(seen) // 2
        torch.testing.assert_close(seen[:half], seen[half:], atol=1e-4, rtol=1e-4, msg=path)
        for handle in handles:
            handle.remove()


def test_wrapped_layers_and_gradients(device):
    class Adapter(nn.Module):
        def __init__(self, base):
            super().__init__()
            self.base, self.gain = base, nn.Parameter(torch.tensor(1.5, device=device))

        def forward(self, x):
            return self.base(x) * self.gain

    models = plain_and_fused(device=device)
    for model in models:
        layer = model.model.layers[0]
        layer.self_attn.k_proj = Adapter(layer.self_attn.k_proj)
        layer.mlp.up_proj = Adapter(layer.mlp.up_proj)
        logits(model).square().mean().backward()
    assert_agree(*models)
    gradients = ([p.grad for p in m.parameters() if p.requires_grad] for m in models)
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("overrides", [{"*.k_proj": "int8"}, {"*.gate_proj": "dense"}], ids=str)
def test_projections_that_cannot_be_joined(overrides, device):
    assert_agree(*plain_and_fused(device=device, dtype=torch.float16, overrides=overrides))


def test_copies_casts_moves_and_new_weights(device):
    plain, fused = plain_and_fused(device=device, zero_point=True)
    saved = io.BytesIO()
    torch.save(fused, saved)
    saved.seek(0)
    for twin in (copy.deepcopy(fused), torch.load(saved, weights_only=False)):
        assert_agree(plain, twin)
    other, _ = plain_and_fused(device=device, zero_point=True)
    fused.load_state_dict(other.state_dict())
    assert_agree(other, fused)
    assert_agree(other.half(), fused.half())
    fused.cpu()
    assert all(m._joint is None for m in fused.modules() if isinstance(m, Projecting))
    assert_agree(other, fused.to(device))


def test_joined_layers_share_one_copy_and_still_run_alone():
    layers = plain_and_fused(zero_point=True)[1].model.layers[0].self_attn.projections()
    x = torch.randn(40, 96)
    expected, joint = [layer(x) for layer in layers], JointWeight.of(layers)
    together = quantkit.ops.linear(x, joint.weight, joint.bias).split(joint.sizes, -1)
    torch.testing.assert_close(together, tuple(expected))
    torch.testing.assert_close([layer(x) for layer in layers], expected)
    assert layers[2].weight.untyped_storage().data_ptr() == joint.weight.qweight.data_ptr()
