import itertools

import pytest
import torch

from quantkit import QuantkitError, ops, quantize


def batch(lengths, device, dtype=torch.int32):
    """The options for (new, seen) sequences, and each token's position."""
    new, seen = zip(*lengths, strict=True)
    lists = {
        "sequences": [s for s, count in enumerate(new) for _ in range(count)],
        "starts": [0, *itertools.accumulate(new[:-1])],
        "seen": seen,
    }
    options = {name: torch.tensor(v, dtype=dtype, device=device) for name, v in lists.items()}
    return options, torch.cat([torch.arange(s, s + n, device=device) for n, s in lengths])


@pytest.mark.parametrize(("width", "index"), [(1024, torch.int32), (203, torch.int64)], ids=str)
def test_positions_with_offset_and_clamp(width, index, dtype, device):
    table, positions = (torch.randn(n, width, dtype=dtype, device=device) for n in (1024, 2048))
    options, at = batch([(1, 877), (619, 0), (213, 372), (1, 45), (9, 2040)], device, index)
    ids = torch.randint(1024, at.shape, dtype=index, device=device)
    for offset in (0, 2, -3):
        out = ops.ragged_embed(ids, table, positions, offset=offset, **options)
        assert torch.equal(out, table[ids] + positions[(at + offset).clamp(0, 2047)])
    assert torch.equal(ops.ragged_embed(ids, table, positions), table[ids] + positions[: len(ids)])


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(32000, 5120), (50304, 4096), (50304, 6144), (9, 8)], ids=str)
def test_large_tables_and_more_tokens_than_a_grid_has_rows(shape):
    table = torch.randn(shape, dtype=torch.float16, device="cuda")
    ids = torch.randint(shape[0], (70000,), device="cuda")
    assert torch.equal(ops.ragged_embed(ids, table), table[ids])


@pytest.mark.parametrize("scheme", [(4, 32, "rtn", True), (8, -1)], ids=str)
@pytest.mark.parametrize("width", [576, 202, 203])
def test_quantized_tables(scheme, width, dtype, device):
    w = quantize(torch.randn(101, width, device=device).bfloat16(), *scheme)
    ids, dense = torch.randint(101, (3, 20), device=device), w.dequantize(dtype)
    assert torch.equal(ops.ragged_embed(ids, w, dtype=dtype), dense[ids])
    assert torch.equal(ops.ragged_embed(ids[0], dense, w), dense[ids[0]] + dense[:20])


def test_bad_tokens_give_nan_and_padding_gives_zeros(device):
    table = torch.randn(10, 16, device=device)
    ids, sequences = torch.tensor([[3, -1, 10, 2**40, 3, 3, 99], [0, 0, 0, 0, 1, -1, 7]]).to(device)
    options = {"sequences": sequences, "starts": sequences[:1], "live_tokens": ids[0] * 2}
    out = ops.ragged_embed(ids, table, table, **options)
    assert torch.equal(out[0], table[3] + table[0])
    assert out[1:6].isnan().all()
    assert not out[6].any()


def test_any_view_gives_the_same(device, awkward_views):
    table, ids = torch.randn(10, 64, device=device), torch.arange(10, device=device)[::2]
    for view in awkward_views(table):
        assert torch.equal(ops.ragged_embed(ids, view, view), table[ids] + table[:5])
    assert ops.ragged_embed(ids[:0], table).shape == (0, 64)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ids": torch.zeros(3)}, "ids must be an int32 or int64"),
        ({"position_table": torch.ones(9, 5)}, r"position_table must be .* \[rows, 4\]"),
        ({"sequences": torch.zeros(3).int()}, "needs starts"),
        ({"seen": torch.zeros(2).int()}, r"seen must be .* \[1\]"),
        ({"live_tokens": 2}, "of type int"),
    ],
)
def test_bad_arguments_are_named(change, message):
    tables = dict.fromkeys(("table", "position_table"), torch.ones(9, 4))
    with pytest.raises(QuantkitError, match=message):
        ops.ragged_embed(**{"ids": torch.zeros(3).int(), **tables} | change)
