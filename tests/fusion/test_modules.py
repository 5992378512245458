import sys

import pytest
import torch
from torch import nn

import quantkit
from quantkit.fusion.modules import RowModules
from tests.causal import VOCABULARY, distance, packed_and_dense, shrunk


def is_fused(path):
    return any(path.forms.values())


@pytest.mark.filterwarnings("ignore:quantkit")
@pytest.mark.parametrize("kind", ["gemma3_text", "qwen3_5_text", "bert"])
@torch.no_grad()
def test_long_prompts_of_any_length_share_fused_modules(kind, fast):
    model, dense = packed_and_dense(kind, fast, torch.float32 if fast == "cpu" else torch.float16)
    for shape in ((2, 256), (3, 301), (5, 129)):
        ids = torch.randint(VOCABULARY, shape)
        assert distance(model(ids.to(fast)).logits.float(), dense(ids).logits) < (
            1e-4 if fast == "cpu" else 0.01
        )
    fused = {type(m).__name__ for m, p in model._quantkit.modules.fused.items() if is_fused(p)}
    assert len(fused) >= 2


@pytest.mark.filterwarnings("ignore:quantkit")
@pytest.mark.parametrize("kind", ["llama", "gpt_neox", "glm4"])  # whole, partial and interleaved
@torch.no_grad()
def test_rotary_has_one_form_for_every_length_and_its_file_is_left_alone(kind, fast, monkeypatch):
    model, dense = packed_and_dense(kind, fast, torch.float32 if fast == "cpu" else torch.float16)
    home = sys.modules[type(model).__module__]
    rotary, seen = home.apply_rotary_pos_emb, []
    model.get_input_embeddings().register_forward_hook(
        lambda *_: seen.append(home.apply_rotary_pos_emb)
    )
    for shape in ((1, 512), (1, 531), (1, 513)):
        ids = torch.randint(VOCABULARY, shape)
        found = distance(model(ids.to(fast)).logits.float(), dense(ids).logits)
        assert found < (1e-4 if fast == "cpu" else 0.01)
        if shape == (1, 531):
            (form,) = model._quantkit.modules.fused[rotary].forms.values()
            monkeypatch.setattr(home, "rotate_half", lambda x: x * 0.5)
    assert form and seen == [rotary] * 3
    assert not any("forward" in vars(module) for module in model.modules())


# x is [batch, heads, tokens, width], and t is [batch, tokens, width].
FUSED = [
    "x * t[:, None] + x",
    "torch.cat([x[..., : x.shape[-1] // 2] * 2, x[..., x.size(-1) // 2 :]], -1) + 1, t.exp() * 2",
]
NOT_FUSED = [
    "x.exp() * (2 if x.shape[2] > 45 else 1) + 1",
    "x.exp() * (2 if x.shape[2] == 50 else 1) + 1",
    "x.exp() * (2 if x.shape[2] in {50, 60} else 1) + 1",
    "x.exp() * (2 if str(x.shape[2]) == '50' else 1) + 1",
    "x.exp() * (2 if x.numel() > 9000 else 1) + 1",
    "x.exp() * (2 if x.shape == (3, 2, 50, 16) else 1) + 1",
    "x.exp() * (2 if x.shape[2:] == (50, 16) else 1) + 1",
    "x[:, :, :45].exp() + 1",
    "x[:, :, -45:].exp() + 1",
    "x.split(45, dim=2)[0].exp() + 1",
    "x.exp() * t[:1, None] + 1",
    "x.exp() * t[:, None, :1] + 1",
    "x.cumsum(2) * 2 + 1",
    "x.exp() * 2 + 1, t",
    "x.mul_(2).exp() + 1",
]


@pytest.mark.parametrize("body", FUSED + NOT_FUSED)
@torch.no_grad()
def test_only_a_function_that_serves_any_length_is_fused(body, device):
    function = eval(f"lambda x, t: ({body})")
    fused = RowModules()._fused_form(function)
    for batch, length in ((2, 40), (3, 50)):
        x = torch.randn(batch, length, 2, 32, device=device)[..., 16:].transpose(1, 2)
        t = torch.randn(batch, length, 16, device=device)
        expected = function(x.clone(), t)
        torch.testing.assert_close(fused(x, t), expected, check_stride=True)
    assert is_fused(fused) == (body in FUSED)


BEHAVIOURS = {
    "each token alike": lambda x: x * x.sigmoid().sum(-1, keepdim=True),
    "a size": lambda x: x.exp() * (2 if x.shape[1] > 20 else 1),
    "across tokens": lambda x: x.exp() - x.mean(1, keepdim=True),
    "at most 20": lambda x: x[:, :20].exp() + 1,
    "first token": lambda x: x.exp() * x[:, :1],
    "across sequences": lambda x: x.exp() * torch.cat([x[1:], x[:1]]),
}


@pytest.mark.parametrize("behaviour", BEHAVIOURS)
@torch.no_grad()
def test_only_what_treats_each_token_alike_is_fused(behaviour, device, monkeypatch):
    class Module(nn.Module):
        def forward(self, x):
            return BEHAVIOURS[behaviour](x)

    monkeypatch.setattr("quantkit.fusion.modules.foreign_code", lambda *_: None)
    module, modules = Module(), RowModules()
    for x in (
        torch.randn(4, 9, 16, device=device),
        torch.randn(30, 3, 32, device=device)[..., 16:].transpose(0, 1),
    ):
        with modules.fusing([module]):
            torch.testing.assert_close(module(x), BEHAVIOURS[behaviour](x))
    assert is_fused(modules.fused[module]) == (behaviour == "each token alike")


@pytest.mark.filterwarnings("ignore:quantkit")
@torch.no_grad()
def test_a_patch_inside_a_fused_module_runs_each_time(monkeypatch):
    mlp, modules = quantkit.quantize_model(shrunk("llama").model.layers[0].mlp), RowModules()
    x, gains = torch.randn(2, 9, 128), [1]
    monkeypatch.setattr(type(mlp.act_fn), "forward", lambda self, x: x.exp() * gains[0] + 1)
    for gains[0] in (1, 2):
        own = mlp(x)
        with modules.fusing(mlp.modules()):
            torch.testing.assert_close(mlp(x), own)


@pytest.mark.filterwarnings("ignore:quantkit")
@torch.no_grad()
def test_a_patch_of_torch_reaches_a_fused_module(monkeypatch):
    mlp, modules = quantkit.quantize_model(shrunk("llama").model.layers[0].mlp), RowModules()
    x = torch.randn(2, 9, 128)
    for activation in (torch.tanh, torch.exp):
        monkeypatch.setattr(nn.functional, "silu", activation)
        own = mlp(x)
        with modules.fusing(mlp.modules()):
            torch.testing.assert_close(mlp(x), own)
        assert is_fused(modules.fused[mlp])


@pytest.mark.filterwarnings("ignore:quantkit")
@torch.no_grad()
def test_a_fused_mlp_keeps_its_layers_compute():
    mlp, modules = quantkit.quantize_model(shrunk("llama").model.layers[0].mlp), RowModules()
    x = torch.randn(2, 200, 128)
    plain = mlp(x)
    for layer in (mlp.gate_proj, mlp.up_proj, mlp.down_proj):
        layer.compute = "fp8"
    own = mlp(x)
    with modules.fusing(mlp.modules()):
        assert distance(mlp(x), own) < 0.05 * distance(plain, own)
    assert is_fused(modules.fused[mlp])
