import copy
import subprocess
import sys

import pytest
import torch
import transformers
from transformers import dynamic_module_utils

import quantkit
from quantkit import QuantkitError
from tests.support import SHARD, edit_json, flip_bit, logits, rewrite, saved_model

Q = "model.layers.0.self_attn.q_proj.weight"


def quantized(folder, kind="llama", source_dtype=torch.float32, **options):
    source = saved_model(folder / "source", kind, source_dtype)
    quantkit.quantize_checkpoint(source, folder / "out", device="cpu", **options)
    return folder / "out"


def dense_twin(checkpoint, cls):
    quantkit.convert(checkpoint, checkpoint.with_name("dense"))
    return cls.from_pretrained(checkpoint.with_name("dense"), dtype=torch.float32)


@pytest.mark.parametrize("options", [{}, dict(embeddings=4, group_size=32, zero_point=True)])
@pytest.mark.parametrize("kind", ["llama", "untied", "gpt2", "bert", "t5"])
def test_logits_match_the_dequantized_dense_model(tmp_path, device, kind, options):
    checkpoint = quantized(tmp_path, kind, **options)
    model = quantkit.load(checkpoint, device)
    expected = logits(dense_twin(checkpoint, type(model)))
    torch.testing.assert_close(logits(model), expected, rtol=1e-4, atol=1e-4)
    assert not model.training
    assert {parameter.device.type for parameter in model.parameters()} == {device}
    packed = [tensor for tensor in quantkit.inspect(checkpoint).tensors if tensor.method]
    assert sum(parameter.dtype == torch.int8 for parameter in model.parameters()) == len(packed)
    assert (model.get_output_embeddings().state_dict()["weight"].dtype == torch.int8) == bool(
        options
    )


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_generation_matches_the_dense_model(tmp_path, device, kind):
    checkpoint = quantized(tmp_path, kind, embeddings=8)
    model, prompt = quantkit.load(checkpoint, device), torch.tensor([[5, 9, 77]])
    settings = dict(min_new_tokens=6, max_new_tokens=6, do_sample=False)
    expected = dense_twin(checkpoint, type(model)).generate(prompt, **settings)
    assert model.generate(prompt.to(device), **settings).tolist() == expected.tolist()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", ["gpt2", "t5"])
def test_a_16_bit_model_keeps_its_float32_scales(tmp_path, device, kind, dtype):
    checkpoint = quantized(tmp_path, kind, embeddings=4)
    model = quantkit.load(checkpoint, device, dtype)
    assert model.dtype == dtype
    assert {p.dtype for k, p in model.named_parameters() if "_scale" in k} == {torch.float32}
    expected = logits(dense_twin(checkpoint, type(model)))
    assert (logits(model) - expected).norm() < 4 * torch.finfo(dtype).eps * expected.norm()


@pytest.mark.parametrize("on_disk", [["wte"], ["head"], ["wte", "head"]])
def test_a_packed_tie_under_either_name_and_without_the_prefix(tmp_path, on_disk):
    def rename(tensors, _):
        for key in list(tensors):
            tensors[key.removeprefix("transformer.")] = tensors.pop(key)
        table = tensors.pop("wte.weight")
        names = {"wte": "wte.weight", "head": "lm_head.weight"}
        tensors.update({names[which]: table.clone() for which in on_disk})

    expected = logits(quantkit.load(quantized(tmp_path, "gpt2", embeddings=4), "cpu", "bfloat16"))
    rewrite(tmp_path / "source" / "model.safetensors", rename)
    quantkit.quantize_checkpoint(tmp_path / "source", tmp_path / "renamed", embeddings=4)
    model = quantkit.load(tmp_path / "renamed", "cpu", "bfloat16")
    assert model.lm_head.weight is model.transformer.wte.weight
    assert model.lm_head.weight_scale is model.transformer.wte.weight_scale
    assert torch.equal(logits(model), expected)


def test_casts_moves_and_copies_never_damage_scales(tmp_path, device):
    model = quantkit.load(quantized(tmp_path, embeddings=8), "cpu")
    expected, scales = logits(model), model.lm_head.weight_scale.clone()
    twin = copy.deepcopy(model).to(device, torch.bfloat16)
    assert twin.lm_head.packed().scales is twin.model.embed_tokens.weight_scale
    torch.testing.assert_close(twin.lm_head.weight_scale.cpu(), scales, rtol=0, atol=0)
    assert twin.dtype == torch.bfloat16
    assert (logits(twin) - expected).norm() < 0.03 * expected.norm()
    model.load_state_dict(model.state_dict(), assign=True)
    assert torch.equal(logits(model), expected)


@pytest.mark.parametrize("embeddings", [None, 4])
def test_it_compiles_as_one_graph(tmp_path, device, embeddings):
    model = quantkit.load(quantized(tmp_path, embeddings=embeddings), device)
    expected = logits(model)
    model.compile(fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(logits(model), expected)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda out: rewrite(out / SHARD, lambda t, _: t.pop(Q + "_scale")), "_scale is missing"),
        (lambda out: rewrite(out / SHARD, lambda t, _: t.pop("model.norm.weight")), "norm.weight"),
        (lambda out: flip_bit(out / SHARD, Q), f"{Q} .* checksum"),
        (lambda out: edit_json(out / "config.json", lambda c: c.update(hidden_size=90)), "config"),
        (
            lambda out: edit_json(out / "config.json", lambda c: c.update(num_hidden_layers=3)),
            "lacks 9 tensors",
        ),
    ],
)
def test_damage_is_an_error(tmp_path, damage, message):
    damage(checkpoint := quantized(tmp_path))
    with pytest.raises(QuantkitError, match=message):
        quantkit.load(checkpoint, "cpu")


