import json
import pickle
import shutil

import pytest
import torch
import transformers

import quantkit
from quantkit import QuantkitError
from quantkit.nn.layers import PackedLayer
from tests.language import add_tokenizer
from tests.support import flip_bit

diffusers = pytest.importorskip("diffusers")


@pytest.fixture
def source(tmp_path):
    blocks = dict(block_out_channels=(32, 64), layers_per_block=1, sample_size=8)
    unet = diffusers.UNet2DConditionModel(
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=64,
        **blocks,
    )
    sizes = dict(hidden_size=64, intermediate_size=128, num_hidden_layers=1, num_attention_heads=2)
    text = transformers.CLIPTextConfig(vocab_size=101, bos_token_id=0, eos_token_id=0, **sizes)
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        add_tokenizer(tmp_path / "words"), pad_token="<end>", model_max_length=8
    )
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    parts = diffusers.AutoencoderKL(block_out_channels=(32,)), transformers.CLIPTextModel(text)
    pipeline = diffusers.StableDiffusionPipeline(
        *parts, tokenizer, unet, scheduler, None, None, requires_safety_checker=False
    )
    pipeline.save_pretrained(folder := tmp_path / "source")
    weights = folder / "unet/diffusion_pytorch_model.safetensors"
    shutil.copy(weights, weights.with_suffix(".fp16.safetensors"))  # as on the Hub
    for place in (folder, folder / "vae"):
        (place / "secret.env").write_text("KEY=1")
    return folder


def picture(pipeline):
    latents = torch.randn(1, 4, 8, 8, generator=torch.Generator().manual_seed(0))
    options = dict(num_inference_steps=2, output_type="pt", latents=latents.to(pipeline.dtype))
    return pipeline("w3 w4", **options).images.float().cpu()


def test_a_pipeline_makes_the_picture_of_its_dense_export(source, tmp_path, device):
    ours, dense = tmp_path / "ours", tmp_path / "dense"
    summary = quantkit.quantize_checkpoint(source, ours, group_size=32, device="cpu")
    assert {t.name.partition("/")[0] for t in summary.tensors} == {"unet", "text_encoder"}
    assert not list(ours.rglob("secret.env")) and not list(ours.rglob("*.partial"))
    assert quantkit.inspect(ours).stored_bytes == summary.stored_bytes
    pipeline = quantkit.load(ours, device)
    for part in (pipeline.unet, pipeline.text_encoder):
        assert any(isinstance(layer, PackedLayer) for layer in part.modules())
    quantkit.convert(ours, dense, "dense")
    expected = picture(diffusers.DiffusionPipeline.from_pretrained(dense))
    original = picture(diffusers.DiffusionPipeline.from_pretrained(source))
    assert (picture(pipeline) - expected).norm() < 0.1 * (original - expected).norm()
    half = quantkit.load(ours, device, torch.bfloat16)
    assert (picture(half) - expected).abs().mean() < 0.03


def test_verify_covers_every_component_and_overwrite_replaces_them(source, tmp_path):
    quantkit.quantize_checkpoint(source, ours := tmp_path / "ours", method="rtn", device="cpu")
    report = quantkit.verify(ours, source, device="cpu")
    assert report.ok and {t.name.partition("/")[0] for t in report.tensors} == {
        "unet",
        "text_encoder",
    }
    flip_bit(next(ours.glob("unet/*.safetensors")), "conv_in.bias")
    flip_bit(next(ours.glob("vae/*.safetensors")), "quant_conv.bias")
    faults = " ".join(quantkit.verify(ours, source, device="cpu").faults)
    assert "unet: conv_in.bias" in faults and "vae/diffusion_pytorch_model" in faults
    with pytest.raises(QuantkitError, match="damaged"):
        quantkit.load(ours, "cpu")
    quantkit.quantize_checkpoint(source, ours, 8, overwrite=True, device="cpu")
    assert quantkit.verify(ours, source, device="cpu").ok and not list(ours.rglob("*.old"))


