import itertools
import threading

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from quantkit import QuantizedWeight, ops, quantize
from quantkit.errors import QuantkitError
from quantkit.ops.linear import cuda, tiles
from quantkit.ops.linear.op import gated_linear
from quantkit.runtime.gpu import Gpu, describe
from quantkit.schemes import GROUP_SIZES

SCHEMES = list(itertools.product((4, 8), GROUP_SIZES, (False, True)))
ACTIVATIONS = {
    None: lambda z: z,
    "relu": lambda z: z.clamp(min=0),
    "gelu": lambda z: z * torch.special.ndtr(z),
    "gelu_tanh": lambda z: F.gelu(z, approximate="tanh"),
    "silu": lambda z: z * z.sigmoid(),
}
pytestmark = pytest.mark.filterwarnings("ignore:quantkit")
BATCHES = [1, 16, 70]  # each takes another kernel


def make_weight(n, k, device, dtype=torch.bfloat16, bits=4, group_size=None, zero_point=False):
    """Channels and groups differ in size, so a scale in the wrong place shows."""
    source = (torch.randn(n, k) + 0.3) * 2 ** (2 * torch.rand(n, 1)) / k**0.5
    source *= (2 ** (2 * torch.rand(n, k // 32 + 1))).repeat_interleave(32, 1)[:, :k] / 4
    return quantize(source.to(device, dtype), bits, group_size, zero_point=zero_point)


def assert_matches_float64(y, x, w, bias=None, activation=None):
    dense = w.dequantize(torch.float32).double()
    linear = F.linear(x.double(), dense, None if bias is None else bias.double())
    # Rounding a weight errs by eps / 2 at most, and those errors add like noise.
    noise = F.linear(x.double() ** 2, dense**2).sqrt()
    eps = max(torch.finfo(x.dtype).eps, 1e-5)
    assert (y.dtype, y.shape) == (x.dtype, linear.shape)
    assert (
        (y - ACTIVATIONS[activation](linear)).abs() <= eps * (2 * noise + 1.5 * linear.abs())
    ).all()


@pytest.fixture(
    params=["cpu", *(pytest.param(c, marks=pytest.mark.gpu) for c in ("cuda", "sm_89"))]
)
def any_gpu(request, monkeypatch):
    """A device. For `sm_89`, tiles are chosen as if the GPU were such a GPU."""
    if request.param == "sm_89":
        gpu = Gpu(89, describe(0).multiprocessors, 99 << 10)
        monkeypatch.setattr(cuda, "describe", lambda index: gpu)
    cuda._plan.cache_clear()
    yield "cpu" if request.param == "cpu" else "cuda"
    cuda._plan.cache_clear()


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_scheme(scheme, dtype, any_gpu):
    w = make_weight(200, 1088, any_gpu, dtype, *scheme)
    for m in (1, 7, 15, 50):
        x = torch.randn(m, 1088, device=any_gpu, dtype=dtype)
        assert_matches_float64(ops.linear(x, w), x, w)


@pytest.mark.parametrize("group_size", GROUP_SIZES)
def test_every_remainder_of_k_on_the_cpu(group_size):
    for k in range(8, 300, 24):
        w, x = make_weight(5, k, "cpu", group_size=group_size), torch.randn(1, k).bfloat16()
        assert_matches_float64(ops.linear(x, w), x, w)


@pytest.mark.parametrize("shape", [(1, 1), (3, 40), (131, 203), (1536, 576), (130, 4104)], ids=str)
@pytest.mark.parametrize("scheme", [(4, 128, True), (8, -1, False)], ids=str)
def test_odd_shapes_at_every_batch_size(shape, scheme, any_gpu):
    w = make_weight(*shape, any_gpu, torch.bfloat16, *scheme)
    bias = torch.randn(shape[0], device=any_gpu, dtype=torch.bfloat16)
    for m in (1, 2, 3, 8, 9, 16, 17, 33, 100, 257, 1100):
        x = torch.randn(m, shape[1], device=any_gpu, dtype=torch.bfloat16)
        assert_matches_float64(ops.linear(x, w, bias), x, w, bias)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(6144, 4096), (28672, 1024), (2048, 8192)], ids=str)
@pytest.mark.parametrize("bits", [4, 8])
def test_large_layers_give_the_same_bits_every_time(shape, bits):
    w = make_weight(*shape, "cuda", bits=bits)
    for m in (1, 5, 16, 40, 64, 100, 256, 500, 3000):
        x = torch.randn(m, shape[1], device="cuda", dtype=torch.bfloat16)
        first, *others = (ops.linear(x, w) for _ in range(8))
        assert_matches_float64(first, x, w)
        assert all(torch.equal(first, other) for other in others)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", tiles.TOKEN_WIDTHS)
@pytest.mark.parametrize("parts", [(1, 1), (2, 1), (1, 2), (2, 4)], ids=str)
def test_every_width_of_a_hopper_tile_and_every_way_to_share_k(tokens, parts, monkeypatch):
    """The GPU seems to have four multiprocessors, so that a block walks over several tiles."""
    if describe(0).capability != 90:
        pytest.skip("needs a Hopper gpu")

    def choose(m, layer, gpu):
        offered = tiles._hopper_tiles(tokens, layer, gpu)
        fitting = (t for t in offered if (t.tokens, t.slices, t.split) == (tokens, *parts))
        return max(fitting, key=lambda t: t.channels)

    monkeypatch.setattr(cuda, "choose_tile", choose)
    monkeypatch.setattr(cuda, "describe", lambda i: describe(i)._replace(multiprocessors=4))
    monkeypatch.setattr(cuda, "_plan", cuda._plan.__wrapped__)
    w = make_weight(1002, 1480, "cuda", zero_point=True)
    for m in (tokens - 3, tokens, 3 * tokens - 1):
        x = torch.randn(m, 1480, device="cuda", dtype=torch.bfloat16)
        assert_matches_float64(ops.linear(x, w), x, w)


@pytest.mark.gpu
@pytest.mark.parametrize("tile", tiles.BATCH_TILES, ids=lambda tile: str(tile[:4]))
@pytest.mark.parametrize(
    ("scheme", "shape"), [("int4-g128", (768, 2048)), ("int8", (402, 1480)), ("int5", (402, 1480))]
)
def test_every_tile_of_other_gpus(tile, scheme, shape, monkeypatch):
    monkeypatch.setattr(cuda, "choose_tile", lambda m, layer, gpu: tiles.with_stages(tile, layer))
    monkeypatch.setattr(cuda, "_plan", cuda._plan.__wrapped__)
    w = quantize(make_weight(*shape, "cuda", bits=8).dequantize(), scheme=scheme)
    for m in (tile.tokens - 3, 3 * tile.tokens - 1):
        x = torch.randn(m, shape[1], device="cuda", dtype=torch.bfloat16)
        assert_matches_float64(ops.linear(x, w), x, w)


@pytest.mark.parametrize("activation", list(ACTIVATIONS))
def test_bias_and_activation(activation, device):
    w, bias = make_weight(96, 256, device), torch.randn(192, device=device).bfloat16()[::2]
    for m in BATCHES:
        x = torch.randn(m, 256, device=device, dtype=torch.bfloat16)
        assert_matches_float64(ops.linear(x, w, bias, activation), x, w, bias, activation)


@pytest.mark.parametrize("shape", [(1024, 256, 4), (202, 200, 4), (9000, 128, 4), (70, 256, 8)])
def test_gate_and_up_in_one(shape, device):
    w = make_weight(*shape[:2], device, torch.float16, shape[2])
    bias = torch.randn(shape[0], device=device).half()
    for m in (1, 3, 8, 20):
        x = torch.randn(m, shape[1], device=device).half()
        gate, up = F.linear(x.double(), w.dequantize().double(), bias.double()).chunk(2, -1)
        y = gated_linear(x, w, bias, "silu").double()
        torch.testing.assert_close(y, F.silu(gate) * up, atol=0.01, rtol=0.003)


@pytest.mark.parametrize("scheme", [(4, 64, False), (4, 64, True), (8, -1, True)], ids=str)
@pytest.mark.parametrize("size", [1e-15, 1e12])
def test_very_small_and_very_large_bfloat16_weights(scheme, size, device):
    source = (torch.randn(32, 128, device=device) * size).bfloat16()
    w = quantize(source, *scheme[:2], zero_point=scheme[2])
    for m in BATCHES:
        x = torch.randn(m, 128, device=device, dtype=torch.bfloat16)
        assert_matches_float64(ops.linear(x, w), x, w)


@pytest.mark.parametrize(
    "dtypes",
    list(itertools.permutations([torch.float16, torch.bfloat16, torch.float32], 2)),
    ids=str,
)
def test_scales_of_another_dtype_than_x(dtypes, device):
    for bits in (4, 8):
        w = make_weight(64, 320, device, dtypes[0], bits)
        for m in BATCHES:
            x = torch.randn(m, 320, device=device, dtype=dtypes[1])
            assert_matches_float64(ops.linear(x, w), x, w)


@pytest.mark.parametrize("m", BATCHES)
def test_strided_misaligned_and_empty_input(m, any_gpu):
    w = make_weight(64, 200, any_gpu)
    pool = torch.randn(2 * m + 200, 400, device=any_gpu, dtype=torch.bfloat16)
    views = [
        pool[:m, :200],
        pool[:m, 1:201],
        pool[:m, ::2],
        pool[:200, :m].t(),
        pool.flatten()[3 : 3 + 200 * m].view(m, 200),
        pool[0, :200].expand(m, 200),
        pool[: 2 * m, :200].unflatten(0, (2, m)).transpose(0, 1),
        pool[0, :200],
        pool[:0, :200].expand(3, 0, 200),
    ]
    for x in views:
        assert_matches_float64(ops.linear(x, w), x, w)


@pytest.mark.parametrize("m", BATCHES)
def test_a_nan_stays_in_its_row_and_none_is_read_past_a_row(m, any_gpu):
    w = make_weight(64, 200, any_gpu)
    x = torch.full((m + 1, 400), torch.nan, device=any_gpu, dtype=torch.bfloat16)[:m, :200]
    x.normal_()[-1, 199] = torch.nan
    y = ops.linear(x, w, activation="relu")
    assert y[-1].isnan().all()
    assert_matches_float64(y[:-1], x[:-1], w, activation="relu")


@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_match_the_dense_layer(activation, compiled, device):
    w = make_weight(40, 100, device, torch.float32)
    x, bias = (torch.randn(shape, device=device, requires_grad=True) for shape in [(2, 3, 100), 40])
    linear = (
        torch.compile(ops.linear, fullgraph=True, backend="aot_eager") if compiled else ops.linear
    )
    ours = torch.autograd.grad(linear(x, w, bias, activation).square().sum(), (x, bias))
    dense = ACTIVATIONS[activation](F.linear(x, w.dequantize(), bias))
    torch.testing.assert_close(
        ours, torch.autograd.grad(dense.square().sum(), (x, bias)), atol=1e-4, rtol=1e-4
    )


def test_it_compiles_as_one_graph_for_any_batch(device):
    w = make_weight(64, 256, device)
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(
        lambda x: ops.linear(x * 2, w, activation="relu"),
        fullgraph=True,
        dynamic=True,
        backend=backend,
    )
    for m in (3, 70):
        x = torch.randn(m, 256, device=device, dtype=torch.bfloat16)
        assert_matches_float64(compiled(x), x * 2, w, activation="relu")


def test_autocast_casts_as_for_a_dense_layer(device):
    w, x = make_weight(64, 128, device, torch.float32), torch.randn(2, 128, device=device)
    with torch.autocast(device, torch.bfloat16):
        y = ops.linear(x, w)
    assert_matches_float64(y, x.bfloat16(), w)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.ones(2, 65)}, r"x must be \[\.\.\., 64\]"),
        ({"x": torch.ones(2, 64, dtype=torch.int32)}, "torch.int32"),
        ({"x": torch.ones(2, 64, device="meta")}, "x is on meta and the weight on"),
        ({"bias": torch.ones(9)}, r"bias must be \[8\]"),
        ({"bias": torch.ones(8).half()}, "torch.float16"),
        ({"activation": "tanh"}, "not 'tanh'"),
        ({"w": torch.ones(8, 64)}, "expected a QuantizedWeight"),
    ],
)
def test_bad_arguments_are_named(change, message, device):
    good = {"x": torch.ones(2, 64).bfloat16(), "w": quantize(torch.ones(8, 64))}
    placed = {
        name: value if name == "activation" or value.device.type == "meta" else value.to(device)
        for name, value in (good | change).items()
    }
    with pytest.raises(QuantkitError, match=message):
        ops.linear(**placed)


