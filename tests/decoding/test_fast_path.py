"""Whatever a user does with a model or its cache, it behaves as the dense one does."""

import copy
import gc
import io
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama as llama

import quantkit
from quantkit.decoding.step import Step
from quantkit.fusion.lowering import PRIMITIVES
from quantkit.runtime import gpu
from tests.causal import decode, distance, packed_and_dense, prompts, replayed
from tests.language import language_model

pytestmark = pytest.mark.filterwarnings("ignore:quantkit. (float32|dequantizing)")


@pytest.fixture
def models(fast):
    """In 16 bits on a GPU, so that the real kernels run."""
    return lambda kind="llama", **changes: packed_and_dense(
        kind, fast, torch.float32 if fast == "cpu" else torch.float16, **changes
    )


@pytest.fixture
def traces(monkeypatch):
    seen, trace = [], Step.trace
    monkeypatch.setattr(Step, "trace", lambda *args: seen.append(1) or trace(*args))
    return seen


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
    ((step, _),) = model._quantkit.decoder.steps.values()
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
            assert type(twin.layers[-1]) is type(cache.layers[-1]) is transformers.DynamicLayer
            pieces = ids[:, 14:15], ids[:, :3], ids[:, 5:6]
            logits = [model(p, past_key_values=c).logits for c in (cache, twin) for p in pieces]
        results.append([t.float().cpu() for t in (keys, *logits)])
    assert max(map(distance, *results)) < 0.01


def test_it_outgrows_its_cache_and_moves_a_window(models, monkeypatch, traces):
    monkeypatch.setattr("quantkit.decoding.decoder._capacity", lambda length, call: length + 40)
    monkeypatch.setattr("quantkit.decoding.cache._WINDOW_SLACK", 8)
    assert_same(*models("gemma3_text"), 60)
    assert len(traces) == 2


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


def test_steps_are_bounded_and_go_with_the_model(models):
    model, _ = models()
    gc.disable()
    try:
        for batch in range(1, 7):
            ids = torch.ones(batch, 3, dtype=torch.long, device=model.device)
            kept = model.generate(ids, max_new_tokens=6, return_dict_in_generate=True)
        steps = [weakref.ref(step) for step, _ in model._quantkit.decoder.steps.values()]
        weight = weakref.ref(model.model.layers[0].mlp.down_proj.weight_scale)
        del model
        assert len(steps) == 4 and not any(step() for step in steps) and weight() is None
        assert kept.past_key_values.layers[0].keys.shape[::2] == (6, 8)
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


def test_a_fault_in_fusion_is_caught_before_it_is_used(models, monkeypatch):
    monkeypatch.setitem(PRIMITIVES, "neg", PRIMITIVES["exp"])
    with pytest.warns(UserWarning, match="fused step differs"):
        assert_same(*models())


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:quantkit")
def test_a_gpu_without_our_kernels(monkeypatch):
    monkeypatch.setattr(gpu, "why_no_kernels", lambda index: "switched off")
    model, dense = packed_and_dense("llama", "cuda", torch.float16)
    assert_same(model, dense)
    assert not quantkit.generate(model, [3, 4], 5).cuda_graph
