import shutil

import pytest
import torch
import transformers

import quantkit
from quantkit.schemes.layout import LineLayout
from tests.language import language_model
from tests.support import edit_json, plain_source, rewrite, saved_model


@pytest.fixture
def pair(tmp_path):
    (language_model(source := tmp_path / "source") / "README.md").write_text("A model.")
    quantkit.quantize_checkpoint(source, tmp_path / "out")
    return tmp_path / "out", source


def faults(*folders):
    return quantkit.verify(*folders, device="cpu").faults


def swap_two_words(tokenizer):
    words = tokenizer["model"]["vocab"]
    words["w1"], words["w2"] = words["w2"], words["w1"]


@pytest.mark.parametrize(
    ("file", "change", "words"),
    [
        ("config.json", lambda c: c.update(hidden_act="relu"), "hidden_act"),
        ("config.json", lambda c: c["rope_parameters"].update(rope_theta=9.0), "rope_theta"),
        ("generation_config.json", lambda c: c.update(eos_token_id=7), "eos_token_id"),
        ("tokenizer.json", swap_two_words, "tokenizer differs from the source's in its vocabulary"),
        ("tokenizer_config.json", lambda c: c.update(eos_token="user"), "special tokens"),
    ],
)
def test_a_source_that_means_something_else(pair, file, change, words):
    edit_json(pair[1] / file, change)
    assert words in faults(*pair)[0]


def test_a_source_that_is_only_spelt_otherwise(pair):
    edit_json(pair[1] / "config.json", lambda c: (c.pop("mlp_bias"), c.pop("transformers_version")))
    edit_json(pair[1] / "tokenizer_config.json", lambda c: c.update(comment="the same"))
    (pair[0] / "README.md").write_text("A smaller model.")
    (pair[0] / "results.json").write_text("{}")
    assert faults(*pair) == []


@pytest.mark.parametrize("name", ["adapter_config.json", "special_tokens_map.json"])
def test_an_added_file_that_would_load(pair, name):
    (pair[0] / name).write_text("{}")
    assert faults(pair[0]) == [f"{name} was added since, and changes what loads; move it away"]


def test_a_tokenizer_saved_beside_a_saved_model(pair, tmp_path):
    quantkit.load(pair[0], "cpu").save_pretrained(copy := tmp_path / "copy")
    report = quantkit.verify(copy, pair[1], device="cpu")
    assert report.ok and "the tokenizer" in report.unchecked[0]
    transformers.AutoTokenizer.from_pretrained(pair[1]).save_pretrained(copy)
    report = quantkit.verify(copy, pair[1], device="cpu")
    assert report.ok and "has no checksum" in report.notes[0]


def test_what_load_refuses_fails(pair):
    output, source = pair
    rewrite(source / "model.safetensors", lambda tensors, _: tensors.pop("model.norm.weight"))
    shutil.rmtree(output)
    quantkit.quantize_checkpoint(source, output)
    with pytest.raises(quantkit.QuantkitError) as refusal:
        quantkit.load(output, "cpu")
    assert faults(output) == [f"load would refuse it: {refusal.value}"]


@pytest.mark.parametrize("is_undone", [False, True])
def test_a_fault_in_the_packer(tmp_path, monkeypatch, is_undone):
    pack, unpack = LineLayout.pack, LineLayout.unpack
    monkeypatch.setattr(LineLayout, "pack", lambda *args: pack(*args).flip(-1))
    if is_undone:
        monkeypatch.setattr(LineLayout, "unpack", lambda s, data, n: unpack(s, data.flip(-1), n))
    quantkit.quantize_checkpoint(source := plain_source(tmp_path / "source"), tmp_path / "out")
    words = "not read as the format says" if is_undone else "differs from its source"
    assert words in faults(tmp_path / "out", source)[0]


def test_the_page_grows_with_the_tensors_not_their_square(tmp_path):
    extra = {f"blocks.{i}.part_{i}.weight": torch.randn(8, 64) for i in range(300)}
    quantkit.quantize_checkpoint(source := plain_source(tmp_path / "s", **extra), tmp_path / "out")
    quantkit.verify(tmp_path / "out", source, report=tmp_path / "page.html", device="cpu")
    assert 300 * 50 < (tmp_path / "page.html").stat().st_size < 300 * 400


def test_lost_end_tokens_are_a_fault(tmp_path):
    source = saved_model(tmp_path / "source")
    edit_json(source / "generation_config.json", lambda c: c.update(eos_token_id=[2, 7]))
    model = quantkit.quantize_model(transformers.AutoModelForCausalLM.from_pretrained(source))
    model.generation_config.eos_token_id = None
    model.save_pretrained(tmp_path / "out")
    assert "eos_token_id" in quantkit.verify(tmp_path / "out", source, device="cpu").faults[0]
