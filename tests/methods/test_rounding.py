import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quantkit.checkpoint.manifest import Packing
from quantkit.errors import QuantkitError
from quantkit.methods.quantize import quantize
from quantkit.schemes import GROUP_SIZES
from quantkit.verification.bounds import element_bound
from quantkit.weight import FLOAT_DTYPES

RULES = [("rtn", False), ("rtn", True), ("absmax", False)]


@given(
    bits=st.sampled_from([4, 8]),
    group_size=st.sampled_from(GROUP_SIZES),
    rule=st.sampled_from(RULES),
    dtype=st.sampled_from(FLOAT_DTYPES),
    scale_dtype=st.sampled_from(FLOAT_DTYPES),
    k=st.integers(1, 300),
)
def test_the_error_stays_within_its_bound(bits, group_size, rule, dtype, scale_dtype, k):
    source = torch.randn(40, k) * torch.logspace(-9, 3, 40)[:, None]
    source[::5] = source[::5].abs()
    source = source.to(dtype)
    w = quantize(source, bits, group_size, *rule, dtype=scale_dtype)
    error = (w.dequantize(torch.float32).double() - source.double()).abs()
    bound = element_bound(source.float().clone(), Packing(w.scheme, rule[0], scale_dtype), 0)
    assert (error <= bound).all()
    # Where scales are normal numbers, the bound itself is about one step at most.
    largest = source.float().abs().amax(1, keepdim=True)
    assert (bound <= 1.01 * largest / (2 ** (bits - 1) - 1))[-8:].all()


def test_rtn_maps_the_largest_magnitude_to_the_lowest_code():
    w = quantize(torch.tensor([[8.0, -7.0, 1.4, 0.0], [-4.0, 3.5, 0.8, 0.0]]))
    assert w.scales.tolist() == [[-1.0], [0.5]]
    assert w.codes().tolist() == [[0, 15, 7, 8], [0, 15, 10, 8]]


def test_zero_points_span_the_range():
    w = quantize(torch.tensor([[-3.0, 12.0, 0.0, 4.4]]), zero_point=True)
    assert (w.scales.item(), w.zeros.item(), w.codes().tolist()) == (1.0, 3, [[0, 15, 3, 7]])


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("value", [0.0, 0.37, -5.0])
def test_zero_and_constant_groups(rule, value):
    source = torch.full((4, 70), value)
    torch.testing.assert_close(quantize(source, 4, 64, *rule).dequantize(), source)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(
    ("value", "message"),
    [(torch.nan, "NaN"), (torch.inf, "Inf"), (-torch.inf, "Inf"), (1e9, "does not fit float16")],
)
def test_values_without_a_finite_scale_are_refused(rule, value, message, device):
    source = torch.randn(4, 256, device=device)
    source[2, 130] = value
    with pytest.raises(QuantkitError, match=message):
        quantize(source, 4, 128, *rule, dtype=torch.float16)


@pytest.mark.parametrize(("rule", "dtype"), [(RULES[1], torch.float16), (RULES[0], torch.bfloat16)])
def test_a_value_that_would_dequantize_to_infinity_is_refused(rule, dtype):
    source = torch.randn(8, 128).half()
    source[:, 0] = 65504
    with pytest.raises(QuantkitError, match="infinity in float16"):
        quantize(source, 4, 128, *rule, dtype=dtype)
    assert quantize(source, 4, 128).dequantize().isfinite().all()


@pytest.mark.parametrize("rule", RULES)
def test_a_weight_whose_scales_all_underflow_is_refused(rule):
    source = torch.randn(8, 128) * 1e-9
    with pytest.raises(QuantkitError, match="too small for float16"):
        quantize(source, 4, 128, *rule, dtype=torch.float16)
    source[7] *= 1e7
    assert quantize(source, 4, 128, *rule, dtype=torch.float16).dequantize()[7].any()


def test_the_source_is_left_as_it_was():
    source = torch.randn(8, 128)
    before = source.clone()
    quantize(source)
    assert torch.equal(source, before)


@pytest.mark.gpu
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_the_gpu_gives_the_bytes_of_the_cpu(rule, dtype):
    source = torch.randn(130, 1000).to(dtype)
    here, there = quantize(source, 4, 64, *rule), quantize(source.cuda(), 4, 64, *rule).to("cpu")
    assert torch.equal(here.qweight, there.qweight)
    assert torch.equal(here.scales, there.scales)
