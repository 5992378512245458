import pytest
import torch

from quantkit import QuantkitError, ops


def exact(x, positions, rotary_dim=None, interleaved=False, base=1e4, frequencies=None):
    """Pairs as complex numbers, in float64."""
    y, r = x.double().clone(), rotary_dim or x.shape[-1]
    if frequencies is None:
        frequencies = base ** (-torch.arange(0, r, 2, device=x.device).double() / r)
    channels = torch.arange(r, device=x.device)
    real, imaginary = channels.view(-1, 2).t() if interleaved else channels.view(2, -1)
    angles = positions.double().reshape(-1, 1, x.shape[2], 1) * frequencies
    turned = torch.complex(y[..., real], y[..., imaginary]) * torch.exp(1j * angles)
    y[..., real], y[..., imaginary] = turned.real, turned.imag
    return y


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("channels", "rotary_dim", "new", "cached"),
    [(64, 64, 1, 0), (80, 80, 33, 15), (96, 24, 117, 88), (7, 6, 70, 3)],
)
def test_k_inside_a_cache(
    channels, rotary_dim, new, cached, interleaved, dtype, device, assert_rounds
):
    q = torch.randn(2, new, 16, channels, dtype=dtype, device=device).transpose(1, 2)
    cache = torch.randn(2, 3, 256, channels, dtype=dtype, device=device)
    positions, slots = (
        torch.arange(cached, cached + new, device=device),
        slice(cached, cached + new),
    )
    expected_q, expected_cache = (
        exact(q, positions, rotary_dim, interleaved),
        cache.double().clone(),
    )
    expected_cache[:, :, slots] = exact(cache[:, :, slots], positions, rotary_dim, interleaved)
    ops.rotary(q, cache[:, :, slots], cached, rotary_dim=rotary_dim, interleaved=interleaved)
    assert_rounds(q, expected_q)
    assert_rounds(cache, expected_cache)


@pytest.mark.parametrize("ids_dtype", [torch.int32, torch.int64], ids=str)
def test_far_positions_with_a_base_or_given_frequencies(ids_dtype, device, assert_rounds):
    q = torch.randn(2, 4, 5, 128, device=device)
    ids = torch.randint(131000, 10**7, (5, 2), dtype=ids_dtype, device=device).t()
    frequencies = torch.rand(128, device=device)[::2]
    for options in ({"base": 5e5}, {"frequencies": frequencies}):
        for given in (ids, ids[0], ids[:1]):
            assert_rounds(
                ops.rotary(q.clone(), None, given, **options)[0], exact(q, given, **options)
            )
    offset = ids[0, 0]
    expected = exact(q, offset + torch.arange(5, device=device))
    assert_rounds(ops.rotary(q, positions=offset)[0], expected)


def test_any_view_gives_the_same(device, awkward_views):
    x = torch.randn(6, 64, device=device)
    expected = ops.rotary(x.clone()[None, None], positions=3)[0][0, 0]
    for view in awkward_views(x):
        ops.rotary(view[None, None], positions=3)
        torch.testing.assert_close(view, expected)
    assert ops.rotary(x[None, None, :0])[0].shape == (1, 1, 0, 64)


def test_autograd_notices_that_a_saved_tensor_was_turned(device):
    q = torch.randn(1, 1, 2, 8, device=device)
    loss = (q * torch.ones(8, device=device, requires_grad=True)).sum()
    ops.rotary(q)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": torch.ones(2, 3, 8)}, r"q must be \[batch, heads, tokens, channels\]"),
        ({"k": torch.ones(1, 1, 4, 8)}, r"k must be \[1, 1, 3, 8\]"),
        ({"k": torch.ones(8).expand(1, 1, 3, 8)}, "k is expanded"),
        ({"rotary_dim": 10}, "at most 8"),
        ({"positions": torch.zeros(3)}, "positions must be"),
        ({"positions": 1.5}, "positions must be"),
        ({"frequencies": torch.ones(3), "rotary_dim": 8}, r"frequencies must be \[4\]"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(QuantkitError, match=message):
        ops.rotary(**{"q": torch.ones(1, 2, 3, 8)} | change)
