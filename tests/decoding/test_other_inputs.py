"""Models that look at pictures, and encoder-decoders, are replayed and equal their dense twins."""

import pytest
import torch
import transformers

from tests.causal import VOCABULARY, distance, packed_twins, replayed, settings

pytestmark = pytest.mark.filterwarnings("ignore:quantkit. (float32|dequantizing)")
PICTURE, START, END = VOCABULARY - 1, VOCABULARY - 2, VOCABULARY - 3


def twins(kind, auto, device, **changes):
    default = transformers.AutoConfig.for_model(kind)
    config = type(default)(**settings(default) | changes)
    dense = auto.from_config(config, dtype=torch.float32).eval()
    dense.generation_config = transformers.GenerationConfig(
        pad_token_id=0, decoder_start_token_id=1
    )
    return packed_twins(dense, device, torch.float32 if device == "cpu" else torch.float16)


def assert_same(model, dense, inputs, count=5, replays=True, **options):
    """Each takes the tokens 10, 11 and so on."""
    logits = []
    for each in (model, dense):
        given = {
            name: x.to(each.device, each.dtype if x.is_floating_point() else None)
            for name, x in inputs.items()
        }
        options |= dict(return_dict_in_generate=True, output_logits=True, max_new_tokens=count)
        output = each.generate(
            **given, prefix_allowed_tokens_fn=lambda _, ids: [10 + len(ids)], **options
        )
        logits.append(torch.stack(output.logits).float().cpu())
    assert distance(*logits) < (1e-4 if model.dtype == torch.float32 else 0.01)
    assert replayed(model) == replays


def looking_at(batch, side):
    """Pictures of side x side patches, in prompts that are padded on the left."""
    ids = torch.tensor([[5, 6, 7, START, *[PICTURE] * (side * side // 4), END, 8, 9]] * batch)
    mask = torch.ones_like(ids)
    mask[1:, :2] = 0
    return dict(
        input_ids=ids,
        attention_mask=mask,
        mm_token_type_ids=(ids == PICTURE).int(),
        pixel_values=torch.randn(batch * side * side, 3 * 2 * 4 * 4),
        image_grid_thw=torch.tensor([[1, side, side]] * batch),
    )


@pytest.mark.parametrize("kind", ["qwen2_5_vl", "qwen3_vl"])
def test_positions_with_several_axes(kind, fast, traces):
    default = transformers.AutoConfig.for_model(kind)
    rope = dict(rope_type="default", rope_theta=1e4, mrope_section=[6, 5, 5])
    vision = dict(depth=1, hidden_size=64, intermediate_size=64, num_heads=2, patch_size=4)
    vision |= dict(out_hidden_size=128, deepstack_visual_indexes=[0], num_position_embeddings=16)
    model, dense = twins(
        kind,
        transformers.AutoModelForImageTextToText,
        fast,
        text_config=settings(default.text_config) | dict(rope_parameters=rope, sliding_window=None),
        vision_config=vision,
        image_token_id=PICTURE,
        vision_start_token_id=START,
    )
    for batch, side in ((1, 4), (1, 8), (2, 4), (4, 6)):
        assert_same(model, dense, looking_at(batch, side))
    words = torch.tensor([[5, 6, 7]])
    assert_same(model, dense, dict(input_ids=words, attention_mask=torch.ones_like(words)))
    assert len(traces) == 3  # one sequence, several, and no picture
    inputs = {name: x.to(fast) for name, x in looking_at(2, 4).items()}
    own_loop, theirs = model.generate, type(model).generate.__get__(model)
    assert torch.equal(own_loop(**inputs, max_new_tokens=6), theirs(**inputs, max_new_tokens=6))


def words(batch, length):
    ids = torch.randint(3, VOCABULARY, (batch, length))
    mask = torch.ones_like(ids)
    mask[1:, -2:] = 0
    return dict(input_ids=ids * mask, attention_mask=mask)


def translator(kind, device):
    sizes = dict(d_kv=32, num_heads=4, num_decoder_layers=2) if kind == "t5" else {}
    sizes |= dict(decoder_vocab_size=VOCABULARY) if kind == "marian" else {}
    return twins(kind, transformers.AutoModelForSeq2SeqLM, device, is_decoder=False, **sizes)


@pytest.mark.parametrize("kind", ["bart", "t5", "marian"])
def test_one_trace_serves_sources_of_many_lengths(kind, fast, traces):
    model, dense = translator(kind, fast)
    assert_same(model, dense, words(2, 127))
    count = len(traces)
    for length in (9, 40):
        assert_same(model, dense, words(2, length))
    assert len(traces) == count
    assert_same(model, dense, words(1, 128))


def test_beams_of_an_encoder_decoder(fast):
    model, dense = translator("bart", fast)
    inputs, options = words(2, 11), dict(num_beams=3, max_new_tokens=6, output_scores=True)
    found, expected = (
        each.generate(
            **{name: x.to(each.device) for name, x in inputs.items()},
            return_dict_in_generate=True,
            **options,
        )
        for each in (model, dense)
    )
    assert distance(found.sequences_scores, expected.sequences_scores) < 0.002 and replayed(model)
    for cache in (found.past_key_values, expected.past_key_values):
        assert cache.cross_attention_cache.layers[0].keys.shape == (6, 4, 11, 32)


def test_a_decoder_that_ignores_the_sources_mask_is_not_padded(fast, monkeypatch):
    model, dense = translator("bart", fast)
    bart = transformers.models.bart.modeling_bart
    monkeypatch.setattr(bart, "create_bidirectional_mask", lambda *_, **__: None)
    with pytest.warns(UserWarning, match="gives other results"):
        assert_same(model, dense, words(1, 127), 9, replays=False)


def test_speech(fast, traces):
    sizes = dict(num_mel_bins=8, max_source_positions=30, max_target_positions=12)
    auto = transformers.AutoModelForSpeechSeq2Seq
    model, dense = twins("whisper", auto, fast, decoder_start_token_id=1, **sizes)
    for _ in range(2):
        assert_same(model, dense, dict(input_features=torch.randn(2, 8, 60)), 11)
    (step,) = model._quantkit.decoder.steps.values()
    names = [type(node.op).__name__ for node in step.program.steps]
    assert len(traces) == 1 and names.count("AttentionKernel") == 2


@torch.no_grad()
def test_a_further_argument_counts_if_the_code_reads_it(fast, monkeypatch):
    model, dense = twins("llama", transformers.AutoModelForCausalLM, fast)
    forward = type(model.model).forward

    def steered(self, *args, steering, **options):
        output = forward(self, *args, **options)
        output.last_hidden_state += steering.sum(0)
        return output

    monkeypatch.setattr(type(model.model), "forward", steered)
    monkeypatch.setattr("quantkit.decoding.decoder.foreign_code", lambda _: None)
    caches = [transformers.DynamicCache(config=model.config) for _ in range(2)]
    for token in range(5):
        ids, steering = torch.tensor([[token]]), torch.randn(3, 128)
        on_device = dict(input_ids=ids.to(fast), steering=steering.to(fast, model.dtype))
        found = model(**on_device, past_key_values=caches[0]).logits
        assert (
            distance(found, dense(ids, steering=steering, past_key_values=caches[1]).logits) < 0.01
        )
    assert replayed(model)
