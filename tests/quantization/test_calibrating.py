"""The default method: what it calibrates, what it rounds plainly, and what it says of both."""

import json

import pytest
import torch
import transformers

import quantkit
from quantkit import QuantkitError
from quantkit.calibration import built_in
from quantkit.calibration.block import BlockCalibration
from quantkit.quantization import calibrating
from quantkit.running import runner
from tests.language import (
    LENGTH,
    add_byte_tokenizer,
    dense_copy,
    language_model,
    log_probs,
    reading_model,
    write_text,
)
from tests.support import contents, edit_json, plain_source

PROSE = """A text that calibration has never seen, of a few plain sentences. The harbour was
empty by noon, and the gulls had moved inland to follow the plough. Nobody on the quay could say
when the boats would be back, or whether the price of herring would hold until the end of the week.
"""


def quantized(source, name="out", **options):
    options = dict(group_size=32, device="cpu") | options
    return quantkit.quantize_checkpoint(source, source.with_name(name), **options)


def methods(summary):
    return {tensor.method for tensor in summary.tensors} - {None}


def prose(source):
    ids = transformers.AutoTokenizer.from_pretrained(source)(PROSE)["input_ids"]
    return torch.tensor(ids[: 8 * LENGTH]).view(8, LENGTH)


def kl_on_prose(source, name):
    p, q = (log_probs(f, prose(source)) for f in (source, dense_copy(source.with_name(name))))
    return (p.exp() * (p - q)).sum(-1).mean().item()


@pytest.mark.parametrize("kind", ["Llama", "Mixtral"])
def test_float16_scales_are_read_beside_bfloat16_products(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "cpu_multiplies_bfloat16", lambda: True)
    source = reading_model(tmp_path / "source", kind, dtype=torch.float16, num_hidden_layers=1)
    summary = quantized(source, embeddings=4, calibration_tokens=32 * LENGTH)
    assert summary.quality.kl == pytest.approx(kl_on_prose(source, "out"), rel=0.5)


@pytest.mark.parametrize("kind", ["Llama", "GPT2", "Mixtral"])
def test_the_default_beats_rounding_and_knows_its_loss(kind, tmp_path, device):
    source = reading_model(tmp_path / "source", kind)
    summary = quantized(source, embeddings=8, device=device)
    quantized(source, "plain", embeddings=8, method="rtn")
    assert {t.method for t in summary.tensors if t.role in ("linear", "experts")} == {"gptq"}
    assert kl_on_prose(source, "out") < 0.7 * kl_on_prose(source, "plain")
    report = quantkit.verify(tmp_path / "out", source, quality=True, device="cpu")
    assert report.ok and "built-in" in report.quality.measured_on
    assert summary.quality.kl == pytest.approx(report.quality.kl, rel=0.2)
    assert summary.grade == report.grade and summary.grade in summary.notes[-1]
    assert summary.notes[-1] in (tmp_path / "out" / "README.md").read_text()


def test_a_scheme_with_a_tensor_scale_is_calibrated_and_verified(tmp_path):
    source = reading_model(tmp_path / "source", "Mixtral")
    assert methods(quantized(source, group_size=None, scheme="nvfp4")) == {"gptq"}
    quantized(source, "plain", group_size=None, scheme="nvfp4", method="rtn")
    assert kl_on_prose(source, "out") < 0.7 * kl_on_prose(source, "plain")
    assert quantkit.verify(tmp_path / "out", source, device="cpu").ok
    assert "--scheme nvfp4" in (tmp_path / "out" / "README.md").read_text()


def test_the_same_bytes_again_and_in_inference_mode(tmp_path, device):
    source = reading_model(tmp_path / "source")
    quantized(source, "first", device=device)
    with torch.inference_mode():
        quantized(source, "second", device=device)
    assert contents(tmp_path / "first") == contents(tmp_path / "second")


def test_an_encoder_is_calibrated_and_graded_by_cosine(tmp_path):
    sizes = dict(hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=2)
    config = transformers.BertConfig(vocab_size=256, initializer_range=0.1, **sizes)
    transformers.BertModel(config).save_pretrained(source := tmp_path / "source")
    summary = quantized(add_byte_tokenizer(source))
    quantized(source, "plain", method="rtn")
    ours, plain = (
        1 - quantkit.verify(tmp_path / name, source, quality=True, device="cpu").quality.cosine
        for name in ("out", "plain")
    )
    assert ours < 0.6 * plain and 1 - summary.quality.cosine < 0.6 * plain


def without_tokenizer(folder):
    for path in reading_model(folder).glob("tokenizer*"):
        path.unlink()
    return folder


def with_own_code(folder):
    own = dict(architectures=["Own"], model_type="own", auto_map={"AutoModel": "own.Own"})
    edit_json(reading_model(folder) / "config.json", lambda config: config.update(own))
    return folder


def of_pictures(folder):
    sizes = dict(hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
    transformers.ViTModel(transformers.ViTConfig(image_size=32, **sizes)).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("make", "options", "why"),
    [
        (reading_model, dict(bits=8), "8 bits lose little"),
        (lambda folder: plain_source(folder, **{"a.weight": torch.randn(8, 64)}), {}, "no class"),
        (without_tokenizer, {}, "no tokenizer"),
        (language_model, {}, "does not know the words"),
        (lambda folder: reading_model(folder, vocab_size=40), {}, "more tokens than the model"),
        (with_own_code, {}, "--trust-remote-code"),
        (of_pictures, {}, "--calibration with a folder of images"),
        # Its blocks cannot attend over as many positions as a window has.
        (lambda folder: short_sighted(folder), {}, "the model fails"),
    ],
)
def test_what_cannot_be_calibrated_is_rounded_plainly_with_the_reason(make, options, why, tmp_path):
    summary = quantized(source := make(tmp_path / "source"), **options)
    assert [note for note in summary.notes if "all weights plainly" in note and why in note]
    quantized(source, "plain", method="rtn", **options)
    ours, plain = (next((tmp_path / name).glob("*.safetensors")) for name in ("out", "plain"))
    assert ours.read_bytes() == plain.read_bytes() and summary.quality is None


