"""The CPU's kernels, against float64 and against the plain dequantization."""

import os
import platform
import subprocess
import sys

import llvmlite.binding as llvm
import pytest
import torch

import quantkit
from quantkit import ops
from quantkit.ops.linear import cpu, cpu_kernels
from tests.causal import distance, packed_and_dense

SCHEMES = {
    "int4-g32-zp": torch.float16,
    "int4-g64": torch.bfloat16,
    "int4-g128": torch.float32,
    "int4-pc-zp": torch.float32,
    "int8-pc": torch.bfloat16,
    "int8-g32-zp": torch.float16,
    "int3-g32-zp": torch.bfloat16,
    "int5-g64": torch.float16,
    "int6-pc": torch.float32,
    "nl4-g64": torch.bfloat16,
    "mxfp4": None,
    "nvfp4": None,
}


def weight(name, n, k, size=1.0):
    return quantkit.quantize(size * torch.randn(n, k), scheme=name, dtype=SCHEMES[name])


@pytest.mark.parametrize("scheme", SCHEMES)
def test_float32_keeps_its_precision_at_odd_sizes(scheme, monkeypatch):
    monkeypatch.setattr(cpu, "_TILE", 16 * 300)
    for n, k in [(1, 1), (37, 290), (130, 64)]:
        w, bias = weight(scheme, n, k), torch.randn(n)
        for rows in (1, 7, 40):
            x = torch.randn(k, rows).t()
            exact = x.double() @ w.dequantize(torch.float32).double().t() + bias
            assert distance(ops.linear(x, w, bias), exact) < 2e-6


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_weight_is_exact_even_with_subnormal_scales(scheme, dtype, monkeypatch):
    monkeypatch.setattr(cpu, "_multiplies_bfloat16", lambda: True)
    w, x = weight(scheme, 10, 96, size=1e-3), torch.eye(96, dtype=dtype)
    assert torch.equal(ops.linear(x, w).t(), w.dequantize(dtype))
    assert torch.equal(
        torch.cat([ops.linear(row, w) for row in x[:, None]]).t(), w.dequantize(dtype)
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [2, 40])
def test_16_bits_round_once_and_keep_nan(dtype, rows, monkeypatch):
    monkeypatch.setattr(cpu, "_multiplies_bfloat16", lambda: False)
    w, x = weight("int4-g64", 64, 256), torch.randn(rows, 256).to(dtype)
    x[0, 5] = torch.nan
    y, exact = ops.linear(x, w), x[1:].double() @ w.dequantize(torch.float32).double().t()
    assert y[0].isnan().all()
    assert ((y[1:] - exact).abs() <= torch.finfo(dtype).eps / 2 * exact.abs() + 1e-4).all()


def test_edited_scales_take_effect():
    w, x = quantkit.quantize(torch.randn(64, 128)), torch.randn(1, 128)
    y = ops.linear(x, w)
    w.scales.data.mul_(2)
    assert torch.equal(ops.linear(x, w), 2 * y)


@torch.no_grad()
def test_a_float32_models_decode_steps_stay_in_float32():
    model, dense = packed_and_dense("llama", "cpu", hidden_size=512, intermediate_size=512)
    ids = torch.arange(3, 15).view(3, 4)
    cache = model(ids[:, :2]).past_key_values
    steps = [model(ids[:, n, None], past_key_values=cache).logits for n in (2, 3)]
    assert distance(torch.cat(steps, 1), dense(ids).logits[:, 2:]) < 1e-5


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it runs code for older x86 CPUs")
@pytest.mark.parametrize("name", ["x86-64", "haswell"])
@pytest.mark.parametrize("scheme", ["int4-g32-zp", "nvfp4"])
def test_older_cpus_get_the_same_kernels(name, scheme, monkeypatch):
    if name == "haswell" and not llvm.get_host_cpu_features()["avx2"]:
        pytest.skip("needs AVX2")
    monkeypatch.setattr(llvm, "get_host_cpu_name", lambda: name)
    monkeypatch.setattr(llvm, "get_host_cpu_features", llvm.FeatureMap)
    for kernel in ("matmul", "dequantize"):
        monkeypatch.setattr(cpu_kernels, kernel, getattr(cpu_kernels, kernel).__wrapped__)
    monkeypatch.setattr(cpu_kernels, "_TABLE_LANES", 8)
    w, x = weight(scheme, 37, 290), torch.randn(40, 290)
    exact = x.double() @ w.dequantize(torch.float32).double().t()
    assert distance(ops.linear(x, w), exact) < 2e-6 > distance(ops.linear(x[:3], w), exact[:3])


def test_torchs_slow_code_for_plain_cpus_is_not_called():
    code = """
import torch, quantkit
w, x = quantkit.quantize(torch.randn(64, 256).bfloat16()), torch.randn(1, 256).bfloat16()
with torch.profiler.profile() as profile:
    y = quantkit.ops.linear(x, w)
assert torch.backends.cpu.get_cpu_capability() in ("DEFAULT", "NO AVX")
assert not [e.name for e in profile.events() if "mm" in e.name or "linear" in e.name]
torch.testing.assert_close(y.double(), x.double() @ w.dequantize().double().T, rtol=0.02, atol=0.2)
"""
    settings = os.environ | {"ATEN_CPU_CAPABILITY": "default"}
    assert subprocess.run([sys.executable, "-c", code], env=settings).returncode == 0