def test_from_pretrained_works_once_registered(tmp_path):
    checkpoint = quantized(tmp_path, source_dtype=torch.bfloat16)
    quantkit.register_with_transformers()
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    assert torch.equal(logits(model), logits(quantkit.load(checkpoint, "cpu")))


def test_from_pretrained_fails_loudly_without_quantkit(tmp_path):
    code = "import sys, transformers as t; t.LlamaForCausalLM.from_pretrained(sys.argv[1])"
    command = [sys.executable, "-c", code, quantized(tmp_path)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1 and "mismatch" in result.stderr.lower()


def test_a_retired_class_name_and_a_tensor_that_no_class_loads(tmp_path):
    expected = logits(quantkit.load(quantized(tmp_path, "t5"), "cpu"))
    source, extra = tmp_path / "source", torch.randn(64, 64)
    edit_json(source / "config.json", lambda c: c.update(architectures=["T5WithLMHeadModel"]))
    rewrite(source / "model.safetensors", lambda t, _: t.update({"mtp.proj.weight": extra}))
    summary = quantkit.quantize_checkpoint(source, tmp_path / "again", device="cpu")
    assert "T5ForConditionalGeneration" in summary.notes[0]
    assert torch.equal(logits(quantkit.load(tmp_path / "again", "cpu")), expected)
    assert torch.equal(quantkit.load_weights(tmp_path / "again")["mtp.proj.weight"], extra)


def test_a_repositorys_code_runs_only_on_request(tmp_path, monkeypatch):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    expected = logits(quantkit.load(quantized(tmp_path), "cpu"))
    source, mark = tmp_path / "source", tmp_path / "ran"
    (source / "own.py").write_text(
        f"import transformers\nopen({str(mark)!r}, 'w').close()\n"
        "class Own(transformers.LlamaForCausalLM): pass\n"
    )
    own = dict(architectures=["Own"], auto_map={"AutoModelForCausalLM": "own.Own"})
    edit_json(source / "config.json", lambda config: config.update(own))
    assert "guessed" in quantkit.quantize_checkpoint(source, tmp_path / "guess").notes[0]
    with pytest.raises(QuantkitError, match="trust_remote_code"):
        quantkit.load(tmp_path / "guess")
    assert not mark.exists()
    quantkit.quantize_checkpoint(source, tmp_path / "own", device="cpu", trust_remote_code=True)
    model = quantkit.load(tmp_path / "own", "cpu", trust_remote_code=True)
    assert type(model).__name__ == "Own" and torch.equal(logits(model), expected)
    model.save_pretrained(tmp_path / "saved")
    again = quantkit.load(tmp_path / "saved", "cpu", trust_remote_code=True)
    assert type(again).__name__ == "Own" and torch.equal(logits(again), expected)


def test_a_device_map_spreads_a_mixture(tmp_path, device):
    checkpoint = quantized(tmp_path, "mixtral", zero_point=True)
    first, second = (0, "cpu") if device == "cuda" else ("cpu", "disk")
    parts = ["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm", "lm_head"]
    device_map = dict.fromkeys(parts, first) | {"model.layers.1": second}
    model = quantkit.load(checkpoint, device_map=device_map)
    expected = logits(quantkit.load(checkpoint, "cpu"))
    for _ in range(2):
        torch.testing.assert_close(logits(model), expected, rtol=1e-4, atol=1e-4)
    assert model.model.layers[1].mlp.experts.down_proj.packed().device.type == "meta"
    automatic = quantkit.load(checkpoint, device_map="auto")
    torch.testing.assert_close(logits(automatic), expected, rtol=1e-4, atol=1e-4)


def test_gradients_pass_through_experts_that_are_partly_dense(tmp_path):
    checkpoint = quantized(tmp_path, "mixtral", overrides={"*.0.*.experts.1.w2": "dense"})
    model = quantkit.load(checkpoint, "cpu")
    assert isinstance(model.model.layers[0].mlp.experts.down_proj, torch.Tensor)
    ids, gradients = torch.tensor([[3, 9, 27, 81]]), []
    for each in (model, dense_twin(checkpoint, type(model))):
        each(ids).logits.square().sum().backward()
        gradients.append(each.get_input_embeddings().weight.grad)
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


def test_an_edited_config_stops_load_but_other_line_ends_do_not(tmp_path):
    quantkit.quantize_checkpoint(saved_model(tmp_path / "source"), output := tmp_path / "out", 8)
    config = output / "config.json"
    config.write_bytes(config.read_bytes().replace(b"\n", b"\r\n"))
    quantkit.load(output, "cpu", rms_norm_eps=0.5).save_pretrained(tmp_path / "changed")
    assert quantkit.load(tmp_path / "changed", "cpu").config.rms_norm_eps == 0.5
    edit_json(config, lambda settings: settings.update(rms_norm_eps=0.5))
    with pytest.raises(quantkit.QuantkitError, match=r"config\.json was edited"):
        quantkit.load(output, "cpu")
