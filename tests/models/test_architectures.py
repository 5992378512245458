import copy
import math
import os
import warnings

import pytest
import torch

import quantkit
from quantkit.checkpoint.hub import locate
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


def round_trip(source, folder, device, **options):
    """The loaded model, once it is known to equal the dequantized dense one."""
    summary = quantkit.quantize_checkpoint(source, folder / "out", device=device, **options)
    assert summary.notes == []
    assert quantkit.verify(folder / "out", source, device="cpu").faults == []
    model = quantkit.load(folder / "out", device, torch.float32)
    quantkit.convert(folder / "out", folder / "dense", overwrite=True)
    dense = type(model).from_pretrained(
        folder / "dense", dtype=torch.float32, experts_implementation="eager"
    )
    # The dense checkpoint rounds each weight to the source's dtype. GPUs convolve in TF32.
    is_exact = device == "cpu" and {t.dtype for t in summary.tensors if t.method} == {"float32"}
    assert distance(outputs(model), outputs(dense)) < (2e-5 if is_exact else 0.02)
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
    assert distance(found, outputs(cls.from_pretrained(locate(repo), dtype=torch.float32))) < 0.05
