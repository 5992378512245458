"""Whatever a user does with a model or its cache, it behaves as the dense one does."""

import copy
import gc
import io
import random
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from inspect import signature
from itertools import pairwise

import peft
import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama as llama

import quantkit
from quantkit.decoding.step import has_float32_experts
from quantkit.fusion.lowering import PRIMITIVES, Primitive
from quantkit.fusion.matmuls import MATMULS
from quantkit.fusion.tape import Tape
from quantkit.runtime import gpu
from tests.causal import decode, distance, own_code, packed_and_dense, prompts, replayed
from tests.language import language_model

pytestmark = pytest.mark.filterwarnings("ignore:quantkit. (float32|dequantizing)")


@pytest.fixture
def models(fast):
    """In 16 bits on a GPU, so that the real kernels run."""
    return lambda kind="llama", **changes: packed_and_dense(
        kind, fast, torch.float32 if fast == "cpu" else torch.float16, **changes
    )


def assert_same(model, dense, count=5, **options):
    tokens, expected = decode(dense, count, **options)
    found = decode(model, count, follow=tokens, **options)[1]
    assert distance(found, expected) < (1e-4 if model.dtype == torch.float32 else 0.01)


def test_a_step_is_kept_between_calls_and_has_few_kernels(models, traces):
    model, dense = models("qwen3", num_hidden_layers=3, layer_types=["full_attention"] * 3)
    for mode in (torch.inference_mode, torch.no_grad, torch.inference_mode):
        with mode():
            assert_same(model, dense)
    assert replayed(model) and len(traces) == 1
    (step,) = model._quantkit.decoder.steps.values()
    names = [getattr(node.op, "__name__", type(node.op).__name__) for node in step.program.steps]
    layer = (
        "RowKernel linear.default AttentionKernel linear.default RowKernel run_gated linear.default"
    )
    assert " ".join(names).count(layer) == 2  # the first layer also has the tables and the mask


def test_the_first_call_gives_the_bits_of_every_later_one(fast):
    model, _ = packed_and_dense("qwen3_5_text", fast, torch.bfloat16)
    assert torch.equal(decode(model, 5)[1], decode(model, 5)[1])


def test_a_pipeline_streams_through_the_same_step(models, tmp_path):
    model, _ = models(vocab_size=512)
    tokenizer = transformers.AutoTokenizer.from_pretrained(language_model(tmp_path / "tokenizer"))
    streamer = transformers.TextIteratorStreamer(tokenizer, skip_prompt=True)
    pipeline = transformers.pipeline(
        "text-generation", model, tokenizer=tokenizer, device=model.device
    )
    pipeline("the", max_new_tokens=6, do_sample=True, streamer=streamer)
    assert replayed(model) and list(streamer)


def test_a_model_with_no_cache_says_why_it_is_slow(models):
    with pytest.warns(UserWarning, match="keeps no cache"):
        decode(models()[0], 3, use_cache=False)


def test_torch_compile_sees_the_models_own_code(models):
    model, dense = models()
    assert_same(model, dense)
    ids = prompts()["input_ids"]
    with torch.no_grad():
        found = torch.compile(model, fullgraph=True, backend="eager")(ids.to(model.device))
        assert distance(found.logits.float(), dense(ids).logits) < 0.01


def steer(module, args, output):
    return output + torch.linspace(-1, 1, output.shape[-1]).to(output)


CHANGES = {
    "hook": lambda m, _: m.model.layers[0].register_forward_hook(steer),
    "instance": lambda m, _: setattr(m.model.layers[1].mlp, "forward", torch.tanh),
    "class": lambda _, patch: patch.setattr(llama.LlamaMLP, "forward", lambda self, x: x),
    "function": lambda _, patch: patch.setattr(llama, "rotate_half", torch.neg),
    "attribute": lambda m, _: setattr(m.model.layers[1].self_attn, "scaling", 1.0),
    "config": lambda m, _: setattr(m.config, "num_hidden_layers", 1),
    "module": lambda m, _: setattr(m.model.layers[0].mlp, "act_fn", torch.nn.Tanh()),
    "data": lambda m, _: setattr(m.model.norm.weight, "data", -m.model.norm.weight.data),
    "in place": lambda m, _: m.model.norm.weight.data.neg_(),
}


