import pytest
import torch

import quantkit
from quantkit import QuantkitError
from tests.support import contents, edit_json, rewrite, saved_model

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
