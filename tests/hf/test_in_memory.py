import copy

import pytest
import torch
from torch import nn

import quantkit
from quantkit import QuantkitError
from tests.support import logits, tiny_model


@pytest.mark.parametrize("kind", ["llama", "gpt2", "bert"])
def test_it_equals_quantizing_on_disk(tmp_path, kind):
    model = tiny_model(kind)
    model.save_pretrained(tmp_path / "source")
    quantkit.quantize_checkpoint(tmp_path / "source", tmp_path / "out", embeddings=8)
    assert quantkit.quantize_model(model, embeddings=8) is model
    assert torch.equal(logits(model), logits(quantkit.load(tmp_path / "out", "cpu", fuse=False)))
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight


def test_a_lone_linear_keeps_its_hooks(device):
    layer, x = nn.Linear(70, 33).to(device), torch.randn(5, 70, device=device)
    expected = -(x @ quantkit.quantize(layer.weight).dequantize().t() + layer.bias)
    layer.register_forward_hook(lambda module, inputs, y: -y)
    quantkit.quantize_model(layer)
    assert layer.state_dict()["weight"].dtype == torch.int8
    torch.testing.assert_close(layer(x), expected)


def test_torchs_own_attention_still_works():
    block = nn.TransformerEncoderLayer(64, 2, 96, batch_first=True)
    model = nn.Sequential(block, nn.Linear(64, 64)).eval()
    x = torch.randn(1, 5, 64)
    with torch.no_grad():
        expected = model(x)
        quantkit.quantize_model(model, bits=8)
        torch.testing.assert_close(model(x), expected, rtol=0, atol=0.02)
    packed = [key for key, value in model.state_dict().items() if value.dtype == torch.int8]
    assert packed == ["0.linear1.weight", "0.linear2.weight", "1.weight"]


def test_a_failure_leaves_the_model_as_it_was():
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    model[1].weight.data[3, 3] = torch.inf
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(QuantkitError, match=r"1\.weight.*Inf"):
        quantkit.quantize_model(model)
    torch.testing.assert_close(model.state_dict(), before)
