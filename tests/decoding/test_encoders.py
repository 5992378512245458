"""An encoder's short inputs are replayed, and give what the dense model gives."""

import pytest
import torch
import transformers

from tests.causal import VOCABULARY, distance, packed_twins, replayed, settings

pytestmark = pytest.mark.filterwarnings("ignore:quantkit. (float32|dequantizing)")


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def twins(kind, task, device, **changes):
    default = transformers.AutoConfig.for_model(kind)
    config = type(default)(**settings(default) | dict(is_decoder=False) | changes)
    dense = getattr(transformers, f"AutoModel{task}").from_config(config).eval()
    return packed_twins(dense, device, torch.float32 if device == "cpu" else torch.float16)


def assert_same(model, dense, length, batch=2, padding=0, **more):
    ids = torch.randint(3, VOCABULARY, (batch, length))
    mask = torch.ones_like(ids)
    mask[1:, -2:], mask[:, length - padding :] = 0, 0
    inputs = dict(input_ids=ids * mask, attention_mask=mask) | more
    found = model(**{name: x.to(model.device) for name, x in inputs.items()})
    expected = dense(**inputs)
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert found[name].shape == tensor.shape
        assert distance(found[name], tensor) < (1e-4 if model.dtype == torch.float32 else 0.03)


@pytest.mark.parametrize(
    ("kind", "task"),
    [("bert", ""), ("roberta", "ForQuestionAnswering"), ("modernbert", "ForMaskedLM")],
)
def test_one_trace_serves_short_texts(kind, task, fast, traces):
    model, dense = twins(kind, task, fast)
    assert_same(model, dense, 30)
    assert not traces
    for length in (20, 63, 5):
        assert_same(model, dense, length)
        assert replayed(model)
    assert len(traces) == 1


@pytest.mark.parametrize("first_padding", [0, 20])
def test_a_model_that_sees_its_padding_gets_none(first_padding, fast):
    model, dense = twins("convbert", "ForSequenceClassification", fast, num_labels=1)
    for padding in (*[first_padding] * 16, 0):
        assert_same(model, dense, 24, 8, padding)
    assert replayed(model) and [plan.tokens for plan in model._quantkit.decoder.steps] == [24]


def test_labels_are_not_padded(fast):
    model, dense = twins("bert", "ForTokenClassification", fast)
    for _ in range(3):
        assert_same(model, dense, 9, labels=torch.randint(2, (2, 9)))
    assert [plan.tokens for plan in model._quantkit.decoder.steps] == [9]


def test_a_change_between_two_calls_is_seen(fast, monkeypatch):
    model, dense = twins("bert", "", fast)
    for _ in range(3):
        assert_same(model, dense, 9)
    monkeypatch.setattr(torch.nn.functional, "layer_norm", lambda x, *_: x.tanh())
    assert_same(model, dense, 9)


@pytest.mark.filterwarnings("error:quantkit. running")
def test_a_decoder_without_its_head_keeps_its_cache(fast):
    model, _ = twins("llama", "", fast)
    for _ in range(4):
        output = model(torch.tensor([[5, 6, 7]], device=fast))
        assert output.past_key_values.get_seq_length() == 3
