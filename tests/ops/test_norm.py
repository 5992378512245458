import itertools

import pytest
import torch
import torch.nn.functional as F

from quantkit import QuantkitError, ops
from quantkit.ops.philox import keep_mask, philox

# Upstream's; then odd ones, several rows to a warp, several warps to a row, and too wide to hold.
SHAPES = [(16, 16), (16, 17), (512, 1024), (1, 1), (0, 8), (2, 131, 24), (130, 4100), (2, 40001)]


def exact_layer_norm(x, weight=None, bias=None, eps=1e-5):
    y = F.layer_norm(x.double(), x.shape[-1:], eps=eps)
    return y * (1 if weight is None else weight) + (0 if bias is None else bias)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_each_norm_matches_float64(shape, dtype, device, assert_rounds):
    x, residual = torch.randn(2, *shape, dtype=dtype, device=device)
    weight, bias = torch.randn(2, shape[-1], dtype=dtype, device=device)
    assert_rounds(ops.layer_norm(x, weight, bias), exact_layer_norm(x, weight, bias))
    y, r = ops.rms_norm(x, weight, residual=residual)
    assert torch.equal(r, x + residual)
    assert_rounds(y, F.rms_norm(r.double(), shape[-1:], weight.double(), 1e-6))

    y, r, mask = ops.dropout_add_layer_norm(x, residual, weight, bias, 0.25, return_mask=True)
    assert_rounds(r, residual + x.double() * mask / 0.75)
    assert_rounds(y, exact_layer_norm(r, weight, bias))


@pytest.mark.parametrize("given", list(itertools.product((False, True), repeat=3)), ids=str)
def test_each_parameter_is_optional(given, device, assert_rounds):
    x, residual = torch.randn(2, 16, 17, dtype=torch.float16, device=device)
    parameters = *torch.randn(2, 17, device=device), x[0]  # float32 beside a float16 x
    weight, bias, x_bias = (t if on else None for t, on in zip(parameters, given, strict=True))
    y, r, mean, variance = ops.dropout_add_layer_norm(
        x, residual, weight, bias, x_bias=x_bias, return_stats=True
    )
    assert_rounds(r, x.double() + residual + (0 if x_bias is None else x_bias))
    assert_rounds(y, exact_layer_norm(r, weight, bias))
    assert_rounds(mean, r.double().mean(-1))
    assert_rounds(variance, r.double().var(-1, correction=0))


@pytest.mark.parametrize("axis", [1, 3])
def test_several_axes_form_a_row(axis, device, assert_rounds):
    x = torch.randn(2, 3, 4, 5, device=device)
    y, mean, _ = ops.layer_norm(x, x[(0,) * axis], begin_axis=axis, return_stats=True)
    assert_rounds(y, F.layer_norm(x.double(), x.shape[axis:], x[(0,) * axis].double()))
    assert_rounds(mean, x.double().flatten(axis).mean(-1))


@pytest.mark.parametrize("width", [1000, 50000])
def test_a_large_mean_does_not_spoil_the_variance(width, device, assert_rounds):
    x = torch.randn(4, width, device=device) + 1000
    assert_rounds(ops.layer_norm(x), exact_layer_norm(x), noise=3e-4)


@pytest.mark.parametrize(
    ("mode", "training", "p", "factor"),
    [
        ("upscale_in_train", True, 0.2, 1.25),
        ("upscale_in_train", True, 1.0, 0),
        ("upscale_in_train", False, 1.0, 1),
        ("downscale_in_infer", True, 0.2, 1),
        ("downscale_in_infer", False, 0.2, 0.8),
    ],
)
def test_dropout_modes(mode, training, p, factor, device, assert_rounds):
    x, residual = torch.randn(2, 512, 512, device=device)
    _, r, mask = ops.dropout_add_layer_norm(
        x, residual, p=p, mode=mode, training=training, return_mask=True
    )
    assert mask.float().mean().item() == pytest.approx(1 - p if training else 1, abs=0.004)
    assert_rounds(r, residual + x.double() * mask * factor)


def test_philox_gives_the_published_answers():
    def words(counter, key):
        return [w.item() for w in philox([torch.tensor(counter)] * 4, torch.tensor(key))]

    assert words(0, 0) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    assert words(0xFFFFFFFF, -1) == [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]


def test_the_mask_follows_the_generator_on_every_path(dtype, device, awkward_views):
    x = torch.randn(150, 72, dtype=dtype, device=device)
    generator = torch.Generator(device).manual_seed(5)
    seed = torch.randint(2**63 - 1, (1,), device=device, generator=generator)
    for view in (x, *awkward_views(x)):
        torch.manual_seed(5)
        first, second = (
            ops.dropout_add_layer_norm(view, x, p=0.4, return_mask=True)[2] for _ in range(2)
        )
        assert torch.equal(first.bool(), keep_mask(seed, 150, 72, 0.4))
        assert not torch.equal(first, second)
    options = {"p": 0.4, "generator": generator.manual_seed(5), "return_mask": True}
    assert torch.equal(ops.dropout_add_layer_norm(x, x, **options)[2], first)


def test_any_view_gives_the_same(device, awkward_views):
    x = torch.randn(5, 64, device=device)
    expected = ops.rms_norm(x, x[0], residual=x)
    for view in awkward_views(x):
        torch.testing.assert_close(ops.rms_norm(view, view[0], residual=view), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"residual": torch.ones(4)}, r"residual must be \[2, 4\]"),
        ({"residual": None}, "NoneType"),
        ({"weight": torch.ones(5)}, r"weight must be \[4\]"),
        ({"p": 1.5}, "between 0 and 1"),
        ({"eps": -1.0}, "eps must not be negative"),
        ({"mode": "train"}, "not 'train'"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(QuantkitError, match=message):
        ops.dropout_add_layer_norm(**dict.fromkeys(("x", "residual"), torch.ones(2, 4)) | change)
