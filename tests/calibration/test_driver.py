import resource
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import quantkit
from quantkit import QuantkitError
from quantkit.calibration import block
from quantkit.calibration.block import BlockCalibration
from quantkit.errors import warn_once
from quantkit.methods import gptq as method
from quantkit.running.runner import BlockRunner
from tests.language import KINDS, LENGTH, WORDS, kl, language_model, write_text
from tests.support import contents, edit_json

pytestmark = pytest.mark.filterwarnings("ignore:quantkit.* fills")


@pytest.fixture
def text(tmp_path):
    write_text(path := tmp_path / "text.txt")
    return path


def gptq(source, name, text, device="cpu", **options):
    output = source.with_name(name)
    options = dict(group_size=32, calibration=text, device=device) | options
    quantkit.quantize_checkpoint(source, output, method="gptq", **options)
    return output


def gain_over_rounding(source, output, **options):
    plain = source.with_name("plain")
    quantkit.quantize_checkpoint(source, plain, **dict(group_size=32, device="cpu") | options)
    return kl(source, plain) / kl(source, output)


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_model_beats_rounding_and_verifies(kind, tmp_path, text, device):
    source = language_model(tmp_path / "source", kind)
    output = gptq(source, "out", text, device)
    rounded = [t.name for t in quantkit.inspect(output).tensors if t.method == "rtn"]
    assert all("dt_proj" in name for name in rounded)  # Mamba never calls that layer
    assert quantkit.verify(output, source, device="cpu").faults == []
    assert gain_over_rounding(source, output) > 1.5


def test_the_refit_makes_up_for_earlier_layers(tmp_path, text, monkeypatch):
    source = language_model(tmp_path / "source")
    options = dict(bits=8, group_size=-1, overrides={"*.0.*_proj": "int4-pc"})
    write_text(text, 128 * LENGTH)
    options["calibration_tokens"] = 128 * LENGTH
    refitted = kl(source, gptq(source, "refitted", text, **options))
    monkeypatch.setattr(method, "REFIT_DAMPING", method.Damping(1e9, 0))
    assert refitted < 0.8 * kl(source, gptq(source, "unfitted", text, **options))


def test_an_experts_second_layer_makes_up_for_its_first(tmp_path, text, monkeypatch, device):
    source = language_model(tmp_path / "source", "Mixtral", num_hidden_layers=1)
    overrides = {"*.w1": "int4-pc", "*.w3": "int4-pc", "*.self_attn.*": "dense"}
    options = dict(bits=8, group_size=-1, overrides=overrides, calibration_tokens=128 * LENGTH)
    write_text(text, 128 * LENGTH)
    refitted = kl(source, gptq(source, "refitted", text, device, **options))
    monkeypatch.setattr(method, "EXPERT_REFIT_DAMPING", method.Damping(1e9, 0))
    assert refitted < 0.8 * kl(source, gptq(source, "unfitted", text, device, **options))


@pytest.mark.parametrize(
    ("kind", "blocks", "overrides"),
    [("GPTNeoX", 2, {}), ("Mixtral", 1, {"*.self_attn.*": "dense", "*.w[13]": "int8"})],
)
def test_gradients_steer_errors_away_from_what_the_head_reads(
    kind, blocks, overrides, tmp_path, text, monkeypatch
):
    def read_four_directions(model):
        model.lm_head.weight.copy_(torch.randn(len(WORDS), 4) @ torch.randn(4, 96) / 10)

    source = language_model(
        tmp_path / "source", kind, change=read_four_directions, num_hidden_layers=blocks
    )
    steered = kl(source, gptq(source, "steered", text, overrides=overrides))
    monkeypatch.setattr(method, "OUTPUT_DAMPING", method.Damping(1e9, 0))
    assert steered < 0.6 * kl(source, gptq(source, "blind", text, overrides=overrides))


def test_mixed_schemes_zero_points_and_embeddings(tmp_path, text, device):
    source = language_model(tmp_path / "source", dtype=torch.bfloat16)
    overrides = {"*.k_proj": "int8", "*.0.mlp.up_proj": "dense", "*.o_proj": "int4-pc"}
    options = dict(zero_point=True, embeddings=8, overrides=overrides, dtype="float16")
    output = gptq(source, "out", text, device, **options)
    assert quantkit.verify(output, source, device="cpu").faults == []
    assert gain_over_rounding(source, output, **options) > 1.5


def test_without_a_file_the_model_writes_its_own_text(tmp_path, device):
    source = language_model(tmp_path / "source")
    before = torch.get_rng_state()
    output = gptq(source, "out", None, device)
    assert torch.equal(torch.get_rng_state(), before)
    assert gain_over_rounding(source, output) > 1.2


def test_a_model_too_large_to_hold_writes_the_same_text(tmp_path, monkeypatch, device):
    source = language_model(tmp_path / "source")
    held = contents(gptq(source, "held", None, device))
    monkeypatch.setattr(BlockRunner, "_blocks_that_fit", lambda *_: 1)
    warn_once.cache_clear()
    with pytest.warns(UserWarning, match="only 1 of 2 blocks fit"):
        assert contents(gptq(source, "streamed", None, device)) == held


def test_only_one_block_is_in_memory(tmp_path, text, monkeypatch):
    source, held, run = language_model(tmp_path / "source"), set(), BlockCalibration._run

    def watched(self, *args):
        real = (key for key, p in self.model.model.named_parameters() if not p.is_meta)
        held.add(frozenset(key[: len("model.layers.0")] for key in real))
        return run(self, *args)

    monkeypatch.setattr(BlockCalibration, "_run", watched)
    gptq(source, "out", text)
    assert held == {frozenset(["model.layers.0"]), frozenset(["model.layers.1"])}