@pytest.mark.gpu
@pytest.mark.parametrize("m", BATCHES)
def test_graphs_replay_side_by_side_on_their_own_streams(m):
    w, runs = make_weight(1024, 1024, "cuda"), []
    for _ in range(3):
        x = torch.zeros(m, 1024, device="cuda", dtype=torch.bfloat16)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):  # the first call, and so the compile, is inside a capture
            y = ops.linear(ops.linear(ops.linear(x, w), w), w)
        runs.append((torch.cuda.Stream(), graph, x.normal_(), y))
    torch.cuda.synchronize()
    for stream, graph, _, _ in runs * 20:
        with torch.cuda.stream(stream):
            graph.replay()
    torch.cuda.synchronize()
    for _, _, x, y in runs:
        for _ in range(3):
            x = ops.linear(x, w)
            torch.cuda.synchronize()
        assert torch.equal(y, x)


@pytest.mark.gpu
@pytest.mark.parametrize("m", BATCHES)
def test_a_weight_written_by_the_kernel_just_before(m):
    """The writer is our own kernel, which lets the next one start before it has written."""
    x = torch.randn(m, 4096, device="cuda", dtype=torch.bfloat16)
    w = make_weight(2048, 4096, "cuda")
    sources = [make_weight(1024, 2048, "cuda") for _ in range(2)]

    def run(source, pause):
        written = ops.dequantize(source).view(torch.int8).view_as(w.qweight)
        pause()
        return ops.linear(x, QuantizedWeight(written, w.scales, None, w.shape, w.scheme))

    expected = [run(source, torch.cuda.synchronize) for source in sources]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [run(source, lambda: None) for source in sources * 10]
    graph.replay()
    assert all(torch.equal(y, expected[i % 2]) for i, y in enumerate(results))


@pytest.mark.gpu
def test_a_new_thread_on_the_last_device():
    device = f"cuda:{torch.cuda.device_count() - 1}"
    w, x = make_weight(64, 128, device), torch.randn(70, 128, device=device).bfloat16()
    results = [ops.linear(x, w).clone()]
    thread = threading.Thread(target=lambda: results.append(ops.linear(x, w)))
    thread.start()
    thread.join()
    assert torch.equal(*results)


def test_a_weight_without_data_is_refused_under_a_dispatch_mode():
    w = make_weight(8, 64, "cpu").to("meta")
    with FlopCounterMode(display=False), pytest.raises(QuantkitError, match="weight on meta"):
        ops.linear(torch.ones(1, 64).bfloat16(), w)
