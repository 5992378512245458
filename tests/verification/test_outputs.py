import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image

import quantkit
from quantkit import QuantkitError
from quantkit.calibration.inputs import _read_image, _read_sound
from quantkit.verification.outputs import _edit_distance
from tests import zoo
from tests.language import WORDS, dense_copy, language_model


def quantized(folder, name, processor=None, bits=4):
    (model := zoo.build(name)).save_pretrained(source := folder / "source")
    processor = processor or transformers.AutoTokenizer.from_pretrained(
        language_model(folder / "a")
    )
    processor.save_pretrained(source)
    quantkit.quantize_checkpoint(source, folder / "out", bits, device="cpu")
    return folder / "out", source, model, type(model).from_pretrained(dense_copy(folder / "out"))


def lines(path, count):
    ids = torch.randint(4, len(WORDS), (count, 6))
    path.write_text("\ufeff" + "\r\n\r\n".join(" ".join(WORDS[n] for n in row) for row in ids))
    return ids


@torch.no_grad()
def test_an_encoder_gets_cosine_and_neighbours(tmp_path, device):
    output, source, *models = quantized(tmp_path, "NomicBertModel")
    ids = lines(text := tmp_path / "text.txt", 30)
    report = quantkit.verify(output, source, text=text, report=tmp_path / "a.html", device=device)
    a, b = (F.normalize(model(ids).last_hidden_state.double().mean(1)) for model in models)
    nearest = [torch.cdist(x, x).argsort()[:, 1:6].tolist() for x in (a, b)]
    common = sum(len({*one} & {*other}) for one, other in zip(*nearest, strict=True)) / 150
    assert report.ok and "running" in report.checks and report.quality.kl is None
    assert 1 - report.quality.cosine == pytest.approx(1 - (a * b).sum(1).mean().item(), rel=1e-2)
    assert report.quality.neighbours == pytest.approx(common) and common < 1
    assert sum(tensor.loss_share for tensor in report.tensors) == pytest.approx(1)
    assert "random tokens" in quantkit.verify(output, source, quality=True).quality.measured_on
    with pytest.raises(QuantkitError, match="no KL"):
        quantkit.verify(output, source, text=text, max_kl=1)
    with pytest.raises(QuantkitError, match="pass --against"):
        quantkit.verify(output, text=text)


@torch.no_grad()
def test_an_encoder_decoder_gets_the_kl_over_what_the_original_writes(tmp_path, device):
    output, source, *models = quantized(tmp_path, "BartForConditionalGeneration")
    ids = lines(text := tmp_path / "text.txt", 1)
    report = quantkit.verify(output, source, text=text, device=device)
    written = models[0].generate(ids, max_new_tokens=96)[:, :-1]
    p, q = (m(ids, decoder_input_ids=written).logits.double().log_softmax(-1) for m in models)
    assert report.ok and report.quality.tokens == written.numel()
    assert report.quality.kl == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), rel=2e-2)


@torch.no_grad()
def test_a_vision_model_is_measured_through_its_processor(tmp_path, device):
    processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16})
    output, source, *models = quantized(tmp_path, "ViTForImageClassification", processor)
    (inputs := tmp_path / "inputs" / "cats").mkdir(parents=True)
    images = [Image.fromarray(torch.randint(256, (20, 30, 3)).byte().numpy()) for _ in range(3)]
    for number, image in enumerate(images):
        image.convert("RGBA").save(inputs / f"{number}.PNG")
    (inputs / "labels.csv").write_text("")
    with pytest.warns(UserWarning, match="no input of the model: labels.csv"):
        report = quantkit.verify(output, source, inputs=inputs.parent, device=device)
    p, q = (m(**processor(images, return_tensors="pt")).logits.double().softmax(-1) for m in models)
    assert report.ok and report.quality.measured_on == "3 inputs"
    assert report.quality.kl == pytest.approx((p * (p / q).log()).sum(-1).mean().item(), rel=5e-2)
    (inputs / "labels.csv").rename(inputs / "3.png")
    for options, message in (
        (dict(inputs=inputs), r"3\.png cannot be read"),
        (dict(inputs=output), r"add files that end in \.jpg"),
        (dict(quality=True), "pass --inputs"),
    ):
        with pytest.raises(QuantkitError, match=message):
            quantkit.verify(output, source, **options)


def test_sound_is_mixed_down_and_resampled(tmp_path):
    extractor = transformers.Wav2Vec2FeatureExtractor(do_normalize=False)
    (inputs := tmp_path / "inputs").mkdir()
    tone = np.sin(2 * np.pi * 440 * np.arange(44100) / 44100)
    pytest.importorskip("soundfile").write(
        inputs / "a.flac", np.stack([0.2 * tone, 0.6 * tone], 1), 44100
    )
    heard = _read_sound(extractor, inputs / "a.flac")
    expected = 0.4 * torch.sin(2 * torch.pi * 440 * torch.arange(16000) / 16000)
    torch.testing.assert_close(heard["input_values"][0], expected, atol=1e-3, rtol=0)


