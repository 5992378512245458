import subprocess
import sys

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

import quantkit

pytestmark = pytest.mark.filterwarnings("ignore:quantkit")
SIZES = dict(vocab_size=64, hidden_size=96, intermediate_size=160, num_hidden_layers=2)
SIZES |= dict(num_attention_heads=2, num_key_value_heads=1, bos_token_id=0, eos_token_id=0)
IDS = torch.arange(1, 25).view(2, 12)
MODELS = [
    ("LlamaForCausalLM", {"tie_word_embeddings": True}, {"embeddings": 4, "zero_point": True}),
    ("GPT2LMHeadModel", {}, {"bits": 8}),
    ("MixtralForCausalLM", {"num_local_experts": 4}, {}),
    ("GptOssForCausalLM", {"num_local_experts": 4, "head_dim": 32, "pad_token_id": 0}, {}),
    ("BertForMaskedLM", {}, {}),
]


def dense_model(name="LlamaForCausalLM", **settings):
    cls = getattr(transformers, name)
    return cls(cls.config_class(**SIZES | settings)).eval()


@torch.no_grad()
def logits(model):
    return model(IDS.to(model.device)).logits.cpu()


@pytest.fixture
def checkpoint(tmp_path):
    dense_model().save_pretrained(tmp_path / "dense")
    quantkit.quantize_checkpoint(tmp_path / "dense", tmp_path / "packed", device="cpu")
    return tmp_path / "packed"


def test_from_pretrained_with_a_device_map_and_a_pipeline(checkpoint, device):
    quantkit.register_with_transformers()
    model = AutoModelForCausalLM.from_pretrained(checkpoint, device_map=device)
    torch.testing.assert_close(logits(model), logits(quantkit.load(checkpoint, device)))
    vocabulary = {letter: i for i, letter in enumerate("abcdefgh")}
    tokenizer = transformers.GPT2Tokenizer(vocabulary, [])
    pipeline = transformers.pipeline("text-generation", str(checkpoint), tokenizer=tokenizer)
    (result,) = pipeline("bcd", max_new_tokens=5, do_sample=False, return_tensors=True)
    assert result["generated_token_ids"][3:] == quantkit.generate(model, [1, 2, 3], 5).token_ids


def test_without_registering_it_fails_loudly(checkpoint):
    code = f"import transformers; transformers.AutoModelForCausalLM.from_pretrained('{checkpoint}')"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert run.returncode
    assert "mismatch" in run.stderr.lower()


@pytest.mark.parametrize(("name", "settings", "options"), MODELS, ids=[m[0] for m in MODELS])
def test_a_model_quantized_in_memory_saves_and_loads(name, settings, options, device, tmp_path):
    model = quantkit.quantize_model(dense_model(name, **settings).to(device), **options)
    expected = logits(model)
    model.save_pretrained(tmp_path)
    assert quantkit.verify(tmp_path, device="cpu").ok
    loaded = quantkit.load(tmp_path, device, fuse=False)
    torch.testing.assert_close(logits(loaded), expected)
    assert len(list(loaded.parameters())) == len(list(model.parameters()))  # so ties held


def test_a_loaded_model_saves_its_changes_beside_other_files(checkpoint, device):
    (checkpoint / "notes").mkdir()
    model = quantkit.load(checkpoint, device)
    model.save_pretrained(checkpoint)
    assert quantkit.verify(checkpoint, checkpoint.parent / "dense", device="cpu").ok
    model.model.norm.weight.data *= 2
    model.save_pretrained(checkpoint)
    torch.testing.assert_close(logits(quantkit.load(checkpoint, device)), logits(model))
    assert (checkpoint / "notes").is_dir()

    model.model.extra = torch.nn.Linear(2, 2)
    with pytest.raises(quantkit.QuantkitError, match=r"model\.extra"):
        model.save_pretrained(checkpoint)
    assert quantkit.verify(checkpoint, device="cpu").ok


def test_lora_lowers_the_loss_and_saves_and_loads(checkpoint, device, tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=8, lora_alpha=32, target_modules="all-linear")
    model, ids = peft.get_peft_model(quantkit.load(checkpoint, device), config), IDS.to(device)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 3e-3)
    before = model.train()(ids, labels=ids).loss.item()
    for _ in range(25):
        optimizer.zero_grad()
        (loss := model(ids, labels=ids).loss).backward()
        optimizer.step()
    assert loss < 0.8 * before

    expected = logits(model.eval())
    model.save_pretrained(tmp_path / "adapter")
    again = peft.PeftModel.from_pretrained(quantkit.load(checkpoint, device), tmp_path / "adapter")
    torch.testing.assert_close(logits(again), expected)
    with pytest.raises(quantkit.QuantkitError, match="ORIGINAL OUTPUT --adapter"):
        again.merge_and_unload()
    torch.testing.assert_close(logits(again), expected)


