import pytest
import torch

from quantkit.ops.pick_token import pick_token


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
