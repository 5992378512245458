import pytest
import torch
import transformers

import quantkit
from quantkit.quantization import calibrating, head
from tests.language import dense_copy, language_model, reading_model, write_text
from tests.support import contents

pytestmark = pytest.mark.filterwarnings("ignore:quantkit")
load = transformers.AutoModelForCausalLM.from_pretrained


def quantized(source, name, **options):
    write_text(text := source.with_name("text.txt"))
    options = dict(calibration=text, device="cpu") | options
    summary = quantkit.quantize_checkpoint(source, source.with_name(name), **options)
    return [t.method for t in summary.tensors if t.role in ("embedding", "head")]


@pytest.mark.parametrize(
    ("kind", "scheme", "methods"),
    [("Llama", "int4-g32", ["gptq"]), ("GPTNeoX", "nvfp4", ["gptq", "rtn"])],
)
def test_a_heads_errors_avoid_its_usual_inputs(kind, scheme, methods, tmp_path, device):
    def add_a_common_direction(model):
        *_, norm = (module for name, module in model.named_modules() if name.endswith("norm"))
        norm.weight[:8] *= 10

    source = language_model(tmp_path / "source", kind, change=add_a_common_direction)
    assert sorted(quantized(source, "out", embeddings=scheme, device=device)) == methods
    assert quantkit.verify(tmp_path / "out", source, device="cpu").ok
    original, ours = load(source), load(dense_copy(tmp_path / "out"))
    ids = write_text(tmp_path / "other.txt", seed=1).view(32, -1)
    with torch.no_grad():
        hidden, weight = original.base_model(ids)[0], original.get_output_embeddings().weight
        plain = quantkit.quantize(weight, scheme=scheme).dequantize()
        errors = [hidden @ (w - weight).T for w in (ours.get_output_embeddings().weight, plain)]
    assert errors[0].square().sum() < 0.7 * errors[1].square().sum()


def test_eight_bits_are_calibrated_only_for_a_budget(tmp_path):
    source = language_model(tmp_path / "source")
    assert quantized(source, "plain", embeddings=8) == ["rtn"]
    assert quantized(source, "budget", embeddings=8, target_bits=7) == ["gptq"]


def test_a_stopped_run_does_not_round_it_again(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    quantized(source := language_model(tmp_path / "source"), "clean", embeddings=4)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(calibrating.CalibrationJob, "measure", interrupt)
        quantized(source, "out", embeddings=4)
    monkeypatch.setattr(head, "_hessian", None)
    quantized(source, "out", embeddings=4)
    assert contents(tmp_path / "out") == contents(tmp_path / "clean")


def test_in_memory_it_stays_tied_and_gets_the_same_values(tmp_path):
    source = reading_model(tmp_path / "source")
    quantkit.quantize_checkpoint(source, tmp_path / "out", embeddings=4, device="cpu")
    model = quantkit.quantize_model(load(source), method="auto", embeddings=4)
    table, tied = (dict(m.named_parameters()) for m in (model.model.embed_tokens, model.lm_head))
    assert table["weight"] is tied["weight"]
    stored = quantkit.load_weights(tmp_path / "out")["model.embed_tokens.weight"]
    assert torch.equal(table["weight"], stored.qweight)
    model.save_pretrained(tmp_path / "saved")
    assert quantkit.verify(tmp_path / "saved", source, device="cpu").ok
