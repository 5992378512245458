import pytest
import torch
import transformers

import quantkit
from quantkit import QuantkitConfig, QuantkitError
from tests import zoo
from tests.support import read_all, saved_model

pytestmark = pytest.mark.filterwarnings("ignore:quantkit")
CASES = {
    "LlamaForCausalLM": dict(embeddings=4, zero_point=True, overrides={"*.down_proj": "int8"}),
    "GPT2LMHeadModel": dict(bits=8, dtype=torch.float16),
    "MixtralForCausalLM": dict(group_size=32, overrides={"*.w2": "dense"}),
    "Qwen2MoeForCausalLM": {},
    "GraniteMoeForCausalLM": {},
    "Qwen3VLMoeForConditionalGeneration": {},
    "NomicBertModel": {},
    "T5ForConditionalGeneration": dict(embeddings=8),
}


@pytest.mark.parametrize("name", CASES)
def test_every_way_to_quantize_gives_and_saves_the_same_tensors(name, tmp_path, device):
    (dense := zoo.build(name)).save_pretrained(source := tmp_path / "source")
    quantkit.quantize_checkpoint(source, tmp_path / "out", device=device, **CASES[name])
    loaded, expected = quantkit.load(tmp_path / "out", device), read_all(tmp_path / "out")
    options = dict(quantization_config=QuantkitConfig(**CASES[name]), device_map=device)
    models = {"load": loaded, "read": type(dense).from_pretrained(source, **options)}
    if name != "MixtralForCausalLM":  # its pattern names the source's tensors
        models["memory"] = quantkit.quantize_model(dense.to(device), **CASES[name])
    assert torch.equal(zoo.outputs(models["read"]), zoo.outputs(loaded))
    assert models["read"]._quantkit.is_on
    for way, model in models.items():
        model.save_pretrained(tmp_path / way)
        torch.testing.assert_close(read_all(tmp_path / way), expected, rtol=0, atol=0)
        assert quantkit.verify(tmp_path / way, source, device="cpu").faults == []


def test_a_saved_mixture_exports(tmp_path):
    source, options = saved_model(tmp_path / "source", "mixtral"), QuantkitConfig(method="absmax")
    model = transformers.AutoModelForCausalLM.from_pretrained(source, quantization_config=options)
    model.save_pretrained(tmp_path / "saved")
    quantkit.convert(tmp_path / "saved", tmp_path / "export", "compressed-tensors")
    assert sum(key.endswith("w1.weight_packed") for key in read_all(tmp_path / "export")) == 8


def test_the_loader_never_reads_a_weight_that_is_packed(tmp_path, monkeypatch):
    from transformers import core_model_loading as loader

    shapes, read = [], loader._materialize_copy
    monkeypatch.setattr(
        loader, "_materialize_copy", lambda t, *a: shapes.append(t.get_shape()) or read(t, *a)
    )
    source, options = saved_model(tmp_path / "source"), QuantkitConfig()
    transformers.AutoModel.from_pretrained(source, quantization_config=options)
    assert [shape for shape in shapes if len(shape) > 1] == [[101, 96]]


@pytest.mark.parametrize(
    ("options", "message"), [(dict(bits=7), "6 or 8"), (dict(method="awq"), "must be auto")]
)
def test_bad_options_fail_before_any_download(options, message):
    with pytest.raises(QuantkitError, match=message):
        QuantkitConfig(**options)
