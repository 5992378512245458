import pytest
import torch

import quantkit
from quantkit import QuantkitError
from quantkit.checkpoint import blocks, tensor_file, writer
from tests.support import UP, contents, plain_source, read_all, rewrite, saved_model, tiny_model


def use_small_pieces(monkeypatch):
    monkeypatch.setattr(blocks, "rows_per_piece", lambda k, device: 4)
    monkeypatch.setattr(tensor_file, "PIECE_BYTES", 512)


def schemes(summary):
    return {tensor.name: tensor.scheme for tensor in summary.tensors}


@pytest.mark.parametrize(
    "options",
    [{}, dict(bits=8), dict(group_size=32, zero_point=True), dict(bits=8, method="absmax")],
)
def test_pieces_add_up_to_the_whole_tensor(tmp_path, monkeypatch, device, options):
    use_small_pieces(monkeypatch)
    source = plain_source(tmp_path / "source")
    quantkit.quantize_checkpoint(source, tmp_path / "out", device=device, **options)
    dense, stored = read_all(source), read_all(tmp_path / "out")
    whole = quantkit.quantize(dense[UP], **options)
    assert torch.equal(stored[UP], whole.qweight)
    assert torch.equal(stored[UP + "_scale"], whole.scales)
    assert whole.zeros is None or torch.equal(stored[UP + "_zero"], whole.zeros)
    assert torch.equal(stored["layers.0.norm.weight"], dense["layers.0.norm.weight"])
    assert quantkit.verify(tmp_path / "out", source, device="cpu").ok


def test_conv1d_is_grouped_along_its_inputs_and_converts_back(tmp_path, monkeypatch):
    use_small_pieces(monkeypatch)
    source = saved_model(tmp_path / "source", "gpt2")
    quantkit.quantize_checkpoint(source, tmp_path / "out")
    quantkit.convert(tmp_path / "out", tmp_path / "dense")
    expected = {
        key: quantkit.quantize(w.t()).dequantize().t() if ".c_" in key and w.ndim == 2 else w
        for key, w in read_all(source).items()
    }
    torch.testing.assert_close(read_all(tmp_path / "dense"), expected, rtol=0, atol=0)
    assert "quantkit" not in (tmp_path / "dense" / "config.json").read_text()


def test_stacked_matrices_with_an_odd_height(tmp_path, monkeypatch):
    use_small_pieces(monkeypatch)
    experts = torch.randn(3, 10, 70)
    source = plain_source(tmp_path / "source", experts=experts)
    quantkit.quantize_checkpoint(source, tmp_path / "out", overrides={"experts": "int4-g32-zp"})
    quantkit.convert(tmp_path / "out", tmp_path / "dense")
    expected = quantkit.quantize(experts, group_size=32, zero_point=True).dequantize()
    assert torch.equal(quantkit.load_weights(tmp_path / "out")["experts"].dequantize(), expected)
    assert torch.equal(read_all(tmp_path / "dense")["experts"], expected)
    assert quantkit.verify(tmp_path / "out", source, device="cpu").ok


def test_bytes_do_not_depend_on_paths_or_on_the_sources_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_BYTES", 50_000)
    model = tiny_model("llama")
    model.save_pretrained(tmp_path / "one")
    model.save_pretrained(tmp_path / "many", max_shard_size="100KB")
    quantkit.quantize_checkpoint(tmp_path / "one", tmp_path / "a")
    quantkit.quantize_checkpoint(tmp_path / "many", tmp_path / "b")
    assert len(list((tmp_path / "a").glob("*.safetensors"))) > 2
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
    assert "generation_config.json" in contents(tmp_path / "a")


def test_a_dry_run_predicts_the_size_and_writes_nothing(tmp_path):
    source = plain_source(tmp_path / "source")
    planned = quantkit.quantize_checkpoint(source, tmp_path / "out", dry_run=True)
    assert list(tmp_path.iterdir()) == [source]
    assert "guessed" in planned.notes[0]
    quantkit.quantize_checkpoint(source, tmp_path / "out")
    assert planned.stored_bytes == sum(t.nbytes for t in read_all(tmp_path / "out").values())
    assert planned.tensors == quantkit.inspect(tmp_path / "out").tensors


def test_the_last_matching_pattern_wins(tmp_path):
    overrides = {"*.mlp.*": "int8", "*.0.mlp.up_proj": "dense", "*embed*": "int4-g32"}
    source = saved_model(tmp_path / "source")
    found = schemes(quantkit.quantize_checkpoint(source, tmp_path / "out", overrides=overrides))
    assert found["model.layers.0.mlp.up_proj.weight"] == "dense"
    assert found["model.layers.1.mlp.up_proj.weight"] == "int8-pc"
    assert found["model.layers.1.self_attn.q_proj.weight"] == "int4-g128"
    assert found["model.embed_tokens.weight"] == "int4-g32"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(overrides={"nothing*": "int8"}), "matches no tensor"),
        (dict(overrides={"*norm*": "int8"}), "nothing that can be packed"),
        (dict(overrides={"*": "dense"}), "no tensor would be packed"),
        (dict(embeddings=7), "embeddings, bits must be 3, 4, 5, 6 or 8"),
        (dict(dtype="int8"), "dtype must be"),
        (dict(device="cuda:99"), "CUDA devices"),
    ],
)
def test_bad_options(tmp_path, options, message):
    with pytest.raises(QuantkitError, match=message):
        quantkit.quantize_checkpoint(plain_source(tmp_path / "source"), tmp_path / "out", **options)


def test_nan_is_named_and_the_earlier_output_survives(tmp_path):
    source, output = plain_source(tmp_path / "source"), tmp_path / "out"
    quantkit.quantize_checkpoint(source, output)
    before = contents(output)
    rewrite(source / "model.safetensors", lambda tensors, _: tensors[UP][69].fill_(torch.nan))
    with pytest.raises(QuantkitError, match=f"{UP}.*NaN"):
        quantkit.quantize_checkpoint(source, output, overwrite=True)
    assert contents(output) == before
    assert set(tmp_path.iterdir()) == {source, output}


def test_a_companions_name_is_never_overwritten(tmp_path):
    source = plain_source(tmp_path / "source", **{UP + "_scale": torch.ones(3)})
    with pytest.raises(QuantkitError, match=f"already has {UP}_scale"):
        quantkit.quantize_checkpoint(source, tmp_path / "out")


def test_our_own_output_is_no_source(tmp_path):
    quantkit.quantize_checkpoint(plain_source(tmp_path / "source"), tmp_path / "out")
    with pytest.raises(QuantkitError, match="already quantized"):
        quantkit.quantize_checkpoint(tmp_path / "out", tmp_path / "again")


def test_nan_in_a_dense_tensor_is_copied_only_on_request(tmp_path):
    source = plain_source(tmp_path / "source", **{"embed.weight": torch.full((3, 3), torch.nan)})
    with pytest.raises(QuantkitError, match=r"embed\.weight holds NaN"):
        quantkit.quantize_checkpoint(source, tmp_path / "out")
    quantkit.quantize_checkpoint(source, tmp_path / "out", overrides={"embed": "dense"})
    assert read_all(tmp_path / "out")["embed.weight"].isnan().all()
