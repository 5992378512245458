"""`model.generate` gives the tokens of transformers' own loop."""

import pytest
import torch

from quantkit import QuantkitError
from quantkit.decoding import loop
from tests.causal import packed_and_dense, prompts, replayed

pytestmark = pytest.mark.filterwarnings("ignore:quantkit")


class Streamer(list):
    def put(self, value):
        self.append(value.tolist())

    def end(self):
        self.append("end")


@pytest.fixture
def model(fast):
    return packed_and_dense("llama", fast, torch.float32 if fast == "cpu" else torch.float16)[0]


@pytest.mark.parametrize(
    "options",
    [
        dict(),
        dict(do_sample=True, top_p=0.8, top_k=0),
        dict(do_sample=True, top_k=20, top_p=0.9, temperature=0.7, num_return_sequences=2),
        dict(do_sample=True, temperature=1e-7, sequence_bias=[[[5], 1e9], [[9], 1e9]]),  # a tie
        dict(do_sample=True, min_p=0.1, repetition_penalty=1.3),
        dict(do_sample=True, eos_token_id=list(range(3, 30)), pad_token_id=1),
    ],
    ids=lambda options: " ".join(options),
)
def test_tokens_and_streams_are_those_of_transformers(options, model, monkeypatch):
    uses, call, results = [], loop.Loop._run, []
    monkeypatch.setattr(loop.Loop, "_run", lambda *args: uses.append(1) or call(*args))
    for generate in (model.generate, type(model).generate.__get__(model)):
        torch.manual_seed(3)
        streamer = Streamer()
        text = generate(**prompts(model.device), max_new_tokens=12, streamer=streamer, **options)
        results.append((text.tolist(), text.device, streamer, torch.rand(1, device=model.device)))
        assert replayed(model)
    assert results[0] == results[1] and uses == [1]


@pytest.mark.parametrize("name", ["inputs_embeds", "token_type_ids", "position_ids"])
def test_other_tensors_go_through_the_loop_too(name, fast, monkeypatch):
    model, dense = packed_and_dense("gpt2", fast, torch.float32)
    inputs, uses, call = prompts(), [], loop.Loop._run
    if name == "inputs_embeds":
        inputs[name] = dense.get_input_embeddings()(inputs.pop("input_ids")).detach()
    else:
        inputs[name] = inputs["input_ids"] % 2 + 3
    monkeypatch.setattr(loop.Loop, "_run", lambda *args: uses.append(1) or call(*args))
    found = model.generate(**{k: v.to(fast) for k, v in inputs.items()}, max_new_tokens=8)
    assert torch.equal(found.cpu(), dense.generate(**inputs, max_new_tokens=8)) and uses


def test_logits_that_overflow_are_named_before_they_are_sampled(fast):
    model = packed_and_dense("llama", fast, torch.float16)[0]
    model.lm_head.bias = torch.nn.Parameter(model.lm_head.weight.new_zeros(120))
    model.lm_head.bias.data[5] = torch.inf
    with pytest.raises(QuantkitError, match="token 1 hold NaN or infinity"):
        model.generate(**prompts(fast), max_new_tokens=4, do_sample=True, temperature=0.6)


@pytest.mark.parametrize("options", [dict(suppress_tokens=[*range(120)]), dict(temperature=1e-39)])
def test_settings_that_leave_no_token_to_draw_are_named(options, model):
    with pytest.raises(QuantkitError, match="token 1 cannot be drawn"):
        model.generate(**prompts(model.device), max_new_tokens=3, do_sample=True, **options)


def test_the_method_outlives_its_model(fast):
    def make():
        model = packed_and_dense("llama", fast)[0]
        model.generation_config = type(model.generation_config)(max_new_tokens=3, pad_token_id=0)
        return model

    inputs = prompts(fast)
    assert make().generate(**inputs).shape == (2, 19)


def test_an_assistant_and_its_model_are_both_replayed(fast):
    (model, dense), (assistant, _) = (packed_and_dense("llama", fast) for _ in range(2))
    expected = dense.generate(**prompts(padded=False), max_new_tokens=12)
    assistant.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0)
    found = model.generate(**prompts(fast, False), max_new_tokens=12, assistant_model=assistant)
    assert torch.equal(found.cpu(), expected)
    assert fast == "cuda" or (replayed(model) and replayed(assistant))  # float32 has no kernel
