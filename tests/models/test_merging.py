import peft
import pytest
import torch
import transformers

import quantkit
from quantkit import QuantkitError
from quantkit.checkpoint.sources.source import open_source
from quantkit.models.opening import as_model
from tests.language import language_model, write_text
from tests.support import edit_json, logits, multimodal_model, rewrite, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore")


STACKS = ["experts.gate_up_proj", "experts.down_proj"]


def tuned(source, adapter, kind=peft.LoraConfig, base=None, **settings):
    """PEFT's own unmerged model, with an adapter far from its start."""
    base = base or transformers.AutoModelForCausalLM.from_pretrained(source)
    model = peft.get_peft_model(base, kind(**{"target_modules": "all-linear"} | settings)).eval()
    with torch.no_grad():
        for parameter in (p for p in model.parameters() if p.requires_grad):
            parameter.add_(torch.randn_like(parameter) * 0.05)
    model.save_pretrained(adapter)
    return model


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("Llama", dict(use_rslora=True, rank_pattern={"q_proj": 3}, alpha_pattern={"0.mlp.*": 30})),
        ("Llama", dict(use_dora=True)),
        ("Llama", dict(target_modules=["embed_tokens", "v_proj"])),
        ("Llama", dict(target_modules=["lm_head"])),
        ("Llama", dict(modules_to_save=["lm_head", "norm"])),
        ("GPT2", dict(use_dora=True, bias="all")),
        ("Mixtral", dict(target_modules=["q_proj"])),
        ("Mixtral", dict(target_modules=[], target_parameters=[*STACKS, "mlp.gate.weight"])),
        ("GraniteMoe", dict(target_modules=["q_proj"], target_parameters=["experts.down_proj"])),
        (
            "GptOss",
            dict(target_modules=[], target_parameters=STACKS, alpha_pattern={"down_proj": 3}),
        ),
        ("Llama", dict(trainable_token_indices=[3, 42])),
        ("GPTNeoX", dict(trainable_token_indices={"embed_in": [7]})),
    ],
)
def test_the_merged_weights_compute_what_peft_does(tmp_path, kind, settings):
    source, adapter = language_model(tmp_path / "source", kind), tmp_path / "adapter"
    expected = logits(model := tuned(source, adapter, **settings))
    if kind == "GPT2":  # as its first upload names them
        rewrite(
            source / "model.safetensors", lambda t, _: t.update({k[12:]: t.pop(k) for k in list(t)})
        )
    merged = as_model(open_source(source), adapter)
    state = {key: tensor.whole() for key, tensor in merged.tensors.items()}
    cls = type(model.get_base_model())
    dense = cls.from_pretrained(None, config=cls.config_class(**merged.config), state_dict=state)
    torch.testing.assert_close(logits(dense), expected, atol=1e-4, rtol=1e-4)
    quantkit.quantize_checkpoint(source, output := tmp_path / "out", 8, adapter=adapter)
    assert (logits(quantkit.load(output, "cpu")) - expected).norm() < 0.05 * expected.norm()
    assert quantkit.verify(output, source, adapter=adapter, device="cpu").faults == []


def test_gptq_calibrates_the_merged_model_and_verify_asks_for_the_adapter(tmp_path):
    source, adapter, output = language_model(tmp_path / "source"), tmp_path / "a", tmp_path / "out"
    expected = logits(model := tuned(source, adapter, lora_alpha=32))
    write_text(text := tmp_path / "text.txt")
    quantkit.quantize_checkpoint(
        source, output, 8, method="gptq", calibration=text, adapter=adapter
    )
    assert (logits(quantkit.load(output, "cpu")) - expected).norm() < 0.05 * expected.norm()
    with pytest.raises(QuantkitError, match="name it with --adapter"):
        quantkit.verify(output, source)
    model.save_pretrained(source)  # transformers applies one that lies beside the weights
    assert quantkit.verify(output, source, device="cpu").ok