def test_an_adapter_for_packed_experts_is_refused_rather_than_half_loaded(tmp_path):
    peft = pytest.importorskip("peft")
    for name, parameters in (("attention", None), ("experts", ["mlp.experts.down_proj"])):
        config = peft.LoraConfig(target_modules=["q_proj"], target_parameters=parameters)
        dense = dense_model("MixtralForCausalLM", num_local_experts=4)
        peft.get_peft_model(dense, config).save_pretrained(tmp_path / name)

    def load(name):
        packed = quantkit.quantize_model(dense_model("MixtralForCausalLM", num_local_experts=4))
        return peft.PeftModel.from_pretrained(packed, tmp_path / name)

    assert logits(load("attention")).isfinite().all()
    with pytest.raises(quantkit.QuantkitError, match=r"mlp\.experts, which is packed"):
        load("experts")


def test_saving_refuses_a_state_dict_that_is_not_the_models(checkpoint, tmp_path):
    model = quantkit.load(checkpoint, "cpu")
    state = {key: value.clone() for key, value in model.state_dict().items()}
    model.save_pretrained(tmp_path / "copy", state_dict=state)
    assert quantkit.verify(tmp_path / "copy", device="cpu").ok
    state["model.norm.weight"] *= 2
    with pytest.raises(quantkit.QuantkitError, match="load_state_dict"):
        model.save_pretrained(tmp_path / "copy", state_dict=state)


def test_saving_in_a_narrower_dtype_keeps_the_packed_values(checkpoint, tmp_path):
    quantkit.load(checkpoint, "cpu", torch.bfloat16).save_pretrained(tmp_path / "copy")
    weights = []
    for folder in (checkpoint, tmp_path / "copy"):
        quantkit.convert(folder, tmp_path / "unpacked", "dense", overwrite=True)
        model = AutoModelForCausalLM.from_pretrained(tmp_path / "unpacked", dtype=torch.float32)
        weights.append(model.model.layers[0].mlp.up_proj.weight.clone())
    assert torch.equal(*weights)


def test_an_offloaded_model_is_refused_by_name_beside_its_state_dict(checkpoint, tmp_path):
    kept = ["model.layers.0", "model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"]
    places = dict.fromkeys(kept, "cpu") | {"model.layers.1": "disk"}
    model = quantkit.load(checkpoint, device_map=places)
    with pytest.raises(quantkit.QuantkitError, match=r"model\.layers\.1\..* is offloaded"):
        model.save_pretrained(tmp_path / "copy", state_dict=model.state_dict())


@pytest.mark.parametrize(("name", "settings", "options"), MODELS, ids=[m[0] for m in MODELS])
def test_parameters_count_as_in_the_dense_model(name, settings, options):
    model = dense_model(name, **settings)
    expected = [model.num_parameters(exclude_embeddings=flag) for flag in (False, True)]
    quantkit.quantize_model(model, **options)
    assert [model.num_parameters(exclude_embeddings=flag) for flag in (False, True)] == expected
    trainable = sum(p.numel() for p in model.parameters() if p.requires_grad)
    assert model.num_parameters(only_trainable=True) == trainable


@pytest.mark.filterwarnings("ignore")
def test_kbit_training_checkpoints_and_learns(checkpoint, device):
    peft = pytest.importorskip("peft")
    model = peft.prepare_model_for_kbit_training(quantkit.load(checkpoint, device, "bfloat16"))
    assert model.is_gradient_checkpointing
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear")).train()
    model(IDS.to(device), labels=IDS.to(device)).loss.backward()
    assert all(p.grad.any() for name, p in model.named_parameters() if "lora_B" in name)


@pytest.mark.parametrize(
    ("setting", "name"), [({"use_dora": True}, "DoRA"), ({"init_lora_weights": "pissa"}, "PiSSA")]
)
def test_adapters_that_read_the_base_weight_are_refused_by_name(checkpoint, setting, name):
    peft = pytest.importorskip("peft")
    expected = logits(model := quantkit.load(checkpoint, "cpu"))
    with pytest.raises(quantkit.QuantkitError, match=f"{name}.*train on the original"):
        peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", **setting))
    assert torch.equal(logits(model), expected)


@pytest.mark.parametrize("embeddings", [None, 8])
@pytest.mark.parametrize("name", ["BertForMaskedLM", "BertForSequenceClassification"])
def test_a_new_head(name, embeddings, tmp_path):
    dense_model(name).save_pretrained(tmp_path / "dense")
    quantkit.quantize_checkpoint(tmp_path / "dense", tmp_path / "packed", embeddings=embeddings)
    model = quantkit.load(tmp_path / "packed", "cpu", num_labels=3, attn_implementation="eager")
    base = quantkit.load(tmp_path / "packed", "cpu").bert
    assert model.config._attn_implementation == "eager"
    torch.testing.assert_close(model.bert(IDS)[0], base(IDS)[0], atol=1e-5, rtol=1e-5)
    model(IDS, labels=torch.tensor([0, 2])).loss.backward()
    assert model.classifier.weight.grad.any() and 0.01 < model.classifier.weight.std() < 0.03
    model.save_pretrained(tmp_path / "tuned")
    torch.testing.assert_close(logits(quantkit.load(tmp_path / "tuned", "cpu")), logits(model))
    with pytest.raises(quantkit.QuantkitError, match="attn_implemention"):
        quantkit.load(tmp_path / "packed", attn_implemention="eager")
