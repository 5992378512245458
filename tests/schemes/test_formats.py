"""What every number format in the registry owes the methods and layers that ask it."""

import pickle

import pytest
import torch

from quantkit.errors import QuantkitError
from quantkit.schemes import FORMATS, Scheme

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
    with pytest.raises(QuantkitError, match="bits must be 4 or 8, not 5"):
        Scheme.of(5)
    with pytest.raises(QuantkitError, match=r"32, 64, 128 or -1 \(per channel\), not 0"):
        Scheme.parse("int4-g0")
