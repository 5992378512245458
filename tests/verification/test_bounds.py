import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import quantkit
from quantkit.checkpoint.manifest import Packing
from quantkit.schemes import FORMATS
from quantkit.schemes.integer import Integer
from quantkit.verification.bounds import element_bound
from tests.support import plain_source

RULES = [("rtn", False), ("rtn", True), ("absmax", False)]


@given(
    rule=st.sampled_from(RULES),
    bits=st.sampled_from([3, 4, 5, 6, 8]),
    group=st.sampled_from([32, 128, -1]),
    dtype=st.sampled_from([torch.float16, torch.bfloat16, torch.float32]),
    exponent=st.integers(-30, 10),
    shift=st.sampled_from([0, 3, -3]),
)
def test_every_sound_weight_is_within_its_bound(rule, bits, group, dtype, exponent, shift):
    source = (torch.randn(16, 200) + shift) * 2.0**exponent
    source[0, 0] = 1  # a weight whose every scale underflows is refused
    weight = quantkit.quantize(source, bits, group, *rule, dtype=dtype)
    bound = element_bound(source.clone(), Packing(weight.scheme, rule[0], dtype), 0)
    assert ((weight.dequantize(torch.float32) - source).abs() <= bound).all()


@pytest.mark.parametrize("factor", [16, 1.05, 0.9])
@pytest.mark.parametrize(("method", "zero_point"), RULES)
def test_a_fault_in_the_scale_rule(tmp_path, monkeypatch, method, zero_point, factor):
    right = Integer.choose_scales
    monkeypatch.setattr(Integer, "choose_scales", lambda *args: right(*args) * factor)
    source, output = plain_source(tmp_path / "source"), tmp_path / "out"
    quantkit.quantize_checkpoint(source, output, method=method, zero_point=zero_point)
    assert f"where {method} allows" in quantkit.verify(output, source, device="cpu").faults[0]


@given(
    scheme=st.sampled_from(["nl4-g32", "nl4-pc", "mxfp4", "nvfp4"]),
    dtype=st.sampled_from([torch.float16, torch.bfloat16, torch.float32]),
    exponent=st.integers(-30, 10),
    shift=st.sampled_from([0, 3, -3]),
)
def test_every_sound_weight_on_uneven_levels_is_within_its_bound(scheme, dtype, exponent, shift):
    source = (torch.randn(64, 200) + shift) * 2.0 ** (exponent - torch.arange(64)[:, None] / 4)
    source[0, 0] = 1
    weight = quantkit.quantize(source, scheme=scheme, dtype=dtype)
    packing = Packing(weight.scheme, "rtn", weight.scales.dtype)
    bound = element_bound(source.clone(), packing, float(source.abs().max()))
    assert ((weight.dequantize(torch.float32) - source).abs() <= bound).all()


@pytest.mark.parametrize(
    ("scheme", "factor"),
    [("nl4", 1.1), ("nl4", 0.9), ("mxfp4", 2), ("mxfp4", 0.5), ("nvfp4", 2), ("nvfp4", 0.5)],
)
def test_a_fault_in_the_scale_rule_of_uneven_levels(tmp_path, monkeypatch, scheme, factor):
    right = FORMATS[scheme].choose_scales
    monkeypatch.setattr(FORMATS[scheme], "choose_scales", lambda *args: right(*args) * factor)
    source, output = plain_source(tmp_path / "source"), tmp_path / "out"
    quantkit.quantize_checkpoint(source, output, method="rtn", scheme=scheme)
    assert "where rtn allows" in quantkit.verify(output, source, device="cpu").faults[0]
