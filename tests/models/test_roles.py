import pytest
import torch
import transformers
from torch import nn

import quantkit
from quantkit import QuantkitError
from quantkit.models.roles import roles_in
from tests import zoo
from tests.support import edit_json, saved_model, tiny_model


@pytest.mark.parametrize(
    ("kind", "key", "name", "packable"),
    [
        ("gpt2", "transformer.h.0.attn.c_proj.weight", "linear", True),
        ("gpt2", "transformer.wpe.weight", "position table", True),
        ("gpt2", "transformer.ln_f.weight", "norm", False),
        ("untied", "lm_head.weight", "head", True),
        ("untied", "model.embed_tokens.weight", "embedding", True),
        ("untied", "model.layers.0.mlp.gate_proj.weight", "linear", True),
        ("t5", "encoder.block.0.layer.1.DenseReluDense.wo.weight", "linear", True),
        ("mamba", "lm_head.weight", "head", False),
        ("mixtral", "model.layers.0.mlp.gate.weight", "router", False),
        ("mixtral", "model.layers.0.mlp.experts.down_proj", "experts", True),
        ("mamba", "backbone.layers.0.mixer.dt_proj.weight", "linear", True),
    ],
)
def test_roles(kind, key, name, packable):
    role = roles_in(tiny_model(kind))[key]
    assert (role.name, not role.obstacle) == (name, packable)


def test_experts_that_stay_dense_are_reported():
    experts = type("FlatExperts", (nn.Module,), {})()
    experts.w1 = nn.Parameter(torch.empty(4 * 64, 64))
    role = roles_in(experts)["w1"]
    assert role.name == "experts" and "stack of matrices" in role.obstacle


def test_a_weight_that_the_model_rescales_as_it_runs_stays_dense():
    config = transformers.RwkvConfig(vocab_size=101, hidden_size=64, num_hidden_layers=2)
    roles = roles_in(transformers.RwkvModel(config))
    assert "changes" in roles["blocks.0.attention.output.weight"].obstacle
    assert not roles["blocks.0.attention.key.weight"].obstacle


def test_a_config_from_another_model_is_refused(tmp_path):
    source = saved_model(tmp_path / "source")
    edit_json(source / "config.json", lambda config: config.update(intermediate_size=128))
    with pytest.raises(QuantkitError, match=r"config\.json makes it"):
        quantkit.quantize_checkpoint(source, tmp_path / "out")


def test_uses_are_found_by_running_code_that_then_has_no_effect(capsys):
    calls = []

    class Block(nn.Module):
        def forward(self, x, mask=None):
            calls.append(print("running"))
            if x.ndim != 3:
                raise ValueError("it takes a batch")
            batch, _, _ = x.shape
            self.last = x
            for name in ("scaled", "read"):
                x = self.through(getattr(self, name), name, x)
            return self.called(x) + self.table.weight[:batch]

        def through(self, layer, name, x):
            return x @ (layer.weight.mul_(2) if name == "scaled" else layer.weight).T

    block = Block()
    block.scaled, block.read, block.called = (nn.Linear(8, 8, bias=False) for _ in range(3))
    block.table = nn.Embedding(8, 8)
    found = {key: (bool(r.obstacle), r.read_directly) for key, r in roles_in(block).items()}
    assert found == {
        "scaled.weight": (True, True),
        "read.weight": (False, True),
        "called.weight": (False, False),
        "table.weight": (True, True),
    }
    assert not (calls or capsys.readouterr().out or hasattr(block, "last"))


@pytest.mark.parametrize(
    ("name", "transposed"), [("Llama4ForCausalLM", True), ("JetMoeForCausalLM", False)]
)
def test_experts_with_a_forward_of_their_own_are_found_either_way_round(name, transposed):
    roles = roles_in(zoo.build(name)).values()
    assert {r.transposed for r in roles if r.name == "experts" and not r.obstacle} == {transposed}
