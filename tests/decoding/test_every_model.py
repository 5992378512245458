"""Each causal language model, shrunk, against its dense twin. QUANTKIT_TEST_ALL_MODELS runs all."""

import os

import pytest
import torch

import quantkit
from tests import causal

# With the count of layers, out of two, that our attention kernel serves. None is without a graph.
SAMPLE = {
    **dict.fromkeys(("llama", "gemma2", "gemma3_text", "phi3", "gpt2", "opt", "falcon"), 2),
    **dict.fromkeys(("qwen3_moe", "gpt_oss", "phimoe", "llama4_text", "falcon_h1"), 2),
    **{
        "qwen3_5_text": 1,
        "nemotron_h": 1,
        "bloom": 0,
        "mamba": 0,
    },
    **dict.fromkeys(("gpt_neo", "xlnet", "recurrent_gemma")),
}
KINDS = causal.KINDS if os.environ.get("QUANTKIT_TEST_ALL_MODELS") else SAMPLE
STEPS = 7
_FLOAT32_ONLY = ("xlnet",)  # as in plain transformers


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS)
def test_logits_and_greedy_tokens_are_the_dense_twins(kind, fast, recwarn, monkeypatch):
    monkeypatch.setattr("quantkit.decoding.fast_path.LONG", 2)  # prompts too
    dtype, tolerance = (torch.float32, 1e-4) if fast == "cpu" else (torch.float16, 0.02)
    if kind in _FLOAT32_ONLY:
        dtype = torch.float32
    model, dense = causal.packed_and_dense(kind, fast, dtype)
    for padded in (True, False):
        tokens, expected = causal.decode(dense, STEPS, padded)
        found = causal.decode(model, STEPS, padded, follow=tokens)[1]
        # In 16 bits, the odd token goes to another expert.
        distances = (found - expected).norm(dim=-1) / expected.norm(dim=-1)
        assert (distances.max() if fast == "cpu" else distances.median()) < tolerance
    prompt, new = tokens[0, :-STEPS].tolist(), tokens[0, -STEPS:].tolist()
    result = quantkit.generate(model, prompt, STEPS, temperature=0)
    if result.token_ids != new:  # only a near tie may go the other way
        step = next(i for i, token in enumerate(new) if token != result.token_ids[i])
        logits = expected[step, 0]
        assert logits.max() - logits[result.token_ids[step]] < 5 * tolerance * logits.std()
    assert not [w for w in recwarn if "differs from its own" in str(w.message)]
    if kind in SAMPLE:
        assert result.cuda_graph == (SAMPLE[kind] is not None)
        for step in model._quantkit.decoder.steps.values():
            names = [type(node.op).__name__ for node in step.program.steps]
            assert names.count("AttentionKernel") == SAMPLE[kind]
