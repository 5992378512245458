import pytest
import torch

from quantkit.calibration.options import QUICK, THOROUGH
from quantkit.methods import polish
from quantkit.methods.gptq import (
    INPUT_DAMPING,
    OUTPUT_DAMPING,
    FactoredHessian,
    Rounded,
    round_calibrated,
    round_plainly,
)
from quantkit.methods.scale_search import search_scales
from quantkit.schemes import Scheme
from quantkit.weight import QuantizedWeight

SCHEMES = ["int4-g32", "int4-g64-zp", "int4-pc", "int8", "int8-g128-zp"]
SCHEMES += ["int3-g32", "int6-zp", "nl4-g64", "mxfp4", "nvfp4"]


def correlated(rows, width, device="cpu"):
    mixed = torch.randn(rows, 12) @ torch.randn(12, width) + torch.randn(rows, width)
    return mixed.to(device)


def factor(*samples, damping=INPUT_DAMPING):
    return FactoredHessian(torch.stack([x.T @ x for x in samples]), [*map(len, samples)], damping)


def solve(weight, x, scheme, bands=(), search=THOROUGH.search):
    batch = weight[None]
    return round_calibrated(batch, batch, factor(x), bands, scheme, torch.bfloat16, search).joined()


@pytest.mark.parametrize("effort", [QUICK, THOROUGH])
@pytest.mark.parametrize("name", ["int4-g32-zp", "int4-pc"])
def test_each_weight_of_a_batch_gets_the_codes_that_it_would_alone(name, effort, device):
    scheme, weights = Scheme.parse(name), torch.randn(3, 140, 150, device=device)
    weights[1, 7] *= 1e-4  # the other channels' errors make it stray
    samples = [correlated(n, 150, device) * size for n, size in ((900, 1), (0, 1), (200, 50))]
    bands = [factor(correlated(500, 70, device), damping=OUTPUT_DAMPING) for _ in range(2)]
    rest = bands, scheme, torch.bfloat16, effort.search._replace(passes=2)
    together = round_calibrated(weights, weights, factor(*samples), *rest)
    for weight, x, codes in zip(weights, samples, together.codes, strict=True):
        alone = solve(weight, x, scheme, bands, rest[-1])
        assert (codes == alone.codes).float().mean() > 0.9  # a near tie changes what follows


@pytest.mark.parametrize("effort", [QUICK, THOROUGH])
@pytest.mark.parametrize("name", SCHEMES)
def test_outputs_move_far_less_than_under_rounding(name, effort, device):
    scheme, weight = Scheme.parse(name), torch.randn(37, 150, device=device)
    seen, unseen = correlated(4000, 150, device).chunk(2)
    ours, plain = (
        solve(weight, seen, scheme, (), effort.search),
        round_plainly(weight, scheme, torch.bfloat16),
    )
    errors = [(unseen @ (r.values(scheme) - weight).T).square().sum() for r in (ours, plain)]
    assert errors[0] < 0.4 * errors[1]
    assert ours.codes.max() <= 2**scheme.bits - 1
    zeros = ours.zeros if scheme.zero_point else None
    stored = QuantizedWeight.from_rounded(ours.codes, ours.scales, zeros, scheme)
    assert stored.scales.dtype == scheme.scale_dtype(torch.bfloat16)
    assert torch.equal(stored.dequantize(torch.float32), ours.values(scheme))


