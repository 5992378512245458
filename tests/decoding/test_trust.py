"""A replay computes what the model's own code computes now, whatever has changed since a trace."""

import cProfile
import pstats

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers.models.llama import modeling_llama as llama

from quantkit.decoding import fast_path
from quantkit.decoding.step import Step
from tests.causal import distance, own_code, packed_and_dense, prompts, replayed

pytestmark = pytest.mark.filterwarnings("ignore:quantkit")
SETTINGS = {"gain": 1.0}


@pytest.fixture(params=["fused", "not fused", pytest.param("cuda", marks=pytest.mark.gpu)])
def packed(request, monkeypatch):
    if request.param == "cuda":
        return lambda kind="llama", **sizes: packed_and_dense(kind, "cuda", torch.half, **sizes)[0]
    switch = "is_fast" if request.param == "fused" else "gains_by_replay"
    monkeypatch.setattr(fast_path, switch, lambda _: True)
    return lambda kind="llama", **sizes: packed_and_dense(kind, "cpu", **sizes)[0]


@torch.no_grad()
def steps(model):
    torch.manual_seed(1)
    ids, cache = prompts(model.device, False)["input_ids"].repeat(1, 2), transformers.DynamicCache()
    pieces = ids[:, :23].split([20, 1, 1, 1], 1)
    return torch.cat([model(p, past_key_values=cache).logits[:, -1] for p in pieces]).float().cpu()


def own_steps(model):
    with own_code(model):
        return steps(model)


def wrap(patch, owner, name, change):
    plain = getattr(owner, name)
    patch.setattr(owner, name, lambda *args, **kwargs: change(plain, *args, **kwargs))


def without_head_0(plain, *args, **kwargs):
    y = plain(*args, **kwargs)
    return y * (torch.arange(y.shape[1], device=y.device) > 0)[:, None, None]


def negated_values(plain, self, keys, values, *args, **kwargs):
    return plain(self, keys, -values, *args, **kwargs)


CHANGES = {
    "a global dict": lambda m, patch: patch.setitem(SETTINGS, "gain", -1.0),
    "torch's attention": lambda m, p: wrap(p, F, "scaled_dot_product_attention", without_head_0),
    "a function of torch": lambda m, patch: patch.setattr(torch, "rsqrt", torch.sqrt),
    "the cache": lambda m, p: wrap(p, transformers.DynamicCache, "update", negated_values),
    "a cache layer": lambda m, p: wrap(p, transformers.DynamicLayer, "update", negated_values),
    "scales": lambda m, _: m.model.layers[0].mlp.down_proj.weight_scale.data.mul_(3),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_two_replies_takes_effect(change, packed, monkeypatch):
    wrap(monkeypatch, llama, "rotate_half", lambda plain, x: plain(x) * SETTINGS["gain"])
    before = steps(model := packed())
    assert replayed(model)
    CHANGES[change](model, monkeypatch)
    found, expected = steps(model), own_steps(model)
    assert distance(found, expected) < 0.01 < 0.05 < distance(before, expected)


def test_a_second_reply_on_one_cache_is_checked_too(packed, monkeypatch):
    wrap(monkeypatch, llama, "rotate_half", lambda plain, x: plain(x) * SETTINGS["gain"])
    model, logits = packed(), []
    options = dict(max_new_tokens=3, return_dict_in_generate=True, output_logits=True)
    for model._quantkit.is_on in (True, False):
        options |= dict(past_key_values=transformers.DynamicCache())
        text = prompts(model.device, False)["input_ids"]
        for gain in (1.0, -1.0):
            monkeypatch.setitem(SETTINGS, "gain", gain)
            only = dict(prefix_allowed_tokens_fn=lambda row, ids: [len(ids)])
            output = model.generate(text, attention_mask=torch.ones_like(text), **options, **only)
            text = output.sequences
        logits.append(torch.stack(output.logits).float().cpu())
    assert distance(*logits) < 0.01


@torch.no_grad()
def test_a_short_turn_in_a_loop_of_ones_own_is_checked_too(packed, monkeypatch):
    wrap(monkeypatch, llama, "rotate_half", lambda plain, x: plain(x) * SETTINGS["gain"])
    model, logits = packed(), []
    for model._quantkit.is_on in (True, False):
        ids, cache = prompts(model.device, False)["input_ids"], transformers.DynamicCache()
        for number, piece in enumerate(ids.split([6, 1, 3, 1, 4, 1], 1)):
            monkeypatch.setitem(SETTINGS, "gain", 1.0 if number < 4 else -1.0)
            last = model(piece, past_key_values=cache).logits
        logits.append(last.float().cpu())
    assert distance(*logits) < 0.01


def test_an_unchanged_model_gets_one_dry_run_for_each_reply(packed, monkeypatch):
    steps(model := packed())
    verdicts = []
    wrap(monkeypatch, Step, "repeats", lambda plain, *args: verdicts.append(plain(*args)) or True)
    steps(model), steps(model)
    assert verdicts == [True, True]


def test_a_patch_that_only_looks_at_tensors_sees_each_step(packed, monkeypatch):
    steps(model := packed())
    seen = []
    wrap(monkeypatch, llama, "rotate_half", lambda plain, x: seen.append(x) or plain(x))
    steps(model)
    seen.clear()
    steps(model)
    assert len(seen) == 4 * 4 and all(x.numel() for x in seen)


def test_dropout_gives_what_the_seed_calls_for(packed):
    model = packed("gpt2", resid_pdrop=0.1)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.train()
    assert distance(steps(model), own_steps(model)) < 0.01


@pytest.mark.parametrize("beams", [1, 2])
def test_a_hook_added_in_the_middle_of_a_reply(beams, packed):
    model, calls = packed(), []

    def allowed(row, ids):
        if len(ids) == 19:
            model.model.layers[0].register_forward_hook(lambda *_: calls.append(1))
        return list(range(120))

    inputs = prompts(model.device, False) | dict(max_new_tokens=10, num_beams=beams)
    model.generate(**inputs)  # it has no callback, and so needs no guard
    model.generate(**inputs, prefix_allowed_tokens_fn=allowed)
    assert len(calls) == 6 * beams


def test_a_profiler_goes_on_after_the_first_step(packed):
    model = packed()
    with cProfile.Profile() as profile:
        model.generate(**prompts(model.device), max_new_tokens=10)
    counts = {key[2]: entry[0] for key, entry in pstats.Stats(profile).stats.items()}
    assert counts["prepare_inputs_for_generation"] == 10
