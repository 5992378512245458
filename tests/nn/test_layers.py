"""Whatever code a packed layer is handed to, it gets what the dense layer would give."""

import copy
import gc
import pickle
import weakref

import accelerate
import peft
import pytest
import torch
import transformers
from torch import nn
from torch.distributed.fsdp import fully_shard

import quantkit
from quantkit import QuantkitError
from tests.causal import packed_and_dense, shrunk
from tests.support import logits, read_all, saved_model, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:quantkit")


def size_of(layer):
    return layer.weight.abs().mean()


READERS = {
    "loop": lambda self, x: sum(part(x) * part.weight.abs().mean() for part in self.parts),
    "index": lambda self, x: x @ self.parts[1].weight.T,
    "helper": lambda self, x: x * size_of(self.parts[0]),
    "by name": lambda self, x: x * self.get_parameter("parts.0.weight").detach()[3],
    "dtype": lambda self, x: x.to(next(self.parameters()).dtype),
}


@pytest.mark.parametrize("method", ["forward", "encode"])
@pytest.mark.parametrize("reader", READERS)
def test_a_models_code_finds_the_dense_weight(reader, method, device):
    class Reader(nn.Module):
        def forward(self, x):
            return READERS[reader](self, x)

        def encode(self, x):
            return READERS[reader](self, x)

    module = Reader()
    module.parts = nn.ModuleList(nn.Linear(128, 128) for _ in range(2))
    module, x = module.to(device), torch.randn(4, 128, device=device)
    expected = getattr(module, method)(x).detach()
    quantkit.quantize_model(module, bits=8).half()
    found = getattr(module, method)(x.half())
    assert found.dtype == torch.float16
    assert (found - expected).norm() < 0.02 * expected.norm()
    assert dict(module.named_parameters())["parts.0.weight"].dtype == torch.int8


def test_a_hook_finds_the_dense_weight_and_cannot_change_it():
    layer, x = quantkit.quantize_model(nn.Linear(64, 8, bias=False), bits=8), torch.randn(2, 64)
    with layer.register_forward_hook(lambda m, inputs, y: y - inputs[0] @ m.weight.T):
        assert layer(x).abs().max() < 1e-6
    layer.register_forward_hook(lambda m, inputs, y: m.weight.data.mul_(2))
    with pytest.raises(QuantkitError, match="would change a packed weight"):
        layer(x)


def test_a_module_may_quantize_move_and_save_its_own_parts():
    class Owner(nn.Sequential):
        def shrink(self):
            return quantkit.quantize_model(self).half().state_dict()

    assert Owner(nn.Linear(64, 64)).shrink()["0.weight"].dtype == torch.int8


def test_a_table_that_loading_casts_to_the_first_parameters_dtype(tmp_path):
    config = transformers.Swinv2Config(
        image_size=16, embed_dim=32, window_size=4, patch_size=2, depths=[1], num_heads=[2]
    )
    dense = transformers.Swinv2Model(config)
    dense.save_pretrained(tmp_path / "source")
    quantkit.quantize_checkpoint(tmp_path / "source", tmp_path / "out", bits=8, device="cpu")
    loaded = quantkit.load(tmp_path / "out", "cpu")
    torch.testing.assert_close(dict(loaded.named_buffers()), dict(dense.named_buffers()))


def test_an_adapter_that_came_first_stays_dense_and_trains():
    lora = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(tiny_model("llama"), lora).eval()
    expected, trainable = logits(model), model.get_nb_trainable_parameters()[0]
    quantkit.quantize_model(model, bits=8)
    assert any(key.endswith("base_layer.weight_scale") for key in model.state_dict())
    assert (logits(model) - expected).norm() < 0.05 * expected.norm()
    model(torch.tensor([[3, 4]])).logits.sum().backward()
    assert sum(p.numel() for p in model.parameters() if p.grad is not None) == trainable


@pytest.fixture
def checkpoint(tmp_path):
    source = saved_model(tmp_path / "source", dtype=torch.bfloat16)
    quantkit.quantize_checkpoint(source, tmp_path / "out", embeddings=4, device="cpu")
    return tmp_path / "out"


def test_running_exporting_and_saving_leave_the_parameters_as_they_were(checkpoint, device):
    model = quantkit.load(checkpoint, device)
    before = {key: p.clone() for key, p in model.named_parameters()}
    model.generate(torch.tensor([[3, 4]], device=device), max_new_tokens=5, min_new_tokens=5)
    mlp, x = model.model.layers[0].mlp, torch.randn(1, 2, 96, device=device).bfloat16()
    torch.testing.assert_close(torch.export.export(mlp, (x,)).module()(x), mlp(x))
    state = model.state_dict()
    torch.testing.assert_close(dict(model.named_parameters()), before, rtol=0, atol=0)
    assert all(torch.equal(state[key].cpu(), value) for key, value in read_all(checkpoint).items())


@pytest.mark.parametrize("copied", [False, True])
def test_del_frees_the_weights_with_no_garbage_collector(checkpoint, device, copied):
    gc.disable()
    try:
        model = quantkit.load(checkpoint, device)
        model = copy.deepcopy(model) if copied else model
        model.generate(torch.tensor([[3, 4]], device=device), max_new_tokens=5, min_new_tokens=5)
        parameters = [weakref.ref(p) for p in model.parameters()]
        del model
        assert not any(p() is not None for p in parameters)
    finally:
        gc.enable()