@pytest.mark.filterwarnings("ignore:quantkit")
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect_at_the_very_next_token(change, models, monkeypatch):
    outputs = []
    for model in models():
        ids, cache = prompts(model.device, False)["input_ids"], transformers.DynamicCache()
        with torch.no_grad(), monkeypatch.context() as patch:
            for number, piece in enumerate(ids.split([10, 1, 1, 1, 1, 1, 1], 1)):
                if number == 4:
                    assert not hasattr(model, "_quantkit") or replayed(model)
                    CHANGES[change](model, patch)
                outputs.append(model(piece, past_key_values=cache).logits[:, -1].float().cpu())
    assert max(map(distance, outputs[:7], outputs[7:])) < 0.01


@pytest.mark.filterwarnings("ignore:quantkit")
def test_a_change_made_by_a_callback_of_generate(models, monkeypatch):
    logits = []
    for model in models():

        def allowed(row, ids, model=model):
            if len(ids) == 19:
                CHANGES["attribute"](model, monkeypatch)
            return [len(ids)]

        logits.append(decode(model, 7, prefix_allowed_tokens_fn=allowed)[1])
    assert distance(*logits) < 0.01


def test_a_change_between_two_calls_that_share_a_cache(models, monkeypatch):
    logits = []
    for model in models():
        options = dict(max_new_tokens=4, return_dict_in_generate=True, output_logits=True)
        options |= dict(
            suppress_tokens=list(range(1, 120)), past_key_values=transformers.DynamicCache()
        )
        text = model.generate(**prompts(model.device, False), **options).sequences
        CHANGES["attribute"](model, monkeypatch)
        output = model.generate(text, attention_mask=torch.ones_like(text), **options)
        logits.append(torch.stack(output.logits).float().cpu())
    assert distance(*logits) < 0.01


def test_a_hook_runs_once_for_each_step_and_only_while_it_is_there(models):
    model, dense = models()
    seen = []
    with (
        model.model.norm.register_forward_hook(lambda *_: seen.append(1)),
        pytest.warns(UserWarning, match="<lambda> must run at each step"),
    ):
        decode(model, 6)
    assert len(seen) == 6
    assert_same(model, dense)
    assert replayed(model)


def test_an_adapter_added_scaled_and_switched_off(models):
    model, dense = models()
    assert_same(model, dense)
    lora = dict(
        target_modules=["q_proj", "v_proj", "up_proj"], init_lora_weights=False, lora_alpha=2
    )
    tuned, twin = (peft.get_peft_model(m, peft.LoraConfig(**lora)).eval() for m in (model, dense))
    peft.set_peft_model_state_dict(tuned, peft.get_peft_model_state_dict(twin))
    assert_same(model, dense)
    assert replayed(model)
    for each in (model, dense):
        each.model.layers[0].mlp.up_proj.scaling["default"] = 2.0
    assert_same(model, dense)
    with tuned.disable_adapter(), twin.disable_adapter():
        assert_same(model, dense)


@pytest.mark.parametrize("kind", ["gemma3_text", "qwen3_5_text"])
def test_a_cache_can_be_kept_copied_read_and_passed_back(kind, models):
    results = []
    for model in models(kind):
        ids = prompts(model.device, False)["input_ids"]
        cache = transformers.DynamicCache(config=model.config)
        with torch.no_grad():
            for piece in ids[:, :13].split([9, 1, 1, 1, 1], 1):
                model(piece, past_key_values=cache)
            model.generate(ids.flip(1), max_new_tokens=4)  # another sequence takes its place
            model(ids[:, 13:14], past_key_values=cache)
            twin, keys = copy.deepcopy(cache), cache.layers[-1].keys
            assert type(twin.layers[-1]) is transformers.DynamicLayer
            assert isinstance(cache.layers[-1], transformers.DynamicLayer)
            pieces = ids[:, 14:15], ids[:, :3], ids[:, 5:6]
            logits = [model(p, past_key_values=c).logits for c in (cache, twin) for p in pieces]
        results.append([t.float().cpu() for t in (keys, *logits)])
    assert max(map(distance, *results)) < 0.01