@pytest.mark.parametrize(
    ("settings", "change", "message"),
    [
        (dict(kind=peft.LoHaConfig), {}, "LOHA, not LoRA"),
        (dict(init_lora_weights="pissa"), {}, "PiSSA"),
        ({}, dict(alora_invocation_tokens=[5]), "sets alora_invocation_tokens"),
        ({}, dict(lora_alpha="8"), "not a number"),
    ],
)
def test_an_adapter_that_cannot_be_merged(tmp_path, settings, change, message):
    tuned(source := language_model(tmp_path / "source"), adapter := tmp_path / "a", **settings)
    edit_json(adapter / "adapter_config.json", lambda config: config.update(change))
    with pytest.raises(QuantkitError, match=message):
        quantkit.quantize_checkpoint(source, tmp_path / "out", adapter=adapter)


@pytest.mark.parametrize("other", [dict(hidden_size=64), dict(num_hidden_layers=3)])
def test_an_adapter_for_another_base(tmp_path, other):
    tuned(language_model(tmp_path / "other", **other), adapter := tmp_path / "a")
    with pytest.raises(QuantkitError, match="name the base model"):
        quantkit.quantize_checkpoint(
            language_model(tmp_path / "s"), tmp_path / "o", adapter=adapter
        )


def merges_as(expected, tmp_path):
    source, output, adapter = (tmp_path / name for name in ("source", "out", "adapter"))
    quantkit.quantize_checkpoint(source, output, 8, adapter=adapter)
    assert (logits(quantkit.load(output, "cpu")) - expected).norm() < 0.05 * expected.norm()
    assert quantkit.verify(output, source, adapter=adapter, device="cpu").faults == []


@pytest.mark.parametrize("whole", [["embed_tokens", "lm_head"], None])
def test_a_grown_vocabulary_comes_with_the_adapters_tokenizer(tmp_path, whole):
    source = language_model(tmp_path / "source", tie_word_embeddings=False)
    base = transformers.AutoModelForCausalLM.from_pretrained(source)
    base.resize_token_embeddings(104, mean_resizing=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokenizer.add_tokens(["<a>", "<b>", "<c>"])
    tokenizer.chat_template, tokenizer.eos_token = "<a>", "<c>"
    tokenizer.save_pretrained(tmp_path / "adapter")
    merges_as(
        logits(tuned(source, tmp_path / "adapter", base=base, modules_to_save=whole)), tmp_path
    )
    found = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert (len(found), found.chat_template, found.eos_token) == (104, "<a>", "<c>")


def test_an_adapter_on_a_masked_models_tied_head(tmp_path):
    (base := tiny_model("bert")).save_pretrained(source := tmp_path / "source")
    model = tuned(source, tmp_path / "adapter", base=base, target_modules=["query", "decoder"])
    merges_as(logits(model), tmp_path)


def test_a_text_only_adapter_on_a_multimodal_model(tmp_path):
    (model := multimodal_model()).save_pretrained(source := tmp_path / "source")
    base = transformers.LlamaForCausalLM(model.config.text_config)
    base.model, base.lm_head = model.model.language_model, model.lm_head
    merges_as(logits(tuned(source, tmp_path / "adapter", base=base)), tmp_path)


def test_an_adapter_saved_from_the_state_dict_of_a_wrapped_model(tmp_path):
    source, adapter = language_model(tmp_path / "source"), tmp_path / "adapter"
    tuned(source, adapter)
    expected = {k: t.whole() for k, t in as_model(open_source(source), adapter).tensors.items()}

    def wrap(tensors, _):
        for key in list(tensors):
            name = key.replace(".0.", ".0._checkpoint_wrapped_module.")
            tensors[f"_orig_mod.{name.replace('.weight', '.default.weight')}"] = tensors.pop(key)

    rewrite(adapter / "adapter_model.safetensors", wrap)
    merged = as_model(open_source(source), adapter).tensors
    assert all(torch.equal(merged[key].whole(), value) for key, value in expected.items())
