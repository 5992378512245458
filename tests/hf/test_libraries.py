"""Other libraries save and shard a packed model by calls of their own."""

import pytest
import torch
import torch.distributed as dist

import quantkit
from tests.language import add_tokenizer
from tests.support import saved_model, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore")


def test_a_diffusion_pipeline_saves_what_load_into_reads(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    model = diffusers.DiTTransformer2DModel(2, 32, num_layers=1, sample_size=8).eval()
    pipeline = diffusers.DiTPipeline(
        quantkit.quantize_model(model), None, diffusers.DDIMScheduler()
    )
    pipeline.save_pretrained(tmp_path)
    fresh = type(model).from_config(type(model).load_config(tmp_path / "transformer")).eval()
    quantkit.load_into(fresh, tmp_path / "transformer", "cpu")
    inputs = torch.randn(1, 4, 8, 8), torch.tensor([500]), torch.tensor([7])
    assert torch.equal(fresh(*inputs).sample, model(*inputs).sample)


def test_a_sentence_transformer_with_a_projection_saves_and_verifies(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    modules = library.sentence_transformer.modules
    encoder = modules.Transformer(str(add_tokenizer(saved_model(tmp_path / "encoder", "bert"))))
    encoder.tokenizer.pad_token = "<end>"
    parts = [encoder, modules.Pooling(96), modules.Dense(96, 64)]
    model = quantkit.quantize_model(library.SentenceTransformer(modules=parts, device="cpu"), 8)
    model.save(output := str(tmp_path / "out"), create_model_card=False)
    quantkit.register_with_transformers()
    again = library.SentenceTransformer(output, device="cpu")
    assert abs(again.encode(["w4 w5"]) - model.encode(["w4 w5"])).max() < 1e-5
    assert quantkit.verify(output, device="cpu").faults == []


def test_lora_under_fsdp1_gets_the_gradients_of_one_process(monkeypatch):
    from torch.distributed.fsdp import FullyShardedDataParallel

    peft, ids = pytest.importorskip("peft"), torch.arange(3, 19)[None]
    settings = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(quantkit.quantize_model(tiny_model("llama")), settings)
    model(ids, labels=ids).loss.backward()
    expected = [p.grad.flatten() for p in model.parameters() if p.requires_grad]
    model.zero_grad()
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        sharded = FullyShardedDataParallel(
            model, use_orig_params=True, device_id=torch.device("cpu")
        )
        sharded(ids, labels=ids).loss.backward()
        found = [p.grad.flatten() for p in sharded.parameters() if p.requires_grad]
    finally:
        dist.destroy_process_group()
    torch.testing.assert_close(found, expected)
