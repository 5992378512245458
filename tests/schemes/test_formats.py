"""What every number format in the registry owes the methods and layers that ask it."""

import pickle
from functools import partial

import pytest
import torch

import quantkit
from quantkit.errors import QuantkitError
from quantkit.schemes import FORMATS, Scheme
from quantkit.verification import layout
from quantkit.weight import QuantizedWeight
from tests.support import random_weight

each_format = pytest.mark.parametrize("scheme", [*map(Scheme.parse, FORMATS)], ids=FORMATS)


@each_format
def test_nearest_picks_the_closest_level_and_codes_finds_its_code(scheme):
    zeros = torch.tensor(float(scheme.midpoint))
    levels = scheme.levels(torch.arange(2**scheme.bits, dtype=torch.uint8), zeros)
    lowest = scheme.lowest_level(zeros)
    assert (levels.min(), levels.max()) == (lowest, lowest + scheme.span)
    x = (torch.rand(5000) - 0.5) * 1.5 * scheme.span
    closest = levels[(x[:, None].double() - levels).abs().argmin(1)]
    assert torch.equal(scheme.nearest(x, lowest, lowest + scheme.span), closest)
    assert torch.equal(scheme.levels(scheme.codes(closest.clone(), zeros), zeros), closest)


@each_format
def test_a_name_or_a_pickle_gives_the_same_scheme_back(scheme):
    for size in scheme.group_sizes:
        named = type(scheme)(size)
        assert Scheme.parse(named.name) == named == pickle.loads(pickle.dumps(named))


def test_formats_with_equal_groups_differ():
    assert len({Scheme.parse("int4-g64"), Scheme.parse("int8-g64")}) == 2


def test_refusals_list_the_choices():
    with pytest.raises(QuantkitError, match="bits must be 3, 4, 5, 6 or 8, not 7"):
        Scheme.of(7)
    with pytest.raises(QuantkitError, match=r"32, 64, 128 or -1 \(per channel\), not 0"):
        Scheme.parse("int4-g0")
    with pytest.raises(QuantkitError, match="must be 32, not 64"):
        Scheme.parse("mxfp4-g64")
    with pytest.raises(QuantkitError, match="nl4 has no zero points"):
        Scheme.parse("nl4-zp")
    with pytest.raises(QuantkitError, match="absmax is a rule for integers"):
        quantkit.quantize(torch.ones(4, 64), method="absmax", scheme="nvfp4")


@pytest.mark.parametrize("beside", [dict(bits=4), dict(group_size=64), dict(zero_point=True)])
def test_a_scheme_comes_alone(beside):
    for call in (partial(quantkit.quantize, torch.ones(4, 64)), quantkit.QuantkitConfig):
        with pytest.raises(QuantkitError, match="--scheme takes the place of --bits"):
            call(scheme="int4", **beside)


@each_format
def test_any_bytes_mean_what_the_format_page_says(scheme):
    w = random_weight(7, 200, scheme)
    assert torch.equal(w.dequantize(torch.float32), layout.values(w))


@each_format
def test_cutting_joining_and_looking_up_keep_the_values(scheme):
    small, large = (
        quantkit.quantize(torch.randn(n, 200) * size, scheme=scheme.name)
        for n, size in ((6, 1e-3), (9, 50.0))
    )
    dense = torch.cat([small.dequantize(), large.dequantize()])
    joined, ids = QuantizedWeight.cat([small, large]), torch.tensor([14, 0, 6])
    assert torch.equal(joined.dequantize(), dense)
    assert torch.equal(joined.rows(4, 11).dequantize(), dense[4:11])
    assert torch.equal(joined.lookup(ids), dense[ids])
    stack = quantkit.quantize(torch.randn(3, 6, 200), scheme=scheme.name)
    assert torch.equal(stack.expert(2).dequantize(), stack.dequantize()[2])


@each_format
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_is_refused(scheme, bad):
    weight = torch.randn(8, 64)
    weight[5, 40] = bad
    with pytest.raises(QuantkitError, match=r"it holds (NaN|Inf)"):
        quantkit.quantize(weight, scheme=scheme.name)


@each_format
def test_zeros_stay_zeros(scheme):
    assert not quantkit.quantize(torch.zeros(4, 64), scheme=scheme.name).dequantize().any()


def test_mxfp4_keeps_values_that_it_can_hold():
    dense = random_weight(16, 256, Scheme.parse("mxfp4")).dequantize()
    assert torch.equal(quantkit.quantize(dense, scheme="mxfp4").dequantize(), dense)


def test_nl4_has_the_levels_of_ggml():
    assert Scheme.parse("nl4").table == pytest.importorskip("gguf").quants.IQ4_NL.kvalues
