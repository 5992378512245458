import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from typer.testing import CliRunner

import quantkit
from quantkit.cli.commands import app
from tests.causal import own_code, packed_and_dense
from tests.language import language_model

pytestmark = pytest.mark.filterwarnings("ignore:quantkit")
SIZES = dict(vocab_size=64, hidden_size=64, intermediate_size=96, num_hidden_layers=2)
SIZES |= dict(num_attention_heads=4, num_key_value_heads=2, max_position_embeddings=48)
SIZES |= dict(initializer_range=0.3, pad_token_id=0, bos_token_id=0, eos_token_id=None)
PROMPT = [5, 9, 33, 2, 60]
DYNAMIC_ROPE = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}
MODELS = [  # and whether a step is one graph
    ("LlamaForCausalLM", {}, True),
    ("MistralForCausalLM", {"sliding_window": 6}, True),
    ("Qwen3ForCausalLM", {"head_dim": 32}, True),
    ("GPT2LMHeadModel", {}, True),
    ("Gemma2ForCausalLM", {"head_dim": 16, "sliding_window": 6}, True),
    ("GPTNeoXForCausalLM", {}, True),
    ("OPTForCausalLM", {"ffn_dim": 96, "word_embed_proj_dim": 64, "init_std": 0.3}, True),
    ("LlamaForCausalLM", DYNAMIC_ROPE, True),
    ("MambaForCausalLM", {}, True),
]


def dense_model(name="LlamaForCausalLM", **settings):
    cls = getattr(transformers, name)
    return cls(cls.config_class(**SIZES | settings)).eval()


def packed_model(name="LlamaForCausalLM", device="cpu", dtype=torch.float32, **settings):
    return quantkit.quantize_model(dense_model(name, **settings).to(device, dtype), 8)


def own_tokens(model, **options):
    ids = torch.tensor([PROMPT], device=model.device)
    with own_code(model):
        return model.generate(ids, max_new_tokens=20, **options)[0, len(PROMPT) :].tolist()


