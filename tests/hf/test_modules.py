import copy

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import quantkit
from quantkit import QuantkitError
from tests import zoo

pytestmark = pytest.mark.filterwarnings("ignore:quantkit")
IDS = torch.tensor([[3, 49, 7]])


class Net(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.embed = nn.Embedding(50, 64)
        self.up, self.down = nn.Linear(64, width), nn.Linear(width, 64)
        self.attention, self.norm = nn.MultiheadAttention(64, 2), nn.BatchNorm1d(3)
        self.lm_head = nn.Linear(64, 50, bias=False)
        self.lm_head.weight = self.embed.weight
        self.register_buffer("shift", torch.arange(64.0) / 64, persistent=False)
        self.eval()

    def forward(self, ids):
        x = self.down(self.up(self.embed(ids) + self.shift))
        return self.lm_head(self.norm(self.attention(x, x, x)[0]))


@pytest.mark.parametrize("embeddings", [None, 8])
@pytest.mark.parametrize("place", ["cpu", "meta"])
def test_there_and_back(tmp_path, device, place, embeddings):
    model = quantkit.quantize_model(Net().bfloat16().to(device), embeddings=embeddings)
    (tmp_path / "notes.txt").write_text("mine")
    quantkit.save(model, tmp_path)
    with torch.device(place):
        fresh = Net() if place == "meta" else Net().bfloat16()
    assert quantkit.load_into(fresh, tmp_path, device) is fresh
    assert torch.equal(fresh(IDS.to(device)), model(IDS.to(device)))
    assert fresh.lm_head.weight is fresh.embed.weight
    assert fresh.state_dict()["up.weight"].dtype == torch.int8
    assert quantkit.verify(tmp_path, device="cpu").ok and (tmp_path / "notes.txt").exists()


def test_what_quantize_wrote_from_a_bare_file(tmp_path):
    torch.save((dense := Net()).state_dict(), tmp_path / "net.pt")
    quantkit.quantize_checkpoint(tmp_path / "net.pt", tmp_path / "out", bits=8)
    with pytest.warns(UserWarning, match=r"attention\.in_proj_weight.* dequantized"):
        model = quantkit.load_into(Net(), tmp_path / "out")
    assert model.state_dict()["up.weight"].dtype == torch.int8
    assert model.lm_head.weight is model.embed.weight
    assert 0 < (model(IDS) - dense(IDS)).norm() < 0.02 * dense(IDS).norm()
    with torch.device("meta"):
        skeleton = Net()
    with pytest.raises(QuantkitError, match="shift is on the meta device"):
        quantkit.load_into(skeleton, tmp_path / "out")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda net: setattr(net, "up", nn.Linear(64, 32)), r"up\.\w+ is \[64"),
        (lambda net: setattr(net, "extra", nn.Linear(2, 2)), "lacks extra.weight"),
        (lambda net: delattr(net, "down"), "has no down"),
    ],
)
def test_a_skeleton_that_does_not_match_stays_as_it_was(tmp_path, change, message):
    quantkit.save(quantkit.quantize_model(Net()), tmp_path)
    change(skeleton := Net())
    before = copy.deepcopy(skeleton.state_dict())
    with pytest.raises(QuantkitError, match=message):
        quantkit.load_into(skeleton, tmp_path)
    torch.testing.assert_close(skeleton.state_dict(), before, rtol=0, atol=0)


def test_save_spares_another_model(tmp_path):
    save_file({"w": torch.ones(1)}, tmp_path / "model.safetensors")
    with pytest.raises(QuantkitError, match="did not write"):
        quantkit.save(quantkit.quantize_model(Net()), tmp_path)


@pytest.mark.parametrize("name", ["MixtralForCausalLM", "GPT2LMHeadModel", "NomicBertModel"])
def test_a_transformers_model(tmp_path, name):
    quantkit.save(model := quantkit.quantize_model(zoo.build(name)), tmp_path)
    assert torch.equal(
        zoo.outputs(quantkit.load_into(zoo.build(name), tmp_path)), zoo.outputs(model)
    )
