import pytest
import torch

from quantkit.ops.pick_token import pick_token
from quantkit.ops.top_k import top_k


def test_top_k_ranks_as_torch_does(dtype, device):
    x = torch.randn(7, 100, device=device).to(dtype)
    x[0, 5], x[1, :95], x[2] = torch.nan, -torch.inf, 0
    values, indices = top_k(x, 8)
    torch.testing.assert_close(values, x.topk(8).values, rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(x.gather(1, indices), values, rtol=0, atol=0, equal_nan=True)
    assert indices[2].tolist() == list(range(8))


@pytest.mark.parametrize("width", [5, 50257, 128256])
def test_the_picked_token_is_the_first_of_the_highest(width, dtype, device):
    logits = (-torch.randn(2, width, device=device).abs() - 1).to(dtype)
    logits[0, 1], tokens = 0, torch.zeros(2, 3, device=device).long()[:, 1]
    told = torch.zeros(2, 2, dtype=torch.int64, pin_memory=logits.is_cuda)
    for places, value, is_finite in (
        ([width - 1, 3], -0.5, 1),
        ([2], torch.inf, 0),
        ([4], torch.nan, 0),
    ):
        logits[1, places] = value
        pick_token(logits, tokens, told)
        assert tokens.tolist() == [1, min(places)]
        assert told.tolist() == [[1, 1], [min(places), is_finite]]
