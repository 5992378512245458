import sys
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers.models.llama import modeling_llama as llama

from quantkit.fusion import functions
from quantkit.fusion.functions import fusing_functions
from tests.causal import VOCABULARY, distance, packed_and_dense

pytestmark = pytest.mark.filterwarnings("ignore:quantkit")


@pytest.fixture
def runs(monkeypatch):
    """The plans that have run, in order."""
    seen, run = [], functions._Plan.__call__
    monkeypatch.setattr(functions._Plan, "__call__", lambda *a: seen.append(a[0]) or run(*a))
    functions._stand_in_for.cache_clear()
    return seen


def assert_same(model, dense, length):
    ids = torch.randint(VOCABULARY, (1, length))
    with torch.no_grad():
        found = distance(model(ids.to(model.device)).logits.float(), dense(ids).logits)
    assert found < (1e-4 if model.dtype == torch.float32 else 0.01)


def models(kind, device):
    return packed_and_dense(kind, device, torch.float32 if device == "cpu" else torch.float16)


@pytest.mark.parametrize("kind", ["llama", "gpt_neox", "glm4"])  # whole, partial and interleaved
def test_rotary_has_one_plan_for_every_length(kind, fast, runs):
    model, dense = models(kind, fast)
    for length in (512, 531):
        assert_same(model, dense, length)
    assert len(runs) == 4 and len(set(runs)) == 1


def test_a_helper_that_is_patched_later_runs_each_time(fast, runs, monkeypatch):
    (model, dense), rotary = models("llama", fast), llama.apply_rotary_pos_emb
    assert_same(model, dense, 512)
    calls = []
    monkeypatch.setattr(llama, "rotate_half", lambda x: calls.append(x.device) or x * 0.5)
    assert_same(model, dense, 512)
    assert len(calls) == 8 and llama.apply_rotary_pos_emb is rotary


# x is [batch, heads, tokens, width], and t is [batch, tokens, width].
FUSED = [
    "x * t[:, None] + x",
    "torch.cat([x[..., : x.shape[-1] // 2] * 2, x[..., x.size(-1) // 2 :]], -1) + 1, t.exp() * 2",
]
NOT_FUSED = [
    "x.exp() * (2 if x.shape[2] > 45 else 1) + 1",
    "x.exp() * (2 if x.numel() > 9000 else 1) + 1",
    "x.exp() * (2 if x.shape == (3, 2, 50, 16) else 1) + 1",
    "x[:, :, :20].exp() + 1",
    "x.exp() * t[:1, None] + 1",
    "x.exp() * t[:, None, :1] + 1",
    "x.cumsum(2) * 2 + 1",
    "x.exp() * TABLE + 1",
    "x.exp() * 2 + 1, t",
    "x.mul_(2).exp() + 1",
]


@pytest.mark.parametrize("body", FUSED + NOT_FUSED)
@torch.no_grad()
def test_only_what_serves_any_length_is_fused(body, device, runs, monkeypatch):
    home = types.ModuleType("transformers_modules.sample")
    monkeypatch.setitem(sys.modules, home.__name__, home)
    vars(home).update(torch=torch, TABLE=torch.randn(16, device=device))
    exec(f"class Model: pass\ndef function(x, t): return {body}", vars(home))
    for batch, length in ((2, 40), (3, 50)):
        x = torch.randn(batch, length, 2, 32, device=device)[..., 16:].transpose(1, 2)
        t = torch.randn(batch, length, 16, device=device)
        expected = home.function(x.clone(), t)
        with fusing_functions([home.Model], (batch, length)), ThreadPoolExecutor() as other:
            other.submit(torch.no_grad()(home.function), x.clone(), t).result()
            torch.testing.assert_close(home.function(x, t), expected, check_stride=True)
    assert len(runs) == 2 * (body in FUSED)


def test_the_globals_beside_a_users_class_stay_as_they_are():
    class Own:
        pass

    before = assert_same
    with fusing_functions([Own], (1, 512)):
        assert assert_same is before
