"""A save never costs the user a model, a tensor or an adapter."""

import os
import shutil
import signal
import sys

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForCausalLM

import quantkit
from quantkit import QuantkitError
from tests.support import contents, logits, rewrite, saved_model, tiny_model


@pytest.mark.parametrize("save", [quantkit.save, lambda m, folder: m.save_pretrained(folder)])
@pytest.mark.parametrize("shard_size", ["100KB", "1GB"])
@pytest.mark.parametrize("over_ours", [False, True])
def test_dense_weights_in_the_folder_are_spared(tmp_path, save, shard_size, over_ours):
    model = quantkit.quantize_model(tiny_model("llama"))
    if over_ours:
        save(model, tmp_path)
    tiny_model("llama").save_pretrained(tmp_path, max_shard_size=shard_size)
    before = contents(tmp_path)
    with pytest.raises(QuantkitError, match="did not write"):
        save(model, tmp_path)
    assert contents(tmp_path) == before


def test_saving_in_place_keeps_the_tokenizer_the_card_and_other_weights(tmp_path):
    (saved_model(tmp_path / "source") / "vocab.txt").write_text("a")
    quantkit.quantize_checkpoint(tmp_path / "source", output := tmp_path / "out")
    (output / "model-00001-of-00009.safetensors").write_text("mine")
    before = contents(output)
    quantkit.load(output, "cpu").save_pretrained(output)
    after = contents(output)
    assert after.keys() == before.keys()
    assert all(after[n] == before[n] for n in ("vocab.txt", "README.md"))


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_a_save_stopped_at_any_rename_leaves_one_model_and_no_copy(tmp_path, stop):
    old, new = (quantkit.quantize_model(tiny_model("llama"), bits=bits) for bits in (8, 4))
    output, renames, found = tmp_path / "out", 0, set()
    while True:
        old.save_pretrained(output)
        assert list(tmp_path.iterdir()) == [output] and not list(output.glob(".*"))
        if not (child := os.fork()):
            signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
            countdown = iter(range(renames, -100, -1))
            sys.addaudithook(
                lambda event, _, left=countdown: (
                    event == "os.rename" and not next(left) and signal.raise_signal(stop)
                )
            )
            try:
                torch.set_num_threads(1)  # the parent's thread pool is not inherited
                new.save_pretrained(output)
                os._exit(0)
            finally:
                os._exit(1)
        has_ended = os.waitpid(child, 0)[1] == 0
        assert quantkit.verify(output, device="cpu").faults == []
        found |= {tensor.scheme for tensor in quantkit.inspect(output).tensors}
        if has_ended:
            break
        renames += 1
    assert renames > 4 and found == {"dense", "int8-pc", "int4-g128"}


@pytest.fixture
def with_draft_head(tmp_path):
    source = saved_model(tmp_path / "source", "untied")
    rewrite(
        source / "model.safetensors", lambda t, _: t.update({"mtp.fc.weight": torch.ones(4, 8)})
    )
    quantkit.quantize_checkpoint(source, tmp_path / "out", device="cpu")
    return source, tmp_path / "out"


def test_tensors_that_the_class_never_loads_are_saved_again(with_draft_head, tmp_path):
    source, output = with_draft_head
    config = quantkit.QuantkitConfig()
    for model in (
        quantkit.load(output, "cpu"),
        AutoModelForCausalLM.from_pretrained(source, quantization_config=config),
        quantkit.quantize_model(AutoModelForCausalLM.from_pretrained(source)),
    ):
        for folder in (output, output, tmp_path / "copy"):
            model.save_pretrained(folder)
            assert quantkit.load_weights(folder)["mtp.fc.weight"].sum() == 32
            assert quantkit.verify(folder, source, device="cpu").faults == []


def test_a_base_model_saved_in_place_keeps_the_head(with_draft_head):
    quantkit.register_with_transformers()
    AutoModel.from_pretrained(output := with_draft_head[1]).save_pretrained(output)
    assert "lm_head.weight" in quantkit.load_weights(output)


def test_tensors_that_are_gone_are_named_by_the_save_and_by_verify(with_draft_head):
    source, output = with_draft_head
    model = quantkit.load(output, "cpu")
    shutil.rmtree(output)
    with pytest.warns(UserWarning, match=r"mtp\.fc\.weight cannot be saved"):
        model.save_pretrained(output)
    assert "mtp.fc.weight" in quantkit.verify(output, source, device="cpu").faults[0]


@pytest.mark.parametrize("merge", ["merge_and_unload", "merge_adapter"])
def test_a_refused_merge_changes_nothing(tmp_path, merge):
    peft = pytest.importorskip("peft")
    model = quantkit.quantize_model(tiny_model("untied"), overrides={"model.layers.0.*": "dense"})
    settings = dict(modules_to_save=["embed_tokens"], init_lora_weights=False)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], **settings))
    model.save_pretrained(tmp_path / "before")
    with model.disable_adapter():
        base = logits(model)
    with pytest.raises(QuantkitError, match="cannot merge"):
        getattr(model, merge)()
    model.save_pretrained(tmp_path / "after")
    before, after = (
        load_file(tmp_path / n / "adapter_model.safetensors") for n in ("before", "after")
    )
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    with model.disable_adapter():
        assert torch.equal(logits(model), base)