def test_it_outgrows_its_store_and_moves_a_window_without_a_new_trace(models, monkeypatch, traces):
    monkeypatch.setattr("quantkit.decoding.cache._LEAST_ROOM", 8)
    assert_same(*models("gemma3_text"), 40)
    assert len(traces) == 1


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_a_text_longer_than_the_masks_gets_a_new_step(kind, models, monkeypatch, traces):
    monkeypatch.setattr("quantkit.decoding.decoder._horizon", lambda length, plan: length + 8)
    model, dense = models(kind)
    assert_same(model, dense, 12)
    assert replayed(model) and len(traces) == (2 if kind == "llama" else 3)


def test_one_trace_serves_batches_of_two_to_eight_and_any_length(models, traces):
    model, dense = models()
    for batch, length in ((3, 5), (8, 30), (2, 400), (5, 2)):
        ids = torch.randint(3, 120, (batch, length + 3))
        mask = torch.ones_like(ids)
        mask[1, : length // 2] = 0
        with torch.no_grad():
            cache, expected = transformers.DynamicCache(), dense(ids, mask).logits
            for start, end in pairwise([0, *range(length, length + 4)]):
                new, seen = (t.to(model.device) for t in (ids[:, start:end], mask[:, :end]))
                found = model(new, attention_mask=seen, past_key_values=cache).logits[:, -1].float()
                assert distance(found, expected[:, end - 1]) < 0.01
        assert replayed(model)
    assert len(traces) == 1


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "gpt_oss", "gpt2", "falcon"])
@torch.no_grad()
def test_one_trace_checks_drafts_of_any_size(kind, models, traces):
    model, dense = models(kind)
    ids, cache = torch.randint(3, 120, (1, 60)), transformers.DynamicCache(config=model.config)
    expected, length = dense(ids).logits, 17
    model(ids[:, :length].to(model.device), past_key_values=cache)
    cache.activate_past_recording()
    for count, wrong in ((5, 2), (16, 0), (1, 0), (2, 1), (9, 8), (1, 0)):
        piece = ids[:, length : length + count].clone()
        piece[:, count - wrong :] = 7
        found = model(piece.to(model.device), past_key_values=cache).logits.float()
        start, length = length, length + count - wrong
        rows = (found[:, : count - wrong].cpu() - expected[:, start:length]).norm(dim=-1)
        assert (rows / expected[:, start:length].norm(dim=-1)).median() < 0.01 and replayed(model)
        cache.crop(-wrong)
    assert len(traces) == 2 and cache.get_seq_length() == length


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "qwen3_5_text", "bloom"])
@torch.no_grad()
def test_two_caches_take_turns_and_beams_are_reordered(kind, models):
    results = []
    for model in models(kind):
        ids, draw = torch.randint(3, 120, (4, 30), generator=torch.manual_seed(1)), random.Random(0)
        caches = [transformers.DynamicCache(config=model.config) for _ in range(2)]
        name = "cache" if "cache" in signature(model.forward).parameters else "past_key_values"
        logits = []
        for piece in ids.to(model.device).split([10, 10, *[1] * 10], 1):
            cache = caches[len(logits) % 2]
            logits.append(model(piece, **{name: cache}).logits[:, -1].float().cpu())
            cache.reorder_cache(torch.tensor(draw.choices(range(4), k=4), device=model.device))
        results.append([*logits, cache.layers[-1].keys.float().cpu()])
    assert max(map(distance, *results)) < 0.01


