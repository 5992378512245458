import copy
import subprocess
import sys

import pytest
import torch
import transformers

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
    assert (model.get_output_embeddings().weight.dtype == torch.int8) == bool(options)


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
    assert torch.equal(logits(model), logits(quantkit.load(checkpoint, "cpu", fuse=False)))


def test_from_pretrained_fails_loudly_without_quantkit(tmp_path):
    code = "import sys, transformers as t; t.LlamaForCausalLM.from_pretrained(sys.argv[1])"
    command = [sys.executable, "-c", code, quantized(tmp_path)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1 and "mismatch" in result.stderr.lower()
