import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import quantkit
from quantkit import QuantkitError
from quantkit.quantization import budget as module
from quantkit.quantization import streaming
from quantkit.quantization.budget import allocate, allocate_cautiously
from quantkit.quantization.options import parse_size
from tests.language import kl, language_model, write_text
from tests.support import contents


def fit(source, name, size, device="cpu", **options):
    write_text(text := source.with_name("text.txt"))
    output = source.with_name(name)
    summary = quantkit.quantize_checkpoint(
        source, output, target_size=size, calibration=text, device=device, **options
    )
    return output, {tensor.name: tensor.scheme for tensor in summary.tensors}


def on_disk(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def smallest(source, **options):
    with pytest.raises(QuantkitError, match="smallest possible size") as error:
        fit(source, "none", "1kB", **options)
    return int(re.search(r"size is (\d+) bytes", str(error.value))[1])


@pytest.mark.parametrize(("kind", "method"), [("Llama", "gptq"), ("Mixtral", "rtn")])
def test_the_whole_folder_fits_from_the_smallest_size_up(kind, method, tmp_path, device):
    source = language_model(tmp_path / "source", kind)
    least = smallest(source)
    with pytest.raises(QuantkitError, match="smallest possible size"):
        fit(source, "none", least - 1)
    sizes = []
    for budget in (least, least + 30_000):
        output, _ = fit(source, str(budget), budget, device, method=method)
        sizes.append(on_disk(output))
        assert sizes[-1] <= budget
        assert quantkit.verify(output, source, device="cpu").ok
    assert sizes[1] - sizes[0] > 25_000 and least - sizes[0] < 1500
    quantkit.load(output, device)


def test_bits_go_to_the_layer_that_matters(tmp_path, device):
    def mute_the_first_block(model):
        model.model.layers[0].self_attn.o_proj.weight *= 1e-3
        model.model.layers[0].mlp.down_proj.weight *= 1e-3

    source = language_model(tmp_path / "source", change=mute_the_first_block)
    size = smallest(source, bits=4) + 55_000
    output, schemes = fit(source, "out", size, device, bits=4)
    wide = [name for name, scheme in schemes.items() if scheme.startswith("int8")]
    assert sum(".layers.1." in name for name in wide) == 7 and len(wide) <= 8
    in_order = tmp_path / "in-order"
    quantkit.quantize_checkpoint(source, in_order, overrides={"*.0.*_proj": "int8"}, device="cpu")
    assert kl(source, output) < 0.1 * kl(source, in_order)
    _, free = fit(source, "free", size, device)
    for layer, formats in ((0, {"int3", "nl4-"}), (1, {"int6", "int8"})):
        assert {
            s[:4] for name, s in free.items() if re.search(rf"\.{layer}\..*proj", name)
        } <= formats


def test_joined_layers_get_one_scheme_and_set_is_obeyed(tmp_path):
    source = language_model(tmp_path / "source", num_hidden_layers=3)
    overrides = {"*.0.self_attn.k_proj": "int8-g32", "*.1.mlp.down_proj": "dense"}
    budget = smallest(source, overrides=overrides) + 40_000
    _, schemes = fit(source, "out", budget, overrides=overrides)
    assert schemes["model.layers.0.self_attn.k_proj.weight"] == "int8-g32"
    assert schemes["model.layers.1.mlp.down_proj.weight"] == "dense"
    for layer in range(3):
        for joined in (r"[qkv]_proj", r"(gate|up)_proj"):
            names = [name for name in schemes if re.search(rf"\.{layer}\..*{joined}", name)]
            assert len(names) > 1 and len({schemes[name] for name in names}) == 1


_OPTIONS = st.lists(st.tuples(st.integers(1, 30), st.floats(0, 9)), min_size=1, max_size=4)


@given(st.lists(_OPTIONS, max_size=5), st.integers(0, 60))
def test_an_allocation_fits_and_leaves_no_gain_that_would(units, spare):
    sizes, losses = ([[option[part] for option in unit] for unit in units] for part in (0, 1))
    budget = sum(map(min, sizes)) + spare
    chosen = [
        unit[place] for unit, place in zip(units, allocate(sizes, losses, budget), strict=True)
    ]
    left = budget - sum(size for size, _ in chosen)
    assert left >= 0
    for unit, (size, loss) in zip(units, chosen, strict=True):
        assert all(other >= loss for cost, other in unit if cost - size <= left)


def test_a_doubtful_trade_leaves_the_uniform_scheme_alone():
    sizes = [[1, 2, 3]] * 2
    assert allocate(sizes, doubtful := [[12, 10, 9], [20, 10, 7]], 4) == [0, 2]
    assert allocate_cautiously(sizes, doubtful, 4, 0) == [1, 1]
    assert allocate_cautiously(sizes, [[11, 10, 9], [20, 10, 2]], 4, 0) == [0, 2]


def test_sizes_as_people_write_them():
    written = ["4.5GB", " 4.5 gb", "4.5G", "900MiB", "1.1kB", "123", 123]
    assert list(map(parse_size, written)) == [4_500_000_000] * 3 + [900 << 20, 1100, 123, 123]
    for bad in ("4,5GB", "-1GB", "big", "", "4.5", "1e9"):
        with pytest.raises(QuantkitError, match=r"like 4\.5GB"):
            parse_size(bad)


def test_tables_are_packed_only_where_the_bytes_are_needed(tmp_path):
    source = language_model(tmp_path / "source", "GPTNeoX")
    tables = "gpt_neox.embed_in.weight", "embed_out.weight"
    tight, roomy = (
        fit(source, name, size, method="rtn")[1]
        for name, size in (("tight", smallest(source) + 120_000), ("roomy", "1GB"))
    )
    assert [tight[name][:4] for name in tables] == ["int8"] * 2
    assert [roomy[name] for name in tables] == ["dense"] * 2


@pytest.mark.parametrize("kind", ["Llama", "GPTNeoX"])
@pytest.mark.parametrize("spare", [0, 90_000])
def test_the_prediction_is_near_the_loss(kind, spare, tmp_path, device):
    source, output = language_model(tmp_path / "source", kind), tmp_path / "out"
    size = smallest(source) + spare
    write_text(text := tmp_path / "long.txt", 128 * 32)
    options = dict(method="rtn", calibration=text, device=device)
    summary = quantkit.quantize_checkpoint(source, output, target_size=size, **options)
    predicted = float(re.search(r"predicts a KL of (\S+)\.", " ".join(summary.notes))[1])
    assert 1 / 1.5 < predicted / kl(source, output) < 1.5


def test_a_budget_in_bits(tmp_path):
    source = language_model(tmp_path / "source")
    losses = []
    for name, bits, formats in (("any", {}, "int5 int6"), ("two", {"bits": 4}, "int4 int8")):
        output, schemes = fit(source, name, None, target_bits=8, method="rtn", **bits)
        assert 7.8 < quantkit.inspect(output).bits_per_weight <= 8
        assert {scheme[:4] for scheme in schemes.values()} == {*formats.split(), "dens"}
        assert ("--bits 4" in (output / "README.md").read_text()) == bool(bits)
        losses.append(kl(source, output))
    assert losses[0] < 0.6 * losses[1]
    for size, bits, message in ((None, 4, "fewest possible are 4.2"), ("1GB", 5, "not both")):
        with pytest.raises(QuantkitError, match=message):
            fit(source, "none", size, target_bits=bits)


def test_a_stopped_run_does_not_measure_again(tmp_path, monkeypatch):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    source = language_model(tmp_path / "source")
    clean = contents(fit(source, "clean", "150kB", method="rtn")[0])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(streaming, "write_entries", interrupt)
        fit(source, "out", "150kB", method="rtn")
    monkeypatch.setattr(module, "measure_harm", None)
    assert contents(fit(source, "out", "150kB", method="rtn")[0]) == clean
