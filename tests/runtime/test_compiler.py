import random

import pytest
import torch

from quantkit.methods import in_order
from quantkit.ops import decode_attention, elementwise, norm, pick_token, scan
from quantkit.ops.dequantize import kernel_spec as dequantize_spec
from quantkit.ops.linear import fp8
from quantkit.ops.linear.kernels import HopperTile, Layer
from quantkit.ops.linear.tiles import TOKEN_WIDTHS, choose_tile, fp8_tiles
from quantkit.ops.moe.cuda import kernel_spec as moe_spec
from quantkit.ops.moe.tiles import choose_tiles
from quantkit.ops.packed import weight_type
from quantkit.ops.ragged_embed import kernel_spec as ragged_embed_spec
from quantkit.ops.rotary import kernel_spec as rotary_spec
from quantkit.runtime import compiler
from quantkit.runtime.gpu import Gpu
from quantkit.schemes import FORMATS, Scheme

pytest.importorskip("cuda.bindings", reason="NVRTC comes with the `test` extra on Linux")

GPUS = [
    Gpu(80, 108, 163 << 10),
    Gpu(89, 128, 99 << 10),
    Gpu(90, 132, 227 << 10),
    Gpu(100, 148, 227 << 10),
    Gpu(120, 170, 99 << 10),
]
LAYERS = [
    Layer(4096, 4096, Scheme.of(4, 128), torch.bfloat16, torch.bfloat16),
    Layer(1001, 203, Scheme.of(8, 32, True), torch.float16, torch.float32, "gelu"),
]
SMALL = dequantize_spec(torch.float16, weight_type(Scheme.of(4, 64), torch.float16, 8, 64))


def kernel_specs(gpu):
    for layer in LAYERS:
        weight = weight_type(layer.scheme, layer.scale_dtype, layer.n, layer.k)
        yield dequantize_spec(layer.scale_dtype, weight)
        for m in (1, 8, 16, 64, 4096):
            if tile := choose_tile(m, layer, gpu):
                yield tile.spec(layer)
    half, index = torch.bfloat16, torch.int64
    yield choose_tile(1, layer, gpu).spec(layer._replace(gate="halves"))
    for pairs, gate in ((2, "interleaved"), (4096, "halves")):
        routed = LAYERS[0]._replace(activation="silu", gate=gate, routed=True)
        yield choose_tiles(pairs, 8, (routed,), gpu)[0].spec(routed)
    yield moe_spec("sort_by_expert", index, 128)
    yield moe_spec("scatter_rows", 256, 8)
    yield moe_spec("combine_experts", half, index, half, 2048, 8, 8)
    yield pick_token.kernel_spec(half, 50257, 1)
    yield scan.kernel_spec(half, 48, 40, True, True)
    for queries, is_chain in ((1, False), (16, True)):
        shape = decode_attention.Shape(half, torch.bool, queries, 32, 8, 128, 128, is_chain)
        yield from decode_attention.kernel_specs(shape, gpu.multiprocessors, False)
    yield in_order.kernel_spec(layer.scheme)
    yield elementwise.kernel_spec(half, "gelu_tanh", 3072, 8, True, True)
    yield ragged_embed_spec(half, weight, "DenseTable<f16, 9>", index, index, layer.k, 1)
    yield norm.kernel_spec(half, torch.float32, 1024, 8, 64, *[True] * 6)
    yield rotary_spec(half, "Angles<int, f32>", 32, True, 8, 4, 2, 1)


@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: gpu.arch)
def test_every_kernel_family_compiles_without_a_gpu(gpu):
    for spec in set(kernel_specs(gpu)):
        binary, report = compiler.compile_kernel(spec.source, spec.instance, gpu.arch)
        assert binary.cubin.startswith(b"\x7fELF")
        assert spec.shared_bytes <= gpu.shared_bytes
        assert "warning" not in report
        assert "Performance Loss" not in report