def test_one_component_opens_alone_and_exports_under_diffusers_names(source, tmp_path):
    ours, dense = tmp_path / "ours", tmp_path / "dense"
    quantkit.quantize_checkpoint(source, ours, 8, subfolder="unet", device="cpu")
    quantkit.convert(ours, dense, "dense")
    inputs = torch.randn(1, 4, 8, 8), 5, torch.randn(1, 3, 64)
    expected = diffusers.UNet2DConditionModel.from_pretrained(dense)(*inputs).sample
    torch.testing.assert_close(
        quantkit.load(ours, "cpu")(*inputs).sample, expected, atol=1e-4, rtol=0
    )


def test_options_for_one_model_and_paths_out_of_the_folder_are_not_followed(source, tmp_path):
    with pytest.raises(QuantkitError, match="--subfolder with one of"):
        quantkit.quantize_checkpoint(source, tmp_path / "ours", target_size="1MB")
    index = json.loads((source / "model_index.json").read_text())
    index["../words"] = ["transformers", "PreTrainedTokenizerFast"]
    (source / "model_index.json").write_text(json.dumps(index))
    summary = quantkit.quantize_checkpoint(source, tmp_path / "ours", 8, device="cpu")
    assert "words" not in " ".join(summary.notes)


def test_a_variant_in_shards(source, tmp_path):
    original = diffusers.DiffusionPipeline.from_pretrained(source)
    original.save_pretrained(sharded := tmp_path / "v", variant="fp16", max_shard_size="100KB")
    quantkit.quantize_checkpoint(sharded, ours := tmp_path / "ours", 8, method="rtn", device="cpu")
    assert quantkit.verify(ours, sharded, device="cpu").faults == []
    assert (picture(quantkit.load(ours, "cpu")) - picture(original)).abs().mean() < 0.03
    with pytest.raises(QuantkitError, match="--subfolder text_encoder"):
        quantkit.compare(sharded, [ours])


def test_a_copied_component_needs_its_weights(source, tmp_path):
    weights = source / "vae/diffusion_pytorch_model.safetensors"
    weights.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(QuantkitError, match="LFS pointer"):
        quantkit.quantize_checkpoint(source, tmp_path / "ours", method="rtn")
    weights.unlink()
    with pytest.raises(QuantkitError, match="vae has a config but no weights"):
        quantkit.quantize_checkpoint(source, tmp_path / "ours", method="rtn")


def test_a_pipeline_saved_again_names_no_local_path(source, tmp_path):
    quantkit.quantize_checkpoint(source, ours := tmp_path / "ours", method="rtn", device="cpu")
    quantkit.load(ours, "cpu").save_pretrained(copy := tmp_path / "copy")
    assert [p for p in copy.rglob("*.json") if str(tmp_path) in p.read_text()] == []
    assert picture(quantkit.load(copy, "cpu")).isfinite().all()


def test_a_pipeline_saved_in_place_verifies_and_keeps_the_other_files(source, tmp_path):
    quantkit.quantize_checkpoint(source, ours := tmp_path / "ours", method="rtn", device="cpu")
    (ours / "notes.txt").write_text("mine")
    card, pipeline = (ours / "README.md").read_text(), quantkit.load(ours, "cpu")
    pipeline.vae.quant_conv.bias.data += 1
    pipeline.save_pretrained(ours)
    assert quantkit.verify(ours, device="cpu").faults == [] and not list(ours.rglob("*.old"))
    assert torch.equal(quantkit.load(ours, "cpu").vae.quant_conv.bias, pipeline.vae.quant_conv.bias)
    assert (ours / "README.md").read_text() == card and (ours / "notes.txt").read_text() == "mine"
    (ours / "vae/config.json").write_text("{}")
    assert not quantkit.verify(ours, device="cpu").ok


def test_a_pipeline_is_saved_among_a_trainers_files_but_not_over_a_dense_one(source, tmp_path):
    quantkit.quantize_checkpoint(source, ours := tmp_path / "ours", method="rtn", device="cpu")
    pipeline = quantkit.load(ours, "cpu", torch.bfloat16)
    before = {path: path.read_bytes() for path in source.rglob("*.*")}
    with pytest.raises(QuantkitError):
        pipeline.save_pretrained(source)
    assert {path: path.read_bytes() for path in source.rglob("*.*")} == before
    (logs := tmp_path / "run" / "logs").mkdir(parents=True)
    for each in (pipeline, pickle.loads(pickle.dumps(pipeline))):
        each.save_pretrained(logs.parent)
    assert quantkit.verify(logs.parent, device="cpu").faults == [] and logs.is_dir()
