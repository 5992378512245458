"""Foreign checkpoints made by a packer that is written from the formats' descriptions, in NumPy."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.pytorch_utils import Conv1D

import quantkit
from quantkit import QuantkitError, ops
from quantkit.formats.foreign import unpack_words
from tests.support import rewrite

pytestmark = pytest.mark.filterwarnings("ignore:quantkit")
SIZES = dict(vocab_size=64, hidden_size=96, intermediate_size=320, num_hidden_layers=1)
SIZES |= dict(num_attention_heads=2, bos_token_id=0, eos_token_id=0)
DOWN = "model.layers.0.mlp.down_proj"


def words(values, bits, order=None):
    """Along the last axis."""
    if 32 % bits:  # fields run on from word to word
        stream = values[..., None] >> np.arange(bits) & 1
        packed = np.packbits(stream.reshape(*values.shape[:-1], -1), -1, "little")
        return np.ascontiguousarray(packed).view(np.int32)
    fields = values.astype(np.uint32).reshape(*values.shape[:-1], -1, 32 // bits)
    fields = fields if order is None else fields[..., order]
    return (fields << np.arange(0, 32, bits, dtype=np.uint32)).sum(-1, np.uint32).view(np.int32)


def gptq_tensors(codes, scales, zeros, groups, bits, config):
    qzeros = words(zeros.T, bits)
    if config.get("checkpoint_format") != "gptq_v2":
        qzeros = words((zeros.T - 1) % 2**bits, bits)
    if config.get("meta") == OLD_INT3:
        offsets = np.array([0o4444444444, 0o22222222222, 0o11111111111], np.uint32).view(np.int32)
        qzeros = words(zeros.T, 3) - np.resize(offsets, qzeros.shape[1])
    elif "meta" in config:  # GPTQModel subtracts from whole words
        qzeros = words(zeros.T, bits) - np.int32(0x11111111 if bits == 4 else 0x01010101)
    return {"qweight": words(codes, bits).T, "qzeros": qzeros, "scales": scales.T, "g_idx": groups}


def awq_tensors(codes, scales, zeros, groups, bits, config):
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    packed = {"qweight": words(codes.T, 4, order), "qzeros": words(zeros.T, 4, order)}
    return packed | {"scales": scales.T}


def compressed_tensors(codes, scales, zeros, groups, bits, config):
    scheme = config["config_groups"]["g"]["weights"]
    tensors = {"weight_packed": words(codes, bits), "weight_scale": scales}
    tensors |= {} if scheme["symmetric"] else {"weight_zero_point": words(zeros.T, bits).T}
    tensors |= {"weight_g_idx": groups} if scheme["actorder"] else {}
    return tensors | {"weight_shape": np.array(codes.shape)}


def write_foreign(
    folder, kind, bits=4, group=32, symmetric=True, shuffled=False, model=None, **more
):
    """Returns the dense model that the files mean."""
    if kind == "compressed-tensors":
        scheme = dict(num_bits=bits, type="int", symmetric=symmetric, group_size=group)
        scheme |= dict(strategy="channel" if group < 0 else "group", actorder=shuffled and "group")
        config = {"format": "pack-quantized"}
        config["config_groups"] = {"g": {"targets": ["Linear"], "weights": scheme}}
    else:
        config = dict(
            bits=bits, group_size=group, sym=symmetric, zero_point=True, desc_act=shuffled
        )
    config |= {"quant_method": kind, **more}
    pack = {"gptq": gptq_tensors, "awq": awq_tensors, "compressed-tensors": compressed_tensors}[
        kind
    ]
    cls = getattr(transformers, model or "LlamaForCausalLM")
    dense, rng = cls(cls.config_class(**SIZES)).half().eval(), np.random.default_rng(0)
    dense.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for name, layer in dense.named_modules():
        if not isinstance(layer, torch.nn.Linear | Conv1D) or name == "lm_head":
            continue
        weight = layer.weight.data.t() if isinstance(layer, Conv1D) else layer.weight.data
        n, k = weight.shape
        groups = (np.arange(k) // (k if group < 0 else group)).astype(np.int32)
        groups = np.random.default_rng(k).permutation(groups) if shuffled else groups
        shape = (n, groups.max() + 1)
        codes, scales = rng.integers(2**bits, size=(n, k)), rng.normal(size=shape) / 2**bits / 8
        zeros = np.full(shape, 2 ** (bits - 1)) if symmetric else rng.integers(2**bits, size=shape)
        scales = scales.astype(np.float16)
        weight.copy_(
            torch.tensor((codes - zeros[:, groups]).astype(np.float16) * scales[:, groups])
        )
        del tensors[f"{name}.weight"]
        parts = pack(codes, scales, zeros, groups, bits, config)
        tensors |= {f"{name}.{key}": torch.tensor(v).contiguous() for key, v in parts.items()}
    save_file(tensors, folder / "model.safetensors")
    change_config(folder, lambda c: c.update(quantization_config=config))
    return dense


def change_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


OLD_INT3 = {"quantizer": ["gptqmodel:2.2.0"]}
BORROWS = {"quantizer": ["gptqmodel:7.7.0"]}
CASES = [
    ("gptq", {}),
    ("gptq", {"bits": 8, "group": -1, "symmetric": False, "meta": BORROWS}),
    ("gptq", {"group": 64, "symmetric": False, "checkpoint_format": "gptq_v2"}),
    ("gptq", {"symmetric": False, "meta": BORROWS}),
    ("gptq", {"group": 128, "shuffled": True}),
    (
        "gptq",
        {
            "group": 256,
            "shuffled": True,
            "symmetric": False,
            "model": "GPT2LMHeadModel",
            "meta": BORROWS,
        },
    ),
    ("gptq", {"bits": 3, "shuffled": True}),
    ("gptq", {"bits": 3, "meta": OLD_INT3}),
    ("gptq", {"bits": 3, "symmetric": False, "checkpoint_format": "gptq_v2"}),
    ("awq", {"symmetric": False}),
    ("awq", {"group": 64}),
    ("compressed-tensors", {"bits": 8, "group": -1}),
    ("compressed-tensors", {"symmetric": False}),
    ("compressed-tensors", {"shuffled": True}),
    ("compressed-tensors", {"bits": 5, "symmetric": False}),
]


@pytest.mark.parametrize(("kind", "options"), CASES, ids=str)
def test_values_are_equal_bit_for_bit_and_the_model_runs(kind, options, device, tmp_path):
    dense = write_foreign(tmp_path / "theirs", kind, **options)
    quantkit.convert(tmp_path / "theirs", tmp_path / "ours", "quantkit")
    assert quantkit.verify(tmp_path / "ours", device=device).ok
    quantkit.convert(tmp_path / "ours", tmp_path / "dense", "dense")
    again = type(dense).from_pretrained(tmp_path / "dense")
    torch.testing.assert_close(again.state_dict(), dense.state_dict(), rtol=0, atol=0)
    model, ids = quantkit.load(tmp_path / "ours", device), torch.arange(12).view(2, 6)
    with torch.no_grad():
        actual, expected = model(ids.to(device)).logits.cpu(), dense.float()(ids).logits
    assert (actual - expected).norm() < 0.004 * expected.norm()


@pytest.mark.parametrize("bits", [3, 5, 6])
def test_fields_run_from_word_to_word_as_compressed_tensors_packs_them(bits):
    helpers = pytest.importorskip("compressed_tensors.compressors.pack_quantized.helpers")
    codes = torch.randint(2**bits, (5, 101), dtype=torch.int8)
    packed = helpers.pack_to_int32(codes - 2 ** (bits - 1), bits)
    assert unpack_words(packed, bits)[:, :101].tolist() == codes.tolist()


def test_an_ordered_weight_works_in_every_op(device, tmp_path):
    expected = write_foreign(tmp_path / "theirs", "gptq", shuffled=True).get_submodule(DOWN).weight
    quantkit.convert(tmp_path / "theirs", tmp_path / "ours", "quantkit")
    w, expected = quantkit.load_weights(tmp_path / "ours")[f"{DOWN}.weight"], expected.detach()
    w, expected, ids = w.to(device), expected.to(device), torch.tensor([5, 0], device=device)
    assert torch.equal(ops.dequantize(w), expected)
    x = torch.randn(3, 320, device=device, requires_grad=True)
    compiled = torch.compile(ops.linear, fullgraph=True, backend="aot_eager")
    for linear in (ops.linear, compiled):
        y, exact = linear(x, w), x @ expected.float().t()
        torch.testing.assert_close(y, exact, atol=5e-3, rtol=0)
        torch.testing.assert_close(
            *(torch.autograd.grad(z.sum(), x) for z in (y, exact)), atol=5e-3, rtol=0
        )
    with pytest.raises(QuantkitError, match="order"):
        ops.ragged_embed(ids, w)


def test_the_config_may_lie_in_a_file_of_its_own(tmp_path):
    write_foreign(folder := tmp_path / "theirs", "gptq")
    change_config(folder, lambda config: config.pop("quantization_config"))
    (folder / "quantize_config.json").write_text('{"bits": 4, "group_size": 32}', "utf-8-sig")
    assert quantkit.convert(folder, tmp_path / "ours", "quantkit").bits_per_weight < 6
    assert not (tmp_path / "ours" / "quantize_config.json").exists()


@pytest.mark.parametrize(
    ("kind", "written", "claimed", "message"),
    [
        (
            "gptq",
            {"checkpoint_format": "gptq_v2"},
            {"checkpoint_format": "gptq"},
            "one is 9.*gptq_v2",
        ),
        ("gptq", {}, {"checkpoint_format": "gptq_v2"}, "should be 8, but one is 7"),
        ("gptq", {"symmetric": False}, {"sym": True}, "layers.0.* calls it symmetric"),
        ("gptq", {}, {"bits": 8}, "qweight is I32"),
        ("gptq", {}, {"group_size": 64}, "scales is F16"),
        ("gptq", {}, {"dynamic": {r"+:.*down_proj": {"bits": 2}}}, "down_proj .* 2 bits"),
        ("gptq", {"group": 16}, {"group_size": 32, "dynamic": {".*": {"group_size": 16}}}, "of 16"),
        ("gptq", {}, {"dynamic": {"(": {}}}, "malformed"),
        ("compressed-tensors", {}, {"format": "nvfp4-pack-quantized"}, "weight_packed is I32"),
        ("compressed-tensors", {}, {"config_groups": {"g": []}}, "malformed"),
    ],
)
def test_what_we_cannot_hold_or_trust_is_refused_by_name(kind, written, claimed, message, tmp_path):
    write_foreign(tmp_path / "theirs", kind, **written)
    change_config(tmp_path / "theirs", lambda config: config["quantization_config"].update(claimed))
    with pytest.raises(QuantkitError, match=message):
        quantkit.convert(tmp_path / "theirs", tmp_path / "ours", "quantkit")
    assert [path.name for path in tmp_path.iterdir()] == ["theirs"]


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("g_idx", lambda t: t.clamp(max=3), "g_idx does not make groups"),
        ("scales", lambda t: t / 0, "NaN or infinite"),
        ("qzeros", lambda t: None, "qzeros is missing"),
        ("qweight", lambda t: None, "belongs to no layer"),
    ],
)
def test_damaged_tensors_are_named(key, change, message, tmp_path):
    write_foreign(tmp_path / "theirs", "gptq")
    path = tmp_path / "theirs" / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    tensors[f"{DOWN}.{key}"] = change(tensors[f"{DOWN}.{key}"])
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, path)
    with pytest.raises(QuantkitError, match=f"down_proj.*{message}"):
        quantkit.convert(tmp_path / "theirs", tmp_path / "ours", "quantkit")


@pytest.mark.parametrize("kind", ["gptq", "awq", "compressed-tensors"])
def test_loading_a_foreign_folder_names_the_command(kind, tmp_path):
    write_foreign(tmp_path, kind)
    with pytest.raises(QuantkitError, match=r"quantkit convert .* --to quantkit"):
        quantkit.load(tmp_path)


@pytest.mark.parametrize(
    ("key", "harmless"), [("model.layers.0.mlp.act.scales", 1), (f"{DOWN}.bias", 0)]
)
def test_a_tensor_that_only_the_other_runtime_applies_is_refused(key, harmless, tmp_path):
    write_foreign(theirs := tmp_path / "theirs", "awq")
    rewrite(theirs / "model.safetensors", lambda t, _: t.update({key: torch.full((96,), harmless)}))
    quantkit.convert(theirs, tmp_path / "ours", "quantkit")
    rewrite(theirs / "model.safetensors", lambda t, _: t.update({key: torch.rand(96)}))
    with pytest.raises(QuantkitError, match=f"{key} changes what its layer computes"):
        quantkit.convert(theirs, tmp_path / "again", "quantkit")


@pytest.mark.parametrize(
    "meta",
    [{}, {"meta": {"quantizer": ["gptqmodel:8.0.0"]}}, {"bits": 3}, {"bits": 3, "meta": OLD_INT3}],
)
def test_zero_points_that_can_be_read_in_two_ways_are_refused(tmp_path, meta):
    write_foreign(tmp_path / "theirs", "gptq", symmetric=False, **meta)
    with pytest.raises(quantkit.QuantkitError, match="zero points are ambiguous"):
        quantkit.convert(tmp_path / "theirs", tmp_path / "ours", "quantkit")


W4A8 = {"format": "pack-quantized", "weights": {"num_bits": 4}, "input_activations": {"a": 1}}


@pytest.mark.parametrize(
    ("kind", "claimed", "cause"),
    [
        ("gptq", {"bits": 2}, "gptq with 2 bits"),
        ("gptq", {"group_size": 16}, "groups of 16"),
        ("gptq", {"checkpoint_format": "marlin"}, "'marlin'"),
        ("gptq", {"rotation": "hadamard"}, "rotation"),
        ("gptq", {"quant_method": "hqq"}, "is hqq"),
        ("gptq", {"quant_method": "bitsandbytes", "load_in_8bit": True}, "8 bits"),
        ("awq", {"version": "gemv"}, "'gemv'"),
        ("compressed-tensors", {"format": "int-quantized"}, "'int-quantized'"),
        ("compressed-tensors", {"transform_config": {"a": 1}}, "transform_config"),
        ("compressed-tensors", {"config_groups": {"g": W4A8}}, "input_activations"),
    ],
)
def test_no_command_sends_to_another_what_neither_takes(kind, claimed, cause, tmp_path):
    write_foreign(theirs := tmp_path / "theirs", kind)
    change_config(theirs, lambda config: config["quantization_config"].update(claimed))
    for command in (
        lambda: quantkit.load(theirs),
        lambda: quantkit.quantize_checkpoint(theirs, tmp_path / "out"),
        lambda: quantkit.convert(theirs, tmp_path / "out", "quantkit"),
    ):
        with pytest.raises(QuantkitError, match=f"{cause}, so quantize the original"):
            command()
    assert [path.name for path in tmp_path.iterdir()] == ["theirs"]


def test_the_advice_leads_from_their_checkpoint_to_a_new_scheme(tmp_path):
    write_foreign(source := tmp_path / "theirs", "gptq")
    for target in ("quantkit", "dense"):
        with pytest.raises(
            QuantkitError, match=f"`quantkit convert {source} OUTPUT --to {target}`"
        ):
            quantkit.quantize_checkpoint(source, tmp_path / "out", 8)
        quantkit.convert(source, source := tmp_path / target, target)
    assert quantkit.quantize_checkpoint(source, tmp_path / "out", 8).bits_per_weight > 8
