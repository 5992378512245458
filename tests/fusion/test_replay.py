"""Decode steps on a CPU. QUANTKIT_TEST_ALL_MODELS runs every causal language model."""

import copy
import gc
import os
import weakref

import pytest
import torch

import quantkit
from quantkit.decoding import fast_path
from quantkit.errors import warn_once
from tests import causal
from tests.causal import decode, distance, packed_and_dense, replayed

pytestmark = pytest.mark.filterwarnings("ignore:quantkit")
IS_REPLAYED = {"gemma2": True, "gpt2": True, "gpt_oss": True, "qwen3_5_text": True, "bloom": False}


@pytest.fixture
def however_small(monkeypatch):
    monkeypatch.setattr(fast_path, "gains_by_replay", lambda model: True)


def large(dtype, bits=4):
    model = causal.shrunk("llama", hidden_size=512, intermediate_size=520, mlp_bias=True)
    return quantkit.quantize_model(model.to(dtype), bits=bits)


def assert_as_without_replay(model, monkeypatch):
    tokens, found = decode(model, 4)
    assert replayed(model)
    with monkeypatch.context() as patch:
        patch.setattr(fast_path, "gains_by_replay", lambda model: False)
        assert distance(found, decode(model, 4, follow=tokens)[1]) < 0.01
    assert not replayed(model)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "kind", causal.KINDS if os.environ.get("QUANTKIT_TEST_ALL_MODELS") else IS_REPLAYED
)
def test_logits_are_the_dense_twins(kind, however_small, recwarn):
    warn_once.cache_clear()
    model, dense = packed_and_dense(kind, "cpu")
    for padded in (False, True):
        tokens, expected = decode(dense, 6, padded)
        assert distance(decode(model, 6, padded, follow=tokens)[1], expected) < 1e-4
    assert not [w for w in recwarn if "differs from its own" in str(w.message)]
    if kind in IS_REPLAYED:
        assert replayed(model) == IS_REPLAYED[kind]


@pytest.mark.parametrize(("dtype", "bits"), [(torch.bfloat16, 4), (torch.float32, 8)])
def test_a_large_model_is_replayed_and_sees_edits_in_place(dtype, bits, monkeypatch):
    model = large(dtype, bits)
    addresses = [parameter.data_ptr() for parameter in model.parameters()]
    assert_as_without_replay(model, monkeypatch)
    with torch.no_grad():
        model.model.layers[0].mlp.down_proj.weight_scale.mul_(3)
        model.lm_head.weight.neg_()
    assert_as_without_replay(model, monkeypatch)
    assert [parameter.data_ptr() for parameter in model.parameters()] == addresses
    assert not quantkit.generate(model, [3, 4], 4).cuda_graph


@torch.no_grad()
def test_a_change_between_two_steps_takes_effect(however_small):
    models = packed_and_dense("llama", "cpu")
    caches = [model(torch.tensor([[3, 4, 5]])).past_key_values for model in models]
    for token in range(6, 11):
        logits = []
        for model, cache in zip(models, caches, strict=True):
            if token == 8:
                model.model.norm.variance_epsilon = 1.0
            if token == 9:
                model.lm_head.weight.data = model.lm_head.weight[:50].clone()
            logits.append(model(torch.tensor([[token]]), past_key_values=cache).logits)
        assert distance(*logits) < 1e-4
    assert replayed(models[0])


def test_it_keeps_no_weight_that_the_model_has_let_go_of():
    model = large(torch.bfloat16)
    other = copy.deepcopy(model)
    decode(model, 3), decode(other, 3)
    memory = [weakref.ref(p.untyped_storage()) for p in (model.lm_head.weight, *other.parameters())]
    gc.disable()
    try:
        model.float()
        del other
        assert not any(storage() is not None for storage in memory)
    finally:
        gc.enable()