@torch.no_grad()
def test_a_cache_that_is_reset_or_copied_in_part_starts_afresh(models):
    results = []
    for model in models():
        ids, cache = prompts(model.device, False)["input_ids"], transformers.DynamicCache()
        logits = [model(p, past_key_values=cache).logits for p in ids.split([13, 1, 1, 1], 1)]
        twin = copy.copy(cache)
        twin.layers = [copy.copy(layer) for layer in cache.layers]
        for number, each in enumerate((cache, twin, cache, twin, cache, cache)):
            logits.append(model(ids[:, number, None], past_key_values=each).logits)
            if number == 4:
                cache.reset()
        results.append([t.float().cpu() for t in logits])
    assert max(map(distance, *results)) < 0.01


@pytest.mark.parametrize("bad", [120, -1])
@torch.no_grad()
def test_a_token_outside_the_vocabulary_is_named_and_harms_nothing(bad, models):
    model, dense = models()
    ids = prompts(model.device, False)["input_ids"]
    cache = model(ids).past_key_values
    model(ids[:, :1], past_key_values=cache)
    wrong = torch.full_like(ids[:, :1], bad)
    for call in (
        lambda: model(wrong, past_key_values=cache),
        lambda: model.generate(torch.cat([ids] * 5 + [wrong], 1), max_new_tokens=2),
    ):
        with pytest.raises(quantkit.QuantkitError, match=f"token {bad}, but the model has 120"):
            call()
    assert_same(model, dense)
    assert replayed(model) and cache.get_seq_length() == 17


@pytest.mark.parametrize("kind", ["longrope", "dynamic"])
def test_rotary_tables_that_switch_in_the_middle_of_a_reply(kind, models):
    factors = dict(
        short_factor=[1.0] * 16, long_factor=[4.0] * 16, original_max_position_embeddings=22
    )
    rope = dict(rope_type=kind, rope_theta=1e4, factor=2.0) | (
        factors if kind == "longrope" else {}
    )
    model, dense = models(
        rope_parameters=rope, max_position_embeddings=22 if kind == "dynamic" else 44
    )
    with warnings.catch_warnings(action="ignore"):
        assert_same(model, dense, 5)
        assert replayed(model)
        assert_same(model, dense, 12)
        assert_same(model, dense, 5)


@pytest.mark.parametrize(
    "options",
    [
        dict(num_beams=3),
        dict(cache_implementation="static"),
        dict(guidance_scale=3.0),
        dict(prompt_lookup_num_tokens=2, repetition_penalty=0.5),
        dict(no_repeat_ngram_size=2, forced_eos_token_id=0),
    ],
    ids=str,
)
def test_generation_settings(options, fast):
    model, dense = packed_and_dense("llama", fast)
    inputs = prompts(padded=False)
    expected = dense.generate(**inputs, max_new_tokens=8, **options)
    assert torch.equal(
        model.generate(**prompts(fast, False), max_new_tokens=8, **options).cpu(), expected
    )
    # On a GPU, only our attention checks a draft, and it does not take float32.
    assert replayed(model) or (fast == "cuda" and "prompt_lookup_num_tokens" in options)
    model.generation_config.update(**options)
    found = quantkit.generate(model, inputs["input_ids"][0].tolist(), 8).token_ids
    assert found == expected[0, -8:].tolist()


@pytest.mark.filterwarnings("ignore:quantkit")
@pytest.mark.parametrize("output", ["hidden_states", "attentions"])
def test_further_outputs(output, models):
    found = []
    for model in models():
        model.set_attn_implementation("eager")
        options = {f"output_{output}": True, "return_dict_in_generate": True}
        force = dict(prefix_allowed_tokens_fn=lambda row, ids: [len(ids)])
        steps = model.generate(**prompts(model.device), max_new_tokens=5, **options, **force)[
            output
        ]
        found.append(torch.cat([layers[-1].float().cpu().flatten() for layers in steps[1:]]))
    assert distance(*found) < 0.01


def test_threads_share_a_model(models):
    model, _ = models()
    texts = [list(range(3 + n, 20 + 2 * n)) for n in range(4)]
    alone = [quantkit.generate(model, text, 12).token_ids for text in texts]
    with ThreadPoolExecutor(4) as pool:
        together = pool.map(lambda text: quantkit.generate(model, text, 12).token_ids, texts * 2)
    assert list(together) == alone * 2