@pytest.mark.parametrize(("name", "settings", "graph"), MODELS)
def test_greedy_tokens_are_those_of_transformers(name, settings, graph, device):
    model = packed_model(name, device, **settings)
    model.generation_config.repetition_penalty = 1.3
    expected = own_tokens(model)
    result = quantkit.generate(model, PROMPT, 20)
    assert (result.token_ids, result.stopped_by) == (expected, "max_new_tokens")
    assert result.cuda_graph == (graph and device == "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "settings", "graph"), MODELS[:4])
def test_in_16_bits_each_token_is_the_unfused_models_best_to_rounding(name, settings, graph):
    model = packed_model(name, "cuda", torch.float16, **settings)
    result = quantkit.generate(model, PROMPT, 40)
    ids = torch.tensor([PROMPT + result.token_ids], device="cuda")
    logits = model(ids).logits[0, len(PROMPT) - 1 : -1]  # with gradients on, so unfused
    chosen = logits.gather(1, ids[0, len(PROMPT) :, None])[:, 0]
    assert result.cuda_graph
    assert (logits.max(1).values - chosen).max() < 0.05 * logits.std()


def test_a_model_that_drops_its_cache_sees_the_whole_text_again(device):
    """Phi-3 does so when long rope sets in. transformers 5.17 then gives it one token alone."""
    rope = dict(rope_type="longrope", rope_theta=1e4, short_factor=[1.0] * 8, long_factor=[4.0] * 8)
    settings = dict(rope_parameters=rope, original_max_position_embeddings=12)
    model = packed_model("Phi3ForCausalLM", device, **settings)
    assert quantkit.generate(model, PROMPT, 20).token_ids == own_tokens(model, use_cache=False)


def test_a_model_that_reads_its_mask_keeps_it(device):
    model, _ = packed_and_dense("git", device)
    assert quantkit.generate(model, PROMPT, 20).token_ids == own_tokens(model)


@pytest.mark.gpu
def test_float32_experts_run_without_a_graph():
    model = packed_model("MixtralForCausalLM", "cuda")
    result = quantkit.generate(model, PROMPT, 20)
    assert result.token_ids == own_tokens(model) and not result.cuda_graph


def test_sampling_follows_transformers_and_the_seed(device):
    model = packed_model(device=device)
    options = {"temperature": 3.0, "top_k": 30, "top_p": 0.95}
    torch.manual_seed(7)
    expected, state = own_tokens(model, do_sample=True, **options), torch.get_rng_state()
    runs = [quantkit.generate(model, PROMPT, 20, seed=seed, **options) for seed in (7, 8)]
    assert runs[0].token_ids == expected != runs[1].token_ids
    assert torch.equal(state, torch.get_rng_state())


def test_it_stops_at_the_end_of_text_or_of_the_context(device):
    model = packed_model("GPT2LMHeadModel", device)
    whole = quantkit.generate(model, PROMPT, 10**9)
    assert (len(whole.token_ids), whole.stopped_by) == (48 - len(PROMPT), "context length")
    for count in (1, 2, 3):
        assert quantkit.generate(model, PROMPT, count).token_ids == whole.token_ids[:count]
    model.generation_config.eos_token_id = end = whole.token_ids[6]
    ended = quantkit.generate(model, PROMPT)
    assert ended.token_ids == whole.token_ids[: whole.token_ids.index(end) + 1]
    assert ended.stopped_by == "end of text"


def test_logits_that_are_not_numbers_are_an_error():
    model = packed_model()
    model.model.norm.weight.data[3] = torch.nan
    with pytest.raises(quantkit.QuantkitError, match="hold NaN"):
        quantkit.generate(model, PROMPT)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prompt": []}, "empty"),
        ({"prompt": [64]}, "the token 64"),
        ({"prompt": [1] * 48}, "holds only 48"),
        ({"prompt": "text"}, "no tokenizer"),
        ({"max_new_tokens": 0}, "max_new_tokens must"),
        ({"temperature": -1}, "temperature must"),
        ({"top_p": 1.5}, "top_p must"),
        ({"device": "cpu"}, r"\.to\(\)"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(quantkit.QuantkitError, match=message):
        quantkit.generate(dense_model(), **{"prompt": PROMPT} | change)


@pytest.fixture
def checkpoint(tmp_path):
    """Word i is `wi`, but for an escape character in each odd one."""
    words = {f"w{i}" + "\x1b" * (i % 2): i for i in range(64)}
    backend = Tokenizer(models.WordLevel(words, "w0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    tokenizer.chat_template = "w2 {{ messages[0].content }} w4"
    tokenizer.save_pretrained(tmp_path / "dense")
    dense_model().save_pretrained(tmp_path / "dense")
    quantkit.quantize_checkpoint(tmp_path / "dense", tmp_path / "packed", device="cpu")
    return tmp_path / "packed"


def test_the_chat_template_and_streaming(checkpoint):
    pieces = []
    chat = quantkit.generate(checkpoint, "w6 w8", 12, on_text=pieces.append)
    assert len(pieces) > 1
    assert "".join(pieces) == chat.text
    for same in ("w2 w6 w8 w4", [2, 6, 8, 4], [{"role": "user", "content": "w6 w8"}]):
        assert quantkit.generate(checkpoint, same, 12, chat=False).token_ids == chat.token_ids


def test_the_command_prints_text_as_text(checkpoint):
    command = ["generate", str(checkpoint), "w6 w8", "--max-new-tokens", "12"]
    text = json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout)["text"]
    shown = CliRunner().invoke(app, command)
    assert "\x1b" in text
    assert shown.stdout == text.replace("\x1b", "\\x1b") + "\n"
    assert "tokens/s" in shown.stderr


@pytest.fixture
def tuned(checkpoint, tmp_path):
    """The dense export with an adapter, which is saved with a chat template of its own."""
    quantkit.convert(checkpoint, tmp_path / "export")
    dense = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    lora = dict(target_modules="all-linear", init_lora_weights=False, lora_dropout=0.5)
    model = peft.get_peft_model(dense, peft.LoraConfig(**lora)).eval()
    model.save_pretrained(tmp_path / "lora")
    (tmp_path / "lora/chat_template.jinja").write_text("w10 {{ messages[0].content }}")
    return model


def test_an_adapter_runs_unmerged_with_its_own_template(checkpoint, tuned, tmp_path, fast):
    expected = tuned.generate(torch.tensor([[10, 6, 8]]), max_new_tokens=12)[0, 3:].tolist()
    command = ["generate", str(checkpoint), "--max-new-tokens", "12", "--json", "--device", fast]
    for prompt in (["w6 w8"], []):  # or as a chat
        options = [*command, *prompt, "--adapter", str(tmp_path / "lora")]
        result = json.loads(CliRunner().invoke(app, options, input="w6 w8\n").stdout)
        assert result["token_ids"] == expected and result["cuda_graph"]
    assert quantkit.generate(checkpoint, [10, 6, 8], 12).token_ids != expected


@pytest.mark.parametrize(
    "change",
    [
        lambda key, x: (key.replace("layers.1.", "layers.7."), x),
        lambda key, x: (key.replace("model.layers", "model.language_model.layers"), x),
        lambda key, x: (key, x[:, :4].clone()),
    ],
)
def test_an_adapter_of_another_model_is_refused(change, checkpoint, tuned, tmp_path):
    path = tmp_path / "lora/adapter_model.safetensors"
    save_file(dict(change(*item) for item in load_file(path).items()), path)
    with pytest.raises(quantkit.QuantkitError, match="check its base model"):
        quantkit.generate(checkpoint, "w6", 2, adapter=path.parent)


def test_a_template_in_the_processors_own_file(tmp_path):
    folder = language_model(tmp_path / "model")
    template = (folder / "chat_template.jinja").read_text()
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    assert quantkit.generate(folder, "w1 w2", 1, device="cpu").prompt_tokens == 3
