import json
import tracemalloc
from pathlib import Path

import pytest
import transformers
from huggingface_hub import ModelCard

import quantkit
from quantkit import QuantkitError
from quantkit.checkpoint.side_files import is_document
from quantkit.checkpoint.sources.hub import Origin
from tests.support import edit_json, plain_source, saved_model

PRIVATE = """
    train.py scripts/upload.py customer_data.json notes.txt notes.md eval/prompts.json wandb.yaml
    trainer_state.json training_args.bin checkpoint-9/tokenizer.json checkpoint-9/config.json
    license_server.py LICENSE_KEYS.json 1_Pooling/notes.txt data/vocab.txt run_config.json
""".split()  # noqa: SIM905
OWN_CODE = """
\"\"\"Made by train.py from "notes.txt".\"\"\"
from . import layers
from .parts.rope import table
voices, filters = "voices.pt", join(folder, "assets", "mel.npz")
if __name__ == "__main__":
    open("customer_data.json")
"""
NEEDED = {
    "own.py": OWN_CODE,
    "layers.py": "from .own import voices",
    "parts/rope.py": "from ..shared import x",
    "shared.py": "",
    "voices.pt": "",
    "assets/mel.npz": "",
    "words.dic": "",
    "tokenizer_config.json": '{"dictionary": "words.dic", "train_file": "customer_data.json"}',
    "modules.json": '[{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense"}]',
    "1_Pooling/config.json": "{}",
    "2_Dense/model.safetensors": "",
    "qformer_tokenizer/vocab.txt": "",
    "additional_chat_templates/tools.jinja": "",
    "LICENSE": "",
    "NOTICE.txt": "",
}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def everything_in(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.fixture
def run_folder(tmp_path):
    source = saved_model(tmp_path / "secret-run")
    write(source, dict.fromkeys(PRIVATE, '["secret"]') | NEEDED)
    edit_json(source / "config.json", lambda c: c.update(auto_map={"AutoThing": "own.Thing"}))
    return source


def test_what_the_model_needs_travels_and_the_rest_is_named(run_folder, tmp_path):
    noted = dict(_name_or_path=str(run_folder), tokenizer_file=f"{run_folder}/tokenizer.json")
    edit_json(run_folder / "tokenizer_config.json", lambda c: c.update(noted))
    edit_json(run_folder / "config.json", lambda c: c.update(_name_or_path="runs/secret-run"))
    notes = quantkit.quantize_checkpoint(run_folder, output := tmp_path / "out").notes
    assert quantkit.verify(output, run_folder, device="cpu").faults == []
    write(output, dict.fromkeys(PRIVATE, '["secret"]'))
    more = quantkit.convert(output, tmp_path / "dense").notes
    assert NEEDED.keys() < (found := everything_in(tmp_path / "dense")).keys()
    assert [name for name, data in found.items() if b"secret" in data] == []
    for note in (notes[0], more[0]):
        assert all(name in note or f"{name.split('/')[0]}/," in note for name in PRIVATE)


def test_a_save_takes_the_models_own_files_and_no_others(run_folder, tmp_path):
    config = quantkit.QuantkitConfig()
    model = transformers.LlamaForCausalLM.from_pretrained(run_folder, quantization_config=config)
    model.save_pretrained(tmp_path / "out")
    assert {"own.py", "voices.pt", "LICENSE"} < (found := everything_in(tmp_path / "out")).keys()
    assert [name for name, data in found.items() if b"secret" in data] == []


def test_include_brings_files_along(run_folder, tmp_path):
    quantkit.quantize_checkpoint(run_folder, tmp_path / "out", include=["notes.*", "eval/"])
    found = everything_in(tmp_path / "out").keys() & PRIVATE
    assert found == {"notes.txt", "notes.md", "eval/prompts.json"}
    quantkit.convert(tmp_path / "out", tmp_path / "dense", include=["notes.md"])
    assert everything_in(tmp_path / "dense").keys() & PRIVATE == {"notes.md"}
    for pattern in ("none.txt", "model.safetensors", "../out/notes.md"):
        with pytest.raises(QuantkitError, match="matches no file"):
            quantkit.quantize_checkpoint(run_folder, tmp_path / "other", include=[pattern])


@pytest.mark.parametrize(("kind", "is_needed"), [("qwen2_5_omni", True), ("llama", False)])
def test_a_file_that_transformers_loads_for_one_kind_of_model(tmp_path, kind, is_needed):
    write(tmp_path, {"config.json": json.dumps({"model_type": kind}), "spk_dict.pt": ""})
    assert ("spk_dict.pt" in Origin(tmp_path).side_files()) == is_needed


def test_licences_are_told_from_files_that_only_sound_like_one():
    licences = (
        "LICENSE licence.txt LICENSE-MIT LICENSE.APACHE MODEL_LICENSE.md USE_POLICY.md Notice"
    )
    others = "license_keys.txt LICENSE_SERVER.py notice_to_client.md LICENSES.json README.old"
    assert all(map(is_document, licences.split())) and not any(map(is_document, others.split()))


def test_a_large_side_file_is_streamed(tmp_path):
    source = plain_source(tmp_path / "source")
    quantkit.quantize_checkpoint(source, tmp_path / "warm")
    write(source, dict.fromkeys(["tokenizer.json", "vocab.txt", "train.json"], " " * 20_000_000))
    tracemalloc.start()
    quantkit.quantize_checkpoint(source, tmp_path / "out")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10_000_000


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_local_card_keeps_its_metadata_and_gains_no_private_name(tmp_path, encoding):
    source = saved_model(tmp_path / "secret\x1b[2J")
    card = (
        "---\r\nbase_model: its/parent\r\nlanguage:\r\n- no\r\nmodel-index: []\r\n---\r\nHei på\r\n"
    )
    (source / "README.md").write_bytes(card.encode(encoding))
    overrides = {"*[!```\x1b].o_proj": "int8"}
    quantkit.quantize_checkpoint(source, tmp_path / "out", overrides=overrides)
    text = Path(tmp_path, "out/README.md").read_text()
    assert text.startswith("---\nbase_model: its/parent\nlanguage:\n- no\n---\n")
    assert "Hei på" in ModelCard(text).text and text.count("```") == 4
    assert "secret" not in text and "\x1b" not in text


def test_spare_tokenizers_and_a_trainers_own_keys_bring_nothing_along(tmp_path):
    source, output = saved_model(tmp_path / "source"), tmp_path / "out"
    private = "a.jsonl", "b.txt", "tokenizer_backup/vocab.txt", "old_tokenizer/vocab.txt"
    write(source, dict.fromkeys(private, "secret"))
    noted = dict(calibration_file="a.jsonl", trainFile="b.txt", resume_from_checkpoint="/secret/1")
    edit_json(source / "config.json", lambda c: c.update(noted))
    quantkit.quantize_checkpoint(source, output, method="rtn")
    assert [name for name, data in everything_in(output).items() if b"secret" in data] == []
