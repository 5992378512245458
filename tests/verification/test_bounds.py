import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import quantkit
from quantkit.checkpoint.manifest import Packing
from quantkit.schemes.integer import Integer
from quantkit.verification.bounds import element_bound
from tests.support import plain_source

RULES = [("rtn", False), ("rtn", True), ("absmax", False)]


@given(
    rule=st.sampled_from(RULES),
    bits=st.sampled_from([4, 8]),
    group=st.sampled_from([32, 128, -1]),
    dtype=st.sampled_from([torch.float16, torch.bfloat16, torch.float32]),
    exponent=st.integers(-30, 10),
    shift=st.sampled_from([0, 3, -3]),
)
def test_every_sound_weight_is_within_its_bound(rule, bits, group, dtype, exponent, shift):
    source = (torch.randn(16, 200) + shift) * 2.0**exponent
    source[0, 0] = 1  # a weight whose every scale underflows is refused
    weight = quantkit.quantize(source, bits, group, *rule, dtype=dtype)
    bound = element_bound(source.clone(), Packing(weight.scheme, rule[0], dtype))
    assert ((weight.dequantize(torch.float32) - source).abs() <= bound).all()


@pytest.mark.parametrize("factor", [16, 1.05, 0.9])
@pytest.mark.parametrize(("method", "zero_point"), RULES)
def test_a_fault_in_the_scale_rule(tmp_path, monkeypatch, method, zero_point, factor):
    right = Integer.choose_scales
    monkeypatch.setattr(Integer, "choose_scales", lambda *args: right(*args) * factor)
    source, output = plain_source(tmp_path / "source"), tmp_path / "out"
    quantkit.quantize_checkpoint(source, output, method=method, zero_point=zero_point)
    assert f"where {method} allows" in quantkit.verify(output, source, device="cpu").faults[0]