def test_steps_are_bounded_and_go_with_the_model(models, monkeypatch):
    monkeypatch.setattr("quantkit.decoding.decoder._HORIZON", 64)
    model, _ = models()
    gc.disable()
    try:
        for batch in (1, *range(8, 100, 16)):
            ids = torch.ones(batch, 3, dtype=torch.long, device=model.device)
            kept = model.generate(ids, max_new_tokens=6, return_dict_in_generate=True)
        steps = [weakref.ref(step) for step in model._quantkit.decoder.steps.values()]
        weight = weakref.ref(model.model.layers[0].mlp.down_proj.weight_scale)
        del model
        assert len(steps) == 6 and not any(step() for step in steps) and weight() is None
        assert kept.past_key_values.layers[0].keys.shape[::2] == (88, 8)
    finally:
        gc.enable()


def test_copies_and_casts_stay_fast_and_right(models):
    model, dense = models()
    assert_same(model, dense)
    torch.save(model, saved := io.BytesIO())
    saved.seek(0)
    for twin in (copy.deepcopy(model), torch.load(saved, weights_only=False), model.half()):
        assert_same(twin, dense)
        assert replayed(twin)


@pytest.mark.parametrize(("dtype", "factor"), [(torch.float32, 1.002), (torch.bfloat16, 1.15)])
def test_a_fault_in_fusion_is_caught_before_it_is_used(dtype, factor, fast, monkeypatch):
    wrong = Primitive(f"{{}} + {{}} * {factor}f", lambda a, b: a + b * factor)
    model, _ = packed_and_dense("llama", fast, dtype)
    with own_code(model):
        tokens, expected = decode(model, 5)
    monkeypatch.setitem(PRIMITIVES, "add", wrong)
    with pytest.warns(UserWarning, match="fused step differs"):
        assert distance(decode(model, 5, follow=tokens)[1], expected) < (factor - 1) / 10
    assert not replayed(model)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:quantkit")
def test_a_gpu_without_our_kernels(monkeypatch):
    monkeypatch.setattr(gpu, "why_no_kernels", lambda index: "switched off")
    model, dense = packed_and_dense("llama", "cuda", torch.float16)
    assert_same(model, dense)
    assert not quantkit.generate(model, [3, 4], 5).cuda_graph


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@torch.no_grad()
def test_experts_that_a_graph_would_all_run_are_noticed(dtype):
    mixture = packed_and_dense("mixtral", "cpu", dtype)[0].model.layers[0].mlp
    x = torch.ones(1, 1, 128, dtype=dtype)
    with (tape := Tape(x.device)):
        mixture(x)
    assert has_float32_experts(tape) == (dtype == torch.float32)


def multiplies_its_cache(model):
    """Whether a step has a matmul with a row for each slot of the cache."""
    (step,) = model._quantkit.decoder.steps.values()
    products = (node for node in step.program.steps if node.op in MATMULS)
    return any(node.output.numel >= step.horizon * node.output.shape[-1] for node in products)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", ["deepseek_v2", "deepseek_v3"])
def test_latents_are_not_expanded(kind, attention, models):
    model, dense = models(kind, first_k_dense_replace=2)
    model.set_attn_implementation(attention)
    assert_same(model, dense)
    assert replayed(model) and not multiplies_its_cache(model)


def test_latents_whose_expansion_is_not_linear_keep_it(models):
    model, dense = models("deepseek_v3", first_k_dense_replace=2)
    linear = type(model.model.layers[0].self_attn).expand_kv
    for each in (model, dense):  # a bound that no value reaches yet
        for layer in each.model.layers:
            own = layer.self_attn
            own.expand_kv = lambda *args, own=own: [t.clamp(-99, 99) for t in linear(own, *args)]
    assert_same(model, dense)
    assert replayed(model) and multiplies_its_cache(model)
