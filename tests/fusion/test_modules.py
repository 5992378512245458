import pytest
import torch
from torch import nn

import quantkit
from quantkit.fusion.modules import RowModules
from tests.causal import VOCABULARY, distance, packed_and_dense, shrunk


def is_fused(path):
    return any(path.known.values())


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
    fused = {type(m).__name__ for m, p in model._quantkit.modules._paths.items() if is_fused(p)}
    assert len(fused) >= 2


BEHAVIOURS = {
    "each token alike": lambda x: x * x.sigmoid().sum(-1, keepdim=True),
    "a size": lambda x: x.exp() * (2 if x.shape[1] > 20 else 1),
    "across tokens": lambda x: x.exp() - x.mean(1, keepdim=True),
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
    assert is_fused(modules._paths[module]) == (behaviour == "each token alike")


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
        assert is_fused(modules._paths[mlp])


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
    assert is_fused(modules._paths[mlp])
