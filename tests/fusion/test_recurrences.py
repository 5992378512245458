"""Our scan against the functions that transformers has for it."""

import pytest
import torch
import torch.nn.functional as F
from transformers.models.mamba2 import modeling_mamba2 as mamba2
from transformers.models.qwen3_next import modeling_qwen3_next as qwen

from quantkit.fusion.recurrences import Recurrences
from quantkit.ops import scan
from tests.causal import VOCABULARY, decode, distance, packed_and_dense, replayed

pytestmark = pytest.mark.filterwarnings("ignore:quantkit. (float32|dequantizing)")
SIZES = [(1, 128, 128, False), (70, 128, 128, True), (33, 48, 40, True), (17, 256, 8, False)]


@pytest.fixture
def scans(monkeypatch):
    """The counts of tokens that our op has got."""
    seen, real = [], scan.scan
    monkeypatch.setattr(scan, "scan", lambda *args: seen.append(args[0].shape[1]) or real(*args))
    return seen


def assert_replaced(function, scans, device, args, options):
    expected = function(*args, **options)
    moved = {k: v.to(device) if torch.is_tensor(v) else v for k, v in options.items()}
    found = Recurrences()(function)(*(x.to(device) for x in args), **moved)
    assert scans[1:] == [args[0].shape[1]]
    for ours, theirs in zip(found, expected, strict=True):
        tolerance = 1e-4 if theirs.dtype == torch.float32 else 2e-3
        assert ours.dtype == theirs.dtype and distance(ours.float(), theirs.float()) < tolerance


@pytest.mark.parametrize(("tokens", "keys", "values", "continues"), SIZES)
def test_the_delta_rule(tokens, keys, values, continues, device, scans):
    args = [torch.randn(2, tokens, 3, size).bfloat16() for size in (keys, keys, values)]
    options = dict(g=-torch.rand(2, tokens, 3) / 4, beta=torch.rand(2, tokens, 3).bfloat16())
    options |= dict(initial_state=torch.randn(2, 3, keys, values) if continues else None)
    options |= dict(output_final_state=True, use_qk_l2norm_in_kernel=True, use_cache=True)
    assert_replaced(qwen.torch_chunk_gated_delta_rule, scans, device, args, options)


@pytest.mark.parametrize(("tokens", "keys", "values", "continues"), SIZES)
def test_a_state_space_layer(tokens, keys, values, continues, device, scans):
    x, b, c = (torch.randn(2, tokens, *size) for size in ((6, values), (2, keys), (2, keys)))
    args = x, torch.randn(2, tokens, 6), -torch.rand(6), b, c
    options = dict(chunk_size=8, D=torch.randn(6), z=None, dt_bias=torch.randn(6), dt_softplus=True)
    options |= dict(initial_states=torch.randn(2, 6, values, keys) if continues else None)
    options |= dict(dt_limit=(0.1, 1.5), return_final_states=True)
    assert_replaced(mamba2.mamba2_chunk_scan, scans, device, args, options)


@pytest.mark.parametrize("kind", ["qwen3_5_text", "falcon_h1"])
@torch.no_grad()
def test_long_prompts_take_the_scan(kind, fast, scans):
    model, dense = packed_and_dense(kind, fast, torch.float32 if fast == "cpu" else torch.float16)
    ids = torch.randint(VOCABULARY, (8, 70))
    found = distance(model(ids.to(fast)).logits.float(), dense(ids).logits)
    assert 70 in scans and found < (1e-4 if fast == "cpu" else 0.01)


def test_a_step_leaves_the_scan_once_the_models_function_changes(fast, monkeypatch):
    dtype, tolerance = (torch.float32, 1e-4) if fast == "cpu" else (torch.float16, 0.02)
    model, dense = packed_and_dense("qwen3_next", fast, dtype)
    for scans in (True, False):
        tokens, expected = decode(dense, 5)
        assert distance(decode(model, 5, follow=tokens)[1], expected) < tolerance
        (step,) = model._quantkit.decoder.steps.values()
        assert replayed(model) and any("scan" in str(n.op) for n in step.program.steps) == scans
        monkeypatch.setattr(qwen, "l2norm", lambda x, **_: F.normalize(x, 1, -1))