@pytest.mark.parametrize(
    ("kind", "damage"), [("GPT2", "block-0"), ("Llama", "gradients-1"), ("Mixtral", None)]
)
def test_a_stopped_run_resumes_at_its_block_with_the_same_bytes(
    kind, damage, tmp_path, text, monkeypatch, device
):
    source = language_model(tmp_path / "source", kind)
    clean = contents(gptq(source, "clean", text, device))
    started, quantize = [], BlockCalibration.quantize

    def stop_once(self, *args):
        started.append(self.index)
        if started == [0, 1]:
            raise KeyboardInterrupt
        return quantize(self, *args)

    monkeypatch.setattr(BlockCalibration, "quantize", stop_once)
    with pytest.raises(KeyboardInterrupt):
        gptq(source, "out", text, device)
    if damage:
        (path,) = tmp_path.glob(f".out.partial/**/{damage}.pt")
        data = path.read_bytes()
        path.write_bytes(data[: len(data) // 2] + b"x" * 64 + data[len(data) // 2 + 64 :])
    assert contents(gptq(source, "out", text, device)) == clean
    assert started == ([0, 1, 0, 1] if damage == "block-0" else [0, 1, 1])


def test_experts_that_see_no_token_are_still_rounded_well(tmp_path, text, device):
    def shun_the_last_expert(model):
        for layer in model.model.layers:
            layer.mlp.router.bias[3] = -1e4

    source = language_model(tmp_path / "source", "GptOss", change=shun_the_last_expert)
    output = gptq(source, "out", text, device)
    name = "model.layers.1.mlp.experts.down_proj"
    ours = quantkit.load_weights(output)[name].dequantize()[3]
    original = load_file(source / "model.safetensors")[name][3].T
    assert (ours - original).norm() < 0.1 * original.norm()


def test_a_full_disk_is_named_and_leaves_the_work_to_resume(tmp_path, text):
    source, limits = language_model(tmp_path / "source"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(QuantkitError, match=r"could not write .* too large.* resume"):
            gptq(source, "out", text)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_an_attention_sink_counts_for_more_than_one_token(tmp_path, monkeypatch):
    def make_a_sink(model):
        """Every query matches the first token's key, along a pair of axes that barely turns."""
        attention = model.model.layers[0].self_attn
        model.model.embed_tokens.weight[:, 0] = 0
        model.model.embed_tokens.weight[1, 0] = 0.3
        attention.k_proj.weight[23, 0], attention.q_proj.bias[[23, 71]] = 3, 4

    settings = dict(num_hidden_layers=1, attention_bias=True)
    source = language_model(tmp_path / "source", change=make_a_sink, bos="user", **settings)
    write_text(text := tmp_path / "text.txt")
    name, dense = "model.layers.0.self_attn.v_proj.weight", load_file(source / "model.safetensors")

    def error_at_the_sink(output):
        error = quantkit.load_weights(gptq(source, output, text))[name].dequantize() - dense[name]
        return (error @ dense["model.embed_tokens.weight"][1]).norm()

    emphasized = error_at_the_sink("emphasized")
    monkeypatch.setattr(block, "_EMPHASIS", (torch.inf, 1))
    assert emphasized < 0.6 * error_at_the_sink("plain")


def test_two_ranks_lose_what_one_does(tmp_path, text):
    source = language_model(tmp_path / "source", "Mixtral")
    alone = kl(source, gptq(source, "alone", text, target_size="260kB"))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = ["quantize", source, tmp_path / "both", "--method", "gptq", "--calibration", text]
    options = ["--target-size", "260kB", "--group-size", "32", "--device", "cpu"]
    subprocess.run(
        [*torchrun, "--local-addr=127.0.0.1", "-m", "quantkit", *command, *options], check=True
    )
    assert quantkit.verify(tmp_path / "both", source, device="cpu").faults == []
    assert kl(source, tmp_path / "both") == pytest.approx(alone, rel=0.1)
    plans = ([t.scheme for t in quantkit.inspect(tmp_path / n).tensors] for n in ("alone", "both"))
    assert next(plans) == next(plans)


def test_a_repositorys_own_code_runs_only_if_trusted(tmp_path, text):
    source = language_model(tmp_path / "source")
    (source / "own.py").write_text("import transformers as t\nclass Own(t.LlamaForCausalLM): ...")
    own = dict(architectures=["Own"], auto_map={"AutoModelForCausalLM": "own.Own"})
    edit_json(source / "config.json", lambda config: config.update(own))
    with pytest.raises(QuantkitError, match="pass --trust-remote-code"):
        gptq(source, "out", text)
    output = gptq(source, "out", text, trust_remote_code=True)
    assert {t.method for t in quantkit.inspect(output).tensors} == {"gptq", None}


def test_tokens_with_zero_embeddings_and_files_with_byte_order_marks(tmp_path, text):
    def leave_untrained(model):
        model.model.embed_tokens.weight[-1] = 0

    source = language_model(tmp_path / "source", change=leave_untrained, num_hidden_layers=10)
    for path in source.glob("*config.json"):
        path.write_text(path.read_text(), "utf-8-sig")
    text.write_text(f"{WORDS[-1]} {text.read_text()}")
    assert quantkit.verify(gptq(source, "out", text), source, device="cpu").faults == []


def test_a_nan_weight_is_named(tmp_path, text):
    def spoil(model):
        model.model.layers[1].mlp.up_proj.weight[3, 4] = torch.nan

    with pytest.raises(QuantkitError, match=r"layers\.1\.mlp\.up_proj\.weight holds NaN"):
        gptq(language_model(tmp_path / "source", change=spoil), "out", text)