def test_words_are_compared_by_edits():
    assert (
        _edit_distance(
            ["a", "big", "cat", "sat", "on", "it"], ["the", "cat", "sat", "on", "it", "too"]
        )
        == 3
    )


@pytest.mark.parametrize(
    ("figures", "grade"),
    [
        (dict(kl=0.003, word_error=0.12), "sound"),
        (dict(kl=0.05, word_error=0.02), "fair"),
        (dict(kl=0.05, word_error=0.12), "degraded"),
        (dict(cosine=0.999, neighbours=0.8), "degraded"),
        (dict(kl=3), "broken"),
        ({}, None),
    ],
)
def test_the_documented_scale(figures, grade):
    assert quantkit.Quality(0, None, **figures).grade() == grade


def test_a_speech_model_is_measured_on_its_transcripts(tmp_path):
    extractor = transformers.Wav2Vec2FeatureExtractor()
    (source := tmp_path / "source").mkdir()
    (source / "vocab.json").write_text(json.dumps({c: n for n, c in enumerate("_|abcdef")}))
    tokenizer = transformers.Wav2Vec2CTCTokenizer(source / "vocab.json", pad_token="_")
    transformers.Wav2Vec2Processor(extractor, tokenizer).save_pretrained(source)
    config = transformers.WavLMConfig(**zoo.ARCHITECTURES["WavLMModel"] | dict(vocab_size=8))
    transformers.WavLMForCTC(config).save_pretrained(source)
    (inputs := tmp_path / "inputs").mkdir()
    pytest.importorskip("soundfile").write(inputs / "a.wav", 0.1 * torch.randn(4000).numpy(), 16000)
    errors = []
    for bits in (4, 8):
        quantkit.quantize_checkpoint(source, tmp_path / "out", bits, overwrite=True)
        report = quantkit.verify(tmp_path / "out", source, inputs=inputs, device="cpu")
        assert report.ok
        errors.append(report.quality.word_error)
    assert errors[0] > 2 * errors[1]


def test_weights_that_a_checkpoint_may_leave_out_are_computed(tmp_path):
    sizes = dict(d_model=64, encoder_layers=1, decoder_layers=1, vocab_size=64, pad_token_id=0)
    sizes |= dict(encoder_ffn_dim=64, decoder_ffn_dim=64, decoder_start_token_id=0)
    transformers.MarianMTModel(transformers.MarianConfig(**sizes)).save_pretrained(tmp_path / "a")
    quantkit.quantize_checkpoint(tmp_path / "a", tmp_path / "b", bits=8, device="cpu")
    assert not any("positions" in key for key in quantkit.load_weights(tmp_path / "b"))
    report = quantkit.verify(tmp_path / "b", tmp_path / "a", quality=True, device="cpu")
    assert (report.faults, report.grade) == ([], "sound") and "running" in report.checks


def test_deep_pictures_keep_their_shades_and_empty_recordings_are_named(tmp_path):
    processor = transformers.ViTImageProcessorPil(size={"height": 8, "width": 8})
    shades = np.arange(0, 256, 4, dtype=np.uint8).reshape(8, 8)
    forms = {
        "a.png": shades,
        "b.png": shades.astype(np.uint16) * 257,
        "c.tif": shades / np.float32(255),
    }
    for name, values in forms.items():
        Image.fromarray(values).save(tmp_path / name)
    first, *others = (_read_image(processor, tmp_path / name)["pixel_values"] for name in forms)
    assert all(torch.equal(first, other) for other in others)
    pytest.importorskip("soundfile").write(tmp_path / "empty.wav", np.zeros(0), 16000)
    with pytest.warns(UserWarning, match=r"empty\.wav .* left out"):
        assert _read_sound(transformers.Wav2Vec2FeatureExtractor(), tmp_path / "empty.wav") is None


@pytest.mark.parametrize("is_ruined", [False, True])
def test_a_reranker_is_graded_by_its_scores_and_a_broken_model_fails(tmp_path, is_ruined):
    sizes = dict(hidden_size=128, intermediate_size=128, num_hidden_layers=1, num_attention_heads=4)
    config = transformers.BertConfig(**sizes, vocab_size=256, num_labels=1, initializer_range=0.1)
    model = transformers.BertForSequenceClassification(config)
    if is_ruined:  # a huge weight on a dead input, so that all the others round to zero
        model.bert.pooler.dense.weight.data[:, 0] = 500
        model.bert.encoder.layer[-1].output.LayerNorm.weight.data[0] = 0
    model.save_pretrained(tmp_path / "a")
    quantkit.quantize_checkpoint(tmp_path / "a", tmp_path / "b", bits=8, device="cpu")
    report = quantkit.verify(tmp_path / "b", tmp_path / "a", quality=True, device="cpu")
    assert (report.grade, report.ok) == (("broken", False) if is_ruined else ("sound", True))