def test_a_model_that_has_no_name_can_still_be_saved(checkpoint, tmp_path):
    copy.deepcopy(quantkit.load(checkpoint, "cpu")).save_pretrained(tmp_path / "again")
    torch.testing.assert_close(read_all(tmp_path / "again"), read_all(checkpoint), rtol=0, atol=0)


def test_a_scaled_embedding_is_packed_and_keeps_its_scale(tmp_path, device):
    dense = shrunk("gemma3_text").to(device)
    dense.save_pretrained(tmp_path / "source")
    quantkit.quantize_checkpoint(tmp_path / "source", tmp_path / "out", bits=8, embeddings=8)
    model = quantkit.load(tmp_path / "out", device)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.lm_head.state_dict()["weight"].dtype == torch.int8
    ids = torch.arange(100, device=device)
    found, expected = (copy.deepcopy(m).get_input_embeddings()(ids) for m in (model, dense))
    assert (found - expected).norm() < 0.01 * expected.norm()


def test_the_attribute_has_the_dense_shape_for_any_caller():
    """diffusers sizes a LoRA by it, from outside the model."""
    layer = quantkit.quantize_model(nn.Linear(128, 48), bits=8).half()
    assert (layer.weight.shape, layer.weight.data.dtype) == ((48, 128), torch.float16)
    with pytest.raises(QuantkitError, match="would change a packed weight"):
        layer.weight.data = torch.zeros(48, 128).half()


def test_tools_that_assign_what_they_read_keep_the_codes():
    first, second = (quantkit.quantize_model(nn.Linear(64, 64, bias=False)) for _ in range(2))
    x, codes = torch.randn(2, 64), dict(first.named_parameters())["weight"]
    found = torch.func.functional_call(first, dict(second.named_parameters()), x)
    assert torch.equal(found, second(x))
    assert dict(first.named_parameters())["weight"] is codes


@pytest.mark.parametrize("options", [{"bits": 8}, {"zero_point": True}, {"scheme": "nvfp4"}])
@pytest.mark.parametrize("kind", ["untied", "t5", "mixtral"])
def test_sequential_offload(kind, options, device):
    model = quantkit.quantize_model(tiny_model(kind), **options)
    expected, ids = logits(model), torch.tensor([[3, 100, 7, 42, 1, 98]], device=device)
    accelerate.cpu_offload(model, torch.device(device))
    inputs = {"decoder_input_ids": ids} if kind == "t5" else {}
    with torch.no_grad():
        for _ in range(2):
            found = model(ids, **inputs).logits.cpu()
            torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)
    assert sum(p.numel() for p in model.parameters() if not p.is_meta) == 0
    accelerate.hooks.remove_hook_from_submodules(model)
    torch.testing.assert_close(logits(model), expected)


@pytest.mark.parametrize("kind", ["gpt2", "untied"])
def test_the_modules_that_an_adapter_saves_whole_are_unpacked_and_train(kind):
    model = quantkit.quantize_model(tiny_model(kind), bits=8)
    expected, target = logits(model), "c_attn" if kind == "gpt2" else "q_proj"
    lora = dict(target_modules=[target], modules_to_save=["mlp"], fan_in_fan_out=kind == "gpt2")
    model = peft.get_peft_model(model, peft.LoraConfig(**lora)).eval()
    model.add_adapter("second", peft.LoraConfig(**lora))
    for adapter in ("default", "second"):
        model.set_adapter(adapter)
        torch.testing.assert_close(logits(model), expected, atol=1e-4, rtol=1e-4)
        model(torch.tensor([[3, 4]])).logits.square().sum().backward()
        copies = [p for key, p in model.named_parameters() if f"to_save.{adapter}" in key]
        assert copies and all(p.grad.any() for p in copies)
    torch.testing.assert_close(logits(copy.deepcopy(model)), logits(model))


@pytest.mark.parametrize("settings", [peft.LoraConfig, peft.LoHaConfig, peft.IA3Config])
def test_adapters_compute_what_they_do_on_the_dense_model(settings):
    def tuned(model):
        torch.manual_seed(1)
        more = {"feedforward_modules": []} if settings is peft.IA3Config else {}
        model = peft.get_peft_model(model, settings(target_modules=["v_proj"], **more)).eval()
        for parameter in (p for p in model.parameters() if p.requires_grad):
            parameter.data.normal_(std=0.3)
        return logits(model)

    packed, dense = packed_and_dense("llama", "cpu")
    torch.testing.assert_close(tuned(packed), tuned(dense), atol=1e-3, rtol=1e-3)


def test_lora_trains_under_fsdp2(tmp_path):
    lora = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(quantkit.quantize_model(tiny_model("untied")), lora)
    ids = torch.tensor([[3, 100, 7, 42]])
    expected = model(ids, labels=ids).loss
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (1,))
        for part in (*model.base_model.model.model.layers, model):
            fully_shard(part, mesh=mesh)
        for _ in range(2):
            (loss := model(ids, labels=ids).loss).backward()
            torch.testing.assert_close(loss, expected)
    finally:
        torch.distributed.destroy_process_group()


def test_the_attribute_pickles_and_copies_as_the_dense_weight():
    layer = quantkit.quantize_model(nn.Linear(64, 8))
    for copied in (pickle.loads(pickle.dumps(layer.weight)), copy.deepcopy(layer.weight)):
        assert type(copied) is torch.Tensor and torch.equal(copied, layer.packed().dequantize())