@pytest.mark.parametrize("name", ["int4-g32", "int3-g32", "nl4-g32", "mxfp4", "nvfp4"])
def test_codes_are_those_of_the_textbook_algorithm_in_float64(name, device):
    scheme, weight, x = Scheme.parse(name), torch.randn(20, 150), correlated(600, 150)
    ours = solve(weight.to(device), x.to(device), scheme, search=QUICK.search)
    factored = factor(x)
    order, hessian = factored.order[0], (x.T @ x).double() / factored.unit[0]
    hessian.diagonal().copy_(factored.diagonal[0])
    levels = scheme.levels(torch.arange(2**scheme.bits), scheme.midpoint).double()
    rest, found = weight.double()[:, order], torch.empty(20, 150)
    for step, column in enumerate(order.tolist()):
        scale = ours.scales[:, column // scheme.group_size].cpu().double()
        level = levels[((rest[:, step] / scale)[:, None] - levels).abs().argmin(1)]
        inverse = hessian[order[step:, None], order[step:]].inverse()
        rest[:, step:] -= (rest[:, step] - level * scale)[:, None] * inverse[0] / inverse[0, 0]
        found[:, column] = level
    same_channels = (found == scheme.levels(ours.codes.cpu(), scheme.midpoint)).all(1)
    assert same_channels.sum() >= 19  # one near tie changes the rest of its channel


@pytest.mark.parametrize("name", SCHEMES)
def test_polishing_lowers_the_loss_and_raises_no_channels(name, device):
    scheme, weight, x = Scheme.parse(name), torch.randn(37, 150), correlated(2000, 150)
    hessian, before = x.T @ x / len(x), round_plainly(weight, scheme, torch.bfloat16)
    found = polish.polish(*(t[None].to(device) for t in (weight, *before, hessian)), scheme)
    after = Rounded(*(part[0].cpu() for part in found), before.zeros)
    old, new = (
        (x.double() @ (r.values(scheme) - weight).double().T).square().sum(0)
        for r in (before, after)
    )
    assert (new <= old * 1.0001).all() and new.sum() < 0.5 * old.sum()
    assert after.codes.max() <= 2**scheme.bits - 1
    assert scheme.bits == 8 or scheme.scale_fields or (after.scales != before.scales).any()


def test_errors_cancel_across_channels_too(device):
    scheme, weight = Scheme.of(4, 64), torch.randn(101, 128, device=device)
    x, g = correlated(2000, 128, device), correlated(4000, 101, device)
    bands = [factor(part, damping=OUTPUT_DAMPING) for part in g.tensor_split(2, 1)]
    results = solve(weight, x, scheme, bands), solve(weight, x, scheme)
    both, inputs_only = ((x @ (r.values(scheme) - weight).T @ g.T).norm() ** 2 for r in results)
    assert both < 0.7 * inputs_only


def test_solve_inverts_the_damped_hessian(device):
    x, rows = correlated(300, 70, device), torch.randn(1, 5, 70, device=device)
    factored, hessian = factor(x), x.T @ x
    hessian.diagonal().copy_((factored.diagonal * factored.unit).flatten())
    torch.testing.assert_close(factored.solve(rows) @ hessian, rows, atol=1e-3, rtol=0)


@pytest.mark.parametrize("hazard", ["no token", "one token", "dead inputs", "one huge input"])
def test_singular_hessians_give_sound_weights(hazard, device):
    scheme, weight = Scheme.of(4, 32), torch.randn(16, 96, device=device)
    x = correlated({"no token": 0, "one token": 1}.get(hazard, 200), 96, device)
    x[:, :40] *= hazard != "dead inputs"
    x[:, 50] *= 1e6 if hazard == "one huge input" else 1
    error = solve(weight, x, scheme).values(scheme) - weight
    assert error.norm() < 0.15 * weight.norm()
    assert error[:, :40].norm() < 0.15 * weight[:, :40].norm()  # dead today is not dead always


def test_an_indefinite_hessian_is_damped_until_it_factors(device):
    hessians = torch.tensor([[[1.0, 1.5], [1.5, 1.0]], [[1.0, 0.5], [0.5, 1.0]]], device=device)
    indefinite, sound = FactoredHessian(hessians, [10**6] * 2, INPUT_DAMPING).matrix
    assert indefinite[0, 1].item() == pytest.approx(1.5)
    assert sound[0].tolist() == pytest.approx([1.01, 0.5], abs=1e-4)


@pytest.mark.parametrize("name", SCHEMES)
def test_zero_and_tiny_channels_take_no_error_from_others(name, device):
    scheme, weight = Scheme.parse(name), torch.randn(24, 64, device=device)
    weight[3], weight[20] = 0, weight[20] * 1e-4
    g = correlated(500, 24, device)
    bands = [factor(g, damping=OUTPUT_DAMPING)]
    values = solve(weight, correlated(500, 64, device), scheme, bands).values(scheme)
    assert not values[3].any()
    assert (values[20] - weight[20]).norm() < 0.75 * weight[20].norm()


def test_gptq_ends_with_searched_scales():
    """Inputs are uncorrelated, so error feedback gains nothing here."""
    scheme, weight, x = Scheme.of(4, 64), torch.randn(100, 128), torch.randn(8000, 128)
    x[:, ::64] *= 30
    results = solve(weight, x, scheme), round_plainly(weight, scheme, torch.bfloat16)
    ours, plain = ((x @ (r.values(scheme) - weight).T).square().sum() for r in results)
    assert ours < 0.5 * plain


def test_the_scale_search_serves_the_important_input():
    weight, importance, scheme = torch.randn(200, 64), torch.ones(64), Scheme.of(4, 64)
    importance[5] = 1e4
    (scales,), _ = search_scales(
        weight[None], importance[None], scheme.scale_factors, scheme, torch.float32
    )
    ours = (weight / scales).round().clamp(-8, 7) * scales
    plain = round_plainly(weight, scheme, torch.float32).values(scheme)
    assert (ours - weight)[:, 5].norm() < 0.5 * (plain - weight)[:, 5].norm()
