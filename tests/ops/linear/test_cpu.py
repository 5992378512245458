"""On the CPU a weight has the layout of torch's kernels, and still means the same."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn

from quantkit import errors, ops, quantize, quantize_model
from quantkit.ops.linear import cpu
from quantkit.schemes import Scheme, layout_cpu
from tests.causal import distance, packed_and_dense

pytestmark = pytest.mark.skipif(
    Scheme.of(4).why_no_cpu_kernel() is not None, reason="needs AVX2 or AVX-512"
)


@pytest.mark.parametrize("bits", [4, 8])
def test_the_weight_keeps_one_copy_and_its_meaning(bits):
    w, x = quantize(torch.randn(130, 200).bfloat16(), bits), torch.randn(1, 200).bfloat16()
    stored, dense, old = w.qweight.clone(), w.dequantize(), weakref.ref(w.qweight)
    many = ops.linear(x.expand(100, -1), w)
    y = ops.linear(x, w)
    gc.collect()
    assert w.storage.ndim == layout_cpu.RANK
    assert old() is None
    assert torch.equal(w.dequantize(), dense)
    assert torch.equal(w.lookup(torch.arange(130)), dense)
    assert torch.equal(ops.linear(x.expand(100, -1), w), many)
    assert torch.equal(ops.linear(x.clone().requires_grad_(), w), y)
    assert torch.equal(pickle.loads(pickle.dumps(w)).qweight, stored)
    assert torch.equal(w.qweight, stored)


def test_edited_scales_take_effect():
    w, x = quantize(torch.randn(64, 128)), torch.randn(1, 128)
    y = ops.linear(x, w)
    w.scales.mul_(2)
    assert torch.equal(ops.linear(x, w), 2 * y)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_layer_saves_loads_and_copies_the_stored_layout(mode):
    model, other = (nn.Sequential(nn.Linear(128, 96)) for _ in range(2))
    quantize_model(model), quantize_model(other)
    stored, x = copy.deepcopy(model.state_dict()), torch.randn(1, 128)

    def run(module):
        with mode():
            y = module(x)
        assert module[0].weight.ndim == layout_cpu.RANK
        return y

    y = run(model)
    assert torch.equal(model.state_dict()["0.weight"], stored["0.weight"])
    run(model)
    assert torch.equal(run(copy.deepcopy(model)), y)
    run(other)
    other.load_state_dict(stored)
    assert torch.equal(run(other), y)


def test_a_scheme_without_a_cpu_kernel_says_so():
    errors.warn_once.cache_clear()
    with pytest.warns(UserWarning, match="none takes int8-g64"):
        ops.linear(torch.randn(1, 128), quantize(torch.randn(8, 128), 8, 64))


@pytest.mark.parametrize("scheme", ["int4", "int4-g32-zp", "int4-pc", "int8"])
@pytest.mark.parametrize("is_native", [False, True])
def test_a_long_prompt_goes_tile_by_tile(scheme, is_native, monkeypatch):
    monkeypatch.setattr(cpu, "_TILE", 128 * 320)
    monkeypatch.setattr(cpu, "_multiplies_bfloat16", lambda: is_native)
    scheme = Scheme.parse(scheme)
    w = quantize(torch.randn(300, 290), scheme.bits, **vars(scheme))
    x, bias = torch.randn(40, 290).bfloat16(), torch.randn(300).bfloat16()
    exact = x.double() @ w.dequantize().double().t() + bias
    assert distance(ops.linear(x.float(), w, bias.float()), exact) < 1e-6
    assert distance(ops.linear(x, w, bias), exact) < (0.004 if is_native else 0.002)


@torch.no_grad()
def test_only_a_large_models_decode_steps_round_to_bfloat16_and_they_say_so():
    model, dense = packed_and_dense("llama", "cpu", hidden_size=512, intermediate_size=512)
    errors.warn_once.cache_clear()
    ids = torch.arange(3, 9)[None]
    with pytest.warns(UserWarning, match="dequantizes its weight, which is slower"):
        assert distance(model(ids).logits, dense(ids).logits) < 1e-5
    with pytest.warns(UserWarning, match="decode steps multiply in bfloat16"):
        assert 1e-4 < distance(model(ids.t()).logits, dense(ids.t()).logits) < 0.02
