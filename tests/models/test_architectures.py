import copy
import math
import os
import warnings

import pytest
import torch

import quantkit
from quantkit.checkpoint.sources.hub import locate
from quantkit.errors import warn_once
from tests.zoo import ARCHITECTURES, build, outputs

REAL = [
    "openai-community/gpt2",
    "google-t5/t5-small",
    "google-bert/bert-base-uncased",
    "openai/whisper-tiny",
    "google/vit-base-patch16-224",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
]


def distance(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


def typical_distance(found, expected):
    """Unmoved by the odd token that any small error sends to another expert."""
    return ((found - expected).abs().median() / expected.abs().median()).item()


def dequantized_twin(checkpoint, source, cls):
    """In float32, since rounding to a source's bfloat16 can send a token to another expert."""
    weights, state = quantkit.load_weights(checkpoint), {}
    for name, entry in weights.entries.items():
        value = weights[name].dequantize(torch.float32) if entry.packing else weights[name]
        state[name] = value.mT.contiguous() if entry.packing and entry.packing.transposed else value
    config = cls.config_class.from_pretrained(source)
    settings = dict(dtype=torch.float32, experts_implementation="eager")
    return cls.from_pretrained(None, config=config, state_dict=state, **settings)


def round_trip(source, folder, device, **options):
    """The loaded model, once it is known to equal the dequantized dense one."""
    options = dict(method="rtn", device=device) | options
    summary = quantkit.quantize_checkpoint(source, folder / "out", **options)
    assert summary.notes == []
    assert quantkit.verify(folder / "out", source, device="cpu").faults == []
    model = quantkit.load(folder / "out", device, torch.float32)
    dense = dequantized_twin(folder / "out", source, type(model))
    tolerance = 2e-5 if device == "cpu" else 2e-3  # GPUs convolve in TF32
    assert distance(outputs(model), outputs(dense)) < tolerance
    packed = [t for t in summary.tensors if t.method]
    assert not [t.name for t in summary.tensors if t.role == "experts" and not t.method]
    assert not [t.name for t in packed if t.role == "router"]
    dense_values = sum(p.numel() for p in model.parameters() if p.requires_grad)
    assert dense_values <= sum(math.prod(t.shape) for t in summary.tensors if not t.method)
    return model


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_tiny_model_goes_all_the_way(tmp_path, device, name):
    original = build(name)
    original.save_pretrained(tmp_path / "source")
    expected = outputs(original)
    warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = round_trip(tmp_path / "source", tmp_path, device, bits=8)
    assert any("no packed kernel" in str(w.message) for w in caught) == (name == "WavLMModel")
    assert 0 < typical_distance(outputs(model), expected) < 0.03

    options = dict(group_size=32, zero_point=True, embeddings=4)
    model = round_trip(tmp_path / "source", tmp_path, device, overwrite=True, **options)
    found = outputs(model)
    assert typical_distance(found, expected) < 0.4
    assert distance(outputs(quantkit.quantize_model(original.to(device), **options)), found) < 1e-5
    assert typical_distance(outputs(copy.deepcopy(model).to(torch.bfloat16)), found) < 0.15


@pytest.mark.skipif(not os.environ.get("QUANTKIT_TEST_REAL_MODELS"), reason="downloads 4 GB")
@pytest.mark.parametrize("repo", REAL)
def test_a_real_model_goes_all_the_way(tmp_path, device, repo):
    model = round_trip(repo, tmp_path, device, bits=8, group_size=64)
    found, cls = outputs(model), type(model)
    del model
    original = cls.from_pretrained(locate(repo), dtype=torch.float32)
    expected = outputs(original)
    # A deep mixture magnifies any rounding, so there the yardstick is the source in bfloat16.
    is_mixture = hasattr(original.config, "num_local_experts")
    allowed = 2 * distance(outputs(original.bfloat16()), expected) if is_mixture else 0.05
    assert distance(found, expected) < allowed
