"""gptq on models that are no plain chain of decoder blocks."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import quantkit
from quantkit import QuantkitError
from quantkit.calibration import block
from quantkit.running.runner import BlockRunner
from tests import zoo
from tests.language import add_tokenizer, dense_copy, write_text

pytestmark = pytest.mark.filterwarnings("ignore:quantkit")


def text(folder, source):
    add_tokenizer(source)
    write_text(path := folder / "text.txt", 4096)
    return path, {"input_ids": write_text(folder / "other.txt", 256, seed=1).view(8, 32)}


def images(folder, source):
    (
        processor := transformers.ViTImageProcessorPil(size=dict(height=16, width=16))
    ).save_pretrained(source)
    (folder / "images").mkdir()
    colours = np.random.default_rng(0).integers(256, size=(80, 3, 3, 3), dtype=np.uint8)
    pictures = [Image.fromarray(grid).resize((16, 16)) for grid in colours]
    for number, picture in enumerate(pictures[16:]):
        picture.save(folder / "images" / f"{number}.png")
    return folder / "images", dict(processor(pictures[:16], return_tensors="pt"))


def sounds(folder, source):
    (extractor := transformers.Wav2Vec2FeatureExtractor()).save_pretrained(source)
    (folder / "sounds").mkdir()
    tones = np.sin(np.arange(1000) * np.random.default_rng(0).random((12, 1)))
    for number, tone in enumerate(tones[4:]):
        pytest.importorskip("soundfile").write(folder / "sounds" / f"{number}.wav", tone, 16000)
    return folder / "sounds", dict(
        extractor(list(tones[:4]), sampling_rate=16000, return_tensors="pt")
    )


def saved(folder, name):
    model = zoo.build(name)
    if model.can_generate():
        model.config.decoder_start_token_id = model.generation_config.decoder_start_token_id = 0
    model.save_pretrained(folder / "source")
    return model, folder / "source"


@torch.no_grad()
def distance(model, checkpoint, inputs):
    if model.config.is_encoder_decoder:
        inputs = inputs | {"decoder_input_ids": inputs["input_ids"]}
    twin = type(model).from_pretrained(dense_copy(checkpoint))
    return (twin(**inputs)[0] - model(**inputs)[0]).square().sum()


@pytest.mark.parametrize(
    ("name", "data", "unreached"),
    [
        ("BertForMaskedLM", text, ""),
        ("T5ForConditionalGeneration", text, ""),
        ("ViTForImageClassification", images, ""),
        ("WavLMModel", sounds, "attention"),  # it hands those weights to torch's own attention
    ],
)
def test_other_kinds_of_model_beat_rounding(name, data, unreached, tmp_path, device):
    model, source = saved(tmp_path, name)
    calibration, held_out = data(tmp_path, source)
    options = dict(method="gptq", calibration=calibration, device=device)
    summary = quantkit.quantize_checkpoint(source, tmp_path / "ours", **options)
    quantkit.quantize_checkpoint(source, tmp_path / "plain", device="cpu")
    assert all(unreached and unreached in t.name for t in summary.tensors if t.method == "rtn")
    assert quantkit.verify(tmp_path / "ours", source, device="cpu").faults == []
    ours, plain = (distance(model, tmp_path / folder, held_out) for folder in ("ours", "plain"))
    assert ours < 0.6 * plain


def test_a_pictures_patches_count_for_less_the_more_alike_they_are(tmp_path, monkeypatch):
    _, source = saved(tmp_path, "ViTForImageClassification")
    folder, counts, factor = images(tmp_path, source)[0], [], block.FactoredHessian

    def note(hessian, samples, damping):
        counts.extend(samples)
        return factor(hessian, samples, damping)

    def first_layers_samples(side):
        counts.clear()
        for path in folder.iterdir():
            path.unlink()
        grids = np.random.default_rng(0).integers(256, size=(8, side, side, 3), dtype=np.uint8)
        for number, grid in enumerate(grids):
            Image.fromarray(grid).save(folder / f"{number}.png")
        options = dict(method="gptq", calibration=folder, device="cpu")
        quantkit.quantize_checkpoint(source, tmp_path / f"side-{side}", **options)
        return counts[0]

    monkeypatch.setattr(block, "FactoredHessian", note)
    plain, noisy = first_layers_samples(1), first_layers_samples(16)
    assert 8 <= plain < 0.8 * noisy


def test_a_model_too_large_to_hold_gives_the_same_weights(tmp_path, monkeypatch):
    _, source = saved(tmp_path, "BertForMaskedLM")
    options = dict(method="gptq", calibration=text(tmp_path, source)[0], device="cpu")
    quantkit.quantize_checkpoint(source, tmp_path / "held", **options)
    monkeypatch.setattr(BlockRunner, "_blocks_that_fit", lambda *_: 0)
    quantkit.quantize_checkpoint(source, tmp_path / "streamed", **options)
    held, streamed = (next((tmp_path / n).glob("*.safetensors")) for n in ("held", "streamed"))
    assert held.read_bytes() == streamed.read_bytes()


def test_blocks_that_text_never_reaches_are_rounded_plainly_and_named(tmp_path):
    sizes = dict(vocab_size=101, hidden_size=64, intermediate_size=64, num_hidden_layers=3)
    sizes |= dict(num_attention_heads=2, num_key_value_heads=2, max_position_embeddings=32)
    config = transformers.MllamaTextConfig(cross_attention_layers=[1], pad_token_id=0, **sizes)
    transformers.MllamaForCausalLM(config).save_pretrained(source := tmp_path / "source")
    calibration = text(tmp_path, source)[0]
    summary = quantkit.quantize_checkpoint(
        source, tmp_path / "ours", method="gptq", calibration=calibration
    )
    for tensor in summary.tensors:
        assert tensor.method in (None, "rtn" if ".layers.1." in tensor.name else "gptq")
    assert any("layers.1." in note and "rtn" in note for note in summary.notes)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("BertForMaskedLM", "pass --calibration with text"),
        ("ViTForImageClassification", "of images"),
    ],
)
def test_a_model_that_needs_data_says_which(name, message, tmp_path):
    with pytest.raises(QuantkitError, match=message):
        quantkit.quantize_checkpoint(saved(tmp_path, name)[1], tmp_path / "ours", method="gptq")
    assert not (tmp_path / "ours").exists()