@pytest.mark.parametrize("name", ["int3-zp", "int6", "nl4", "mxfp4", "nvfp4"])
def test_every_policy_compiles(name):
    layer, hopper = LAYERS[0]._replace(scheme=Scheme.parse(name)), GPUS[2]
    narrow = layer._replace(k=203, dtype=torch.float16)
    for spec, gpu in (
        (choose_tile(16, layer, hopper).spec(layer), hopper),
        (choose_tile(1, narrow, GPUS[0]).spec(narrow), GPUS[0]),
        (dequantize_spec(layer.dtype, weight_type(layer.scheme, layer.dtype, 8, 64)), GPUS[0]),
    ):
        _, report = compiler.compile_kernel(spec.source, spec.instance, gpu.arch)
        assert "warning" not in report and "Performance Loss" not in report


@pytest.mark.parametrize("tokens", TOKEN_WIDTHS)
def test_every_width_of_a_hopper_tile_compiles(tokens):
    spec = HopperTile(tokens, 128, 1, 2, 1, 4, 1).spec(LAYERS[0])
    _, report = compiler.compile_kernel(spec.source, spec.instance, "sm_90a")
    assert " 0 bytes spill stores" in report
    assert "Performance Loss" not in report


def test_the_fp8_kernels_compile():
    layer = LAYERS[0]._replace(fp8=True)
    tiles = [tile for tile in fp8_tiles(layer, GPUS[2]) if tile.split == 1]
    for spec in (fp8.kernel_spec(layer.dtype, 14336), *(tile.spec(layer) for tile in tiles)):
        _, report = compiler.compile_kernel(spec.source, spec.instance, "sm_90a")
        assert " 0 bytes spill stores" in report and "Performance Loss" not in report
        assert spec.shared_bytes <= GPUS[2].shared_bytes


@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: gpu.arch)
def test_any_shape_gets_a_tile_that_fits_the_gpu(gpu):
    draw = random.Random(0)
    for _ in range(500):
        m, n, k = (round(2 ** draw.uniform(0, top)) for top in (13, 17, 15))
        layer = Layer(n, k, Scheme.parse(draw.choice([*FORMATS])), torch.float16, torch.float16)
        if tile := choose_tile(m, layer, gpu):
            spec, (columns, _) = tile.spec(layer), tile.grid(m, layer, gpu)
            assert spec.shared_bytes <= gpu.shared_bytes
            assert spec.threads <= 1024
            assert columns > 0
            assert columns % spec.cluster == 0


@pytest.fixture
def compiles(monkeypatch, tmp_path):
    """The instances that were really compiled, with an empty cache."""
    seen, real = [], compiler.compile_kernel
    monkeypatch.setenv("QUANTKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(compiler, "compile_kernel", lambda *a: seen.append(a) or real(*a))
    return seen


def test_the_cache_serves_only_an_intact_entry_of_the_same_source(compiles, tmp_path, monkeypatch):
    def fetch(arch="sm_80"):
        return compiler.cached_binary(SMALL.source, SMALL.instance, arch)

    first = fetch()
    assert (fetch(), len(compiles)) == (first, 1)
    (entry,) = (tmp_path / "cache").iterdir()
    entry.write_bytes(entry.read_bytes()[:-100])
    assert (len(fetch().cubin), len(compiles)) == (len(first.cubin), 2)
    assert fetch("sm_89") != first
    edited = [(name, text + b"\n") for name, text in compiler._headers()]
    monkeypatch.setattr(compiler, "_headers", lambda: edited)
    fetch()
    assert len(compiles) == 4


def test_a_cache_that_cannot_be_written_is_reported(compiles, tmp_path):
    (tmp_path / "cache").write_text("a file in the folder's place")
    with pytest.warns(UserWarning, match="set QUANTKIT_CACHE"):
        assert compiler.cached_binary(SMALL.source, SMALL.instance, "sm_80").cubin


def test_a_failed_compile_shows_the_compilers_message():
    with pytest.raises(RuntimeError, match='"no_such_kernel" is undefined'):
        compiler.compile_kernel(SMALL.source, "no_such_kernel", "sm_80")