def short_sighted(folder):
    config = transformers.MptConfig(
        vocab_size=256, d_model=64, n_heads=2, n_layers=1, max_seq_len=20
    )
    transformers.MptForCausalLM(config).save_pretrained(folder)
    return add_byte_tokenizer(folder)


def test_a_block_too_large_for_memory_is_rounded_plainly(tmp_path, monkeypatch):
    monkeypatch.setattr(calibrating, "free_bytes", lambda device: 1000)
    summary = quantized(reading_model(tmp_path / "source"))
    assert methods(summary) == {"rtn"} and "which has 1.0 kB free" in summary.notes[-1]


def test_a_failure_in_the_middle_is_an_error_and_the_run_resumes(tmp_path, monkeypatch):
    source, started, quantize = reading_model(tmp_path / "source"), [], BlockCalibration.quantize
    quantized(source, "clean")

    def fail_once(self, *args):
        started.append(self.index)
        if started == [0, 1]:
            raise RuntimeError("out of luck")
        return quantize(self, *args)

    monkeypatch.setattr(BlockCalibration, "quantize", fail_once)
    with pytest.raises(RuntimeError, match="out of luck"):
        quantized(source)
    monkeypatch.setattr(calibrating, "free_bytes", lambda device: 1000)
    quantized(source)
    assert started == [0, 1, 1] and contents(tmp_path / "out") == contents(tmp_path / "clean")


def test_the_estimate_comes_before_the_work(tmp_path, capsys):
    source = reading_model(tmp_path / "source")
    plan = quantized(source, dry_run=True)
    assert methods(plan) == {"gptq"} and not (tmp_path / "out").exists()
    assert "takes about" in plan.notes[0] and "--method rtn" in plan.notes[0]
    quantized(source, progress=True)
    said = capsys.readouterr().err
    assert said.index("--method rtn") < said.index("Measuring")


@pytest.mark.filterwarnings("ignore:quantkit.* fills")
def test_given_text_needs_no_method_and_is_never_passed_over(tmp_path):
    source = language_model(tmp_path / "source")
    write_text(text := tmp_path / "text.txt")
    summary = quantized(source, calibration=text, calibration_tokens=512)
    assert methods(summary) == {"gptq"} and summary.quality.tokens == 8 * LENGTH
    with pytest.raises(QuantkitError, match="tokenizer"):
        quantized(without_tokenizer(tmp_path / "bare"), "none", calibration=text)


@pytest.mark.parametrize("kind", ["Llama", "GPT2", "Mixtral"])
def test_a_model_in_memory_gets_the_checkpoints_weights(kind, tmp_path):
    source = reading_model(tmp_path / "source", kind, dtype=torch.bfloat16)
    quantized(source)
    load = transformers.AutoModelForCausalLM.from_pretrained
    models = [
        quantkit.quantize_model(load(source), 4, 32, "auto"),
        load(source, quantization_config=quantkit.QuantkitConfig(4, 32, "auto")),
    ]
    expected = quantkit.load(tmp_path / "out", "cpu")(prose(source)).logits
    for number, model in enumerate(models):
        assert torch.equal(model(prose(source)).logits, expected)
        model.save_pretrained(saved := tmp_path / f"saved-{number}")
        assert methods(quantkit.inspect(saved)) == {"gptq"}
        assert quantkit.verify(saved, source, device="cpu").faults == []


def test_a_bare_module_is_rounded_plainly_unless_gptq_was_asked_for():
    module = torch.nn.Sequential(torch.nn.Linear(64, 64))
    with pytest.raises(QuantkitError, match="needs a transformers model"):
        quantkit.quantize_model(module, method="gptq")
    with pytest.warns(UserWarning, match="all weights plainly"):
        quantkit.quantize_model(module, method="auto")


@pytest.mark.parametrize(
    "template",
    [None, "{{ raise_exception('no') }}", "{% for m in messages %}<{{ m.role }}>{% endfor %}"],
)
def test_built_in_chats_go_through_a_template_that_takes_them(template, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(reading_model(tmp_path))
    tokenizer.chat_template = template
    text = "".join(built_in.BuiltInCorpus(built_in.CALIBRATION, tokenizer).start(1 << 20))
    assert ("<assistant>" if template and "<" in template else "assistant: ") in text


def test_a_template_never_sees_todays_date(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(reading_model(tmp_path))
    tokenizer.chat_template = "[{{ strftime_now('%Y-%m-%d') }}] {{ messages[-1].content }}"
    assert "[2025-01-15]" in "".join(
        built_in.BuiltInCorpus(built_in.HELD_BACK, tokenizer).start(1 << 20)
    )


def test_no_built_in_record_repeats_or_is_held_back_too():
    files = [*built_in.CALIBRATION.iterdir(), built_in.HELD_BACK]
    lines = [line for file in files for line in file.read_text(encoding="utf-8").splitlines()]
    starts = [
        str(record.get("text") or record["messages"])[:100] for record in map(json.loads, lines)
    ]
    assert len(set(starts)) == len(starts) > 200
