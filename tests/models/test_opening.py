import pytest
import torch

import quantkit
from quantkit import QuantkitError
from tests.support import contents, edit_json, multimodal_model, rewrite, saved_model

WEIGHTS = "model.safetensors"


@pytest.mark.parametrize(
    "wrap",
    [
        lambda key: f"module.{key}",
        lambda key: f"model._orig_mod.{key}",
        lambda key: key.replace(".0.", ".0._checkpoint_wrapped_module."),
        lambda key: f"_forward_module.model.{key}",
    ],
)
def test_a_trainers_prefix_changes_nothing(tmp_path, wrap):
    quantkit.quantize_checkpoint(source := saved_model(tmp_path / "source"), tmp_path / "plain")
    rewrite(source / WEIGHTS, lambda t, _: t.update({wrap(key): t.pop(key) for key in list(t)}))
    summary = quantkit.quantize_checkpoint(source, tmp_path / "out")
    assert contents(tmp_path / "out") == contents(tmp_path / "plain")
    assert "prefix" in summary.notes[0]
    assert quantkit.verify(tmp_path / "out", source, device="cpu").ok


@pytest.mark.parametrize("factor", [1, 2])
def test_a_tied_weight_is_stored_once_if_its_copies_are_equal(tmp_path, factor):
    source, output = saved_model(tmp_path / "source"), tmp_path / "out"
    table = "model.embed_tokens.weight"
    rewrite(source / WEIGHTS, lambda t, _: t.update({"lm_head.weight": t[table] * factor}))
    quantkit.quantize_checkpoint(source, output, overrides={"lm_head": "int8"})
    assert ("lm_head.weight" in quantkit.load_weights(output)) == (factor != 1)
    assert quantkit.verify(output, source, device="cpu").ok
    model = quantkit.load(output, "cpu")
    head, table = (m.packed().dequantize() for m in (model.lm_head, model.model.embed_tokens))
    assert torch.equal(head, table * factor)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("value", [5, "x", [5]])
@pytest.mark.parametrize(
    "field",
    ["architectures", "auto_map", "model_type", "dtype", "hidden_size", "quantization_config"],
)
def test_a_config_field_of_any_type_works_or_is_refused(tmp_path, field, value):
    source, output = saved_model(tmp_path / "source"), tmp_path / "out"
    quantkit.quantize_checkpoint(source, output)
    for folder in (source, output):
        edit_json(folder / "config.json", lambda config: config.update({field: value}))
    assert "config.json" in quantkit.verify(output, device="cpu").faults[0]
    for call in (
        lambda: quantkit.quantize_checkpoint(source, tmp_path / "again"),
        lambda: quantkit.load(output, "cpu"),
    ):
        try:
            call()
        except QuantkitError as error:
            assert "config" in str(error)


def test_prefixes_that_were_nested_or_doubled(tmp_path):
    (model := multimodal_model()).save_pretrained(tmp_path / "source", save_original_format=False)

    def nest(tensors, _):
        for key in list(tensors):
            inner = key.replace("model.language_model.", "model." + "language_model." * 3)
            tensors[inner.replace("model.vision", "model.language_model.vision")] = tensors.pop(key)

    rewrite(tmp_path / "source" / "model.safetensors", nest)
    quantkit.quantize_checkpoint(tmp_path / "source", tmp_path / "out", 8)
    assert set(quantkit.load_weights(tmp_path / "out")) == set(model.state_dict())


def test_a_leftover_quantization_config_is_told_from_a_real_one(tmp_path):
    source, settings = saved_model(tmp_path / "source"), {"quant_method": "bitsandbytes"}
    edit_json(source / "config.json", lambda c: c.update(quantization_config=settings))
    quantkit.quantize_checkpoint(source, tmp_path / "out", 8)
    assert quantkit.verify(tmp_path / "out", source, device="cpu").ok
    codes = {"model.layers.0.mlp.up_proj.weight": torch.zeros(7680, 1, dtype=torch.uint8)}
    rewrite(source / "model.safetensors", lambda tensors, _: tensors.update(codes))
    with pytest.raises(quantkit.QuantkitError, match=r"already quantized; it is bitsandbytes"):
        quantkit.quantize_checkpoint(source, tmp_path / "other", 8)


@pytest.mark.parametrize(
    ("file", "settings", "message"),
    [
        ("generation_config.json", {"eos_token_id": [1, "2"]}, "eos_token_id; write it without"),
        ("generation_config.json", {"do_sample": "false"}, "do_sample; write it without"),
        ("config.json", {"num_hidden_layers": 10**6}, "over the limit"),
        ("config.json", {"text_config": {"num_local_experts": 10**6}}, "over the limit"),
    ],
)
def test_settings_that_were_mistyped(tmp_path, file, settings, message):
    edit_json(saved_model(tmp_path / "source") / file, lambda c: c.update(settings))
    with pytest.raises(quantkit.QuantkitError, match=message):
        quantkit.quantize_checkpoint(tmp_path / "source", tmp_path / "out")
