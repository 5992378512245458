import os

import pytest
import torch

import quantkit
from quantkit import QuantkitError
from quantkit.checkpoint.sources import pickles
from quantkit.checkpoint.sources.source import open_source
from tests.support import contents, saved_model


@pytest.fixture(params=[True, False], ids=["zip", "legacy"])
def save(request):
    return lambda value, path: torch.save(value, path, _use_new_zipfile_serialization=request.param)


def test_views_and_nested_state_read_as_torch_reads_them(tmp_path, save):
    base = torch.randn(6, 700).half()
    tensors = {
        "whole": torch.nn.Parameter(base),
        "offset": base[2:],
        "transposed": base.t(),
        "strided": base[:, ::2],
        "permuted": torch.randn(2, 3, 4).permute(2, 0, 1),
        "expanded": torch.arange(5).expand(3, 5),
        "scalar": torch.tensor(True),
    }
    save({"epoch": 3, "state_dict": tensors, "optimizer": {"m": base}}, tmp_path / "last.pth")
    found = open_source(tmp_path).tensors
    torch.testing.assert_close({k: t.whole() for k, t in found.items()}, tensors, rtol=0, atol=0)
    assert torch.equal(found["transposed"].read(7, 3, runs=9, stride=6), base.t()[1:10, 1:4])
    assert torch.equal(found["strided"].read(340, 30)[0], base[:, ::2].flatten()[340:370])


def test_a_bin_gives_the_bytes_that_safetensors_give(tmp_path, save):
    source = saved_model(tmp_path / "source", "gpt2")
    quantkit.quantize_checkpoint(source, tmp_path / "a")
    tensors = {name: tensor.whole() for name, tensor in open_source(source).tensors.items()}
    (source / "model.safetensors").unlink()
    save(tensors, source / "pytorch_model.bin")
    save(range(3), source / "training_args.bin")
    quantkit.quantize_checkpoint(source, tmp_path / "b")
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


def test_code_is_named_and_never_run(tmp_path, save):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    save({"w": torch.ones(2), "extra": Maker()}, tmp_path / "model.pt")
    with pytest.raises(QuantkitError, match=r"model\.pt wants to run the code posix\.mkdir"):
        open_source(tmp_path / "model.pt")
    assert not (tmp_path / "ran").exists()


def test_a_file_cut_anywhere_is_refused(tmp_path, save):
    save({"w": torch.ones(8, 8)}, path := tmp_path / "model.bin")
    data = path.read_bytes()
    for length in range(0, len(data), 13):
        path.write_bytes(data[:length])
        with pytest.raises(QuantkitError, match=r"model\.bin is truncated"):
            open_source(path)


def test_other_entries_are_named(tmp_path, save):
    weight = torch.randn(8, 64)
    saved = {"state_dict": {"a.weight": weight, "sizes": [weight]}, "head": {"w": weight}}
    save(saved, tmp_path / "last.ckpt")
    summary = quantkit.quantize_checkpoint(tmp_path / "last.ckpt", tmp_path / "out")
    assert [tensor.name for tensor in summary.tensors] == ["a.weight"]
    assert "left out: head, sizes" in summary.notes[0]


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
@pytest.mark.parametrize("zipped", [True, False])
def test_a_whole_pickle_that_torch_refuses_is_not_called_truncated(tmp_path, zipped):
    options = dict(pickle_protocol=4, _use_new_zipfile_serialization=zipped)
    torch.save({"w": torch.ones(2)}, tmp_path / "model.pt", **options)
    with pytest.raises(QuantkitError, match="torch cannot load safely"):
        open_source(tmp_path / "model.pt")


def test_the_limit_is_on_structure_not_on_data(tmp_path, save, monkeypatch):
    monkeypatch.setattr(pickles, "MAX_PICKLE_BYTES", 2000)
    save({"w": torch.ones(5000)}, path := tmp_path / "model.pt")
    assert open_source(path).tensors["w"].whole().sum() == 5000
    save({"w": torch.ones(2), "log": "x" * 5000}, path)
    with pytest.raises(QuantkitError, match="over the limit of 2,000"):
        open_source(path)
