import pytest
import torch

import quantkit
from quantkit.generation.drafting import Lookup
from tests.causal import packed_and_dense

pytestmark = pytest.mark.filterwarnings("ignore:quantkit")
PROMPT = [5, 9, 33, 2, 60] * 4


def packed(kind, device, **changes):
    dtype = torch.float32 if device == "cpu" else torch.float16
    return packed_and_dense(kind, device, dtype, **changes)


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
@pytest.mark.parametrize("draft", ["lookup", "itself", "another"])
def test_each_token_is_the_dense_models_best(kind, draft, fast):
    model, dense = packed(kind, fast, initializer_range=0.02)  # which soon repeats itself
    drafts = {"itself": kind, "another": "qwen3"}
    given = packed(drafts[draft], fast, initializer_range=0.02)[0] if draft in drafts else draft
    result = quantkit.generate(model, PROMPT, 60, temperature=0, draft=given)
    ids = torch.tensor([PROMPT + result.token_ids])
    logits = dense(ids).logits[0, len(PROMPT) - 1 : -1]
    shortfall = logits.amax(1) - logits.gather(1, ids[0, len(PROMPT) :, None])[:, 0]
    assert len(logits) == 60 and shortfall.max() <= (0 if fast == "cpu" else 0.02 * logits.std())
    assert result.drafted_tokens >= max(result.accepted_tokens, 1)
    assert (result.accepted_tokens > 5) == (draft != "another")


@pytest.mark.parametrize("fuses", [False, True])
def test_a_seed_gives_the_same_sample_with_a_draft(fuses, monkeypatch):
    monkeypatch.setattr("quantkit.decoding.fast_path.is_fast", lambda _: fuses)
    model, options = packed("gemma3_text", "cpu")[0], dict(temperature=0.3, top_k=3, seed=1)
    model.generation_config.repetition_penalty = 1.02
    found = quantkit.generate(model, PROMPT, 40, draft=packed("gemma3_text", "cpu")[0], **options)
    assert found.token_ids == quantkit.generate(model, PROMPT, 40, **options).token_ids
    assert 0 < found.accepted_tokens < found.drafted_tokens


def test_it_stops_drafting_while_that_does_not_pay():
    lookup, text, drafts = Lookup(on_gpu=True), [], 0
    for number in range(4, 500):
        for token in (1, 2, 3, number):  # each match leads astray
            text.append(token)
            drafts += bool(lookup.propose(text, 15))
    assert 0 < drafts < 20


def test_a_recurrent_model_neither_drafts_nor_takes_a_draft():
    model, llama = (packed(kind, "cpu")[0] for kind in ("qwen3_5_text", "llama"))
    quantkit.errors.warn_once.cache_clear()
    with pytest.warns(UserWarning, match="without a draft"):
        found = quantkit.generate(model, PROMPT, 4, draft="lookup")
    assert found.token_ids == quantkit.generate(model, PROMPT, 4).token_ids
    with pytest.raises(quantkit.QuantkitError, match="cannot draft"):
        quantkit.generate(llama, PROMPT, 4, draft=model)
