"""Checkpoints that llm-compressor and auto-round really write. They need the `peers` extra."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import quantkit

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
pytestmark = pytest.mark.filterwarnings("ignore")


def assert_imports_as(reader, folder, tmp_path, tolerance):
    quantkit.convert(folder, tmp_path / "ours", "quantkit")
    ids = AutoTokenizer.from_pretrained(MODEL)("The capital of France is", return_tensors="pt")
    with torch.no_grad():
        expected = reader(**ids).logits.float()
        actual = quantkit.load(tmp_path / "ours", "cpu", torch.float32)(**ids).logits
    assert (actual - expected).norm() < tolerance * expected.norm()


def write_with_auto_round(folder, layout, symmetric):
    auto_round = pytest.importorskip("auto_round")
    job = auto_round.AutoRound(MODEL, group_size=64, sym=symmetric, iters=0, disable_opt_rtn=True)
    job.quantize_and_save(str(folder), format=layout)
    return next(folder.rglob("config.json")).parent


@pytest.mark.parametrize("symmetric", [True, False])
def test_llm_compressor(symmetric, tmp_path):
    oneshot = pytest.importorskip("llmcompressor").oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    weights = dict(num_bits=4, type="int", symmetric=symmetric, strategy="group", group_size=64)
    groups = {"group": {"targets": ["Linear"], "weights": weights}}
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    oneshot(model=model, recipe=QuantizationModifier(config_groups=groups, ignore=["lm_head"]))
    model.save_pretrained(folder := tmp_path / "theirs", save_compressed=True)
    reader = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert_imports_as(reader, folder, tmp_path, 1e-4)


def test_auto_round_gptq(tmp_path):
    folder = write_with_auto_round(tmp_path / "theirs", "auto_gptq", True)
    from transformers import AutoRoundConfig

    options = {"quantization_config": AutoRoundConfig(backend="torch"), "dtype": torch.float16}
    reader = AutoModelForCausalLM.from_pretrained(folder, **options)
    assert_imports_as(reader, folder, tmp_path, 1e-2)  # that reader computes in float16


def test_auto_round_awq(tmp_path):
    folder = write_with_auto_round(tmp_path / "theirs", "auto_awq", False)
    from compressed_tensors.entrypoints.convert import AutoAWQConverter, convert_checkpoint

    convert_checkpoint(folder, tmp_path / "read", AutoAWQConverter.from_pretrained(str(folder)), 1)
    reader = AutoModelForCausalLM.from_pretrained(tmp_path / "read", dtype=torch.float32)
    assert_imports_as(reader, folder, tmp_path, 1e-4)
