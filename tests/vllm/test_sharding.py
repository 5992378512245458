"""The plug-in's rules and layer calls, without vLLM."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import quantkit
from quantkit import QuantkitError
from quantkit.checkpoint.manifest import Entry, Packing, split_parts
from quantkit.checkpoint.tensor_file import TensorSpec
from quantkit.ops.moe.gate import Gate
from quantkit.runtime import launch
from quantkit.schemes import Scheme
from quantkit.vllm import sharding, weights
from quantkit.vllm.weights import Share

SCHEMES = ["int4-g64", "int4-g32-zp", "int4-pc-zp", "int8", "int5-g64-zp", "mxfp4", "nvfp4"]


def entry(name, scheme="int4", shape=(64, 256), role="linear", **more):
    scheme = scheme and Scheme.parse(scheme)
    packing = scheme and Packing(scheme, "rtn", scheme.scale_dtype(torch.bfloat16), **more)
    return Entry(name, TensorSpec(torch.bfloat16, shape), role, packing)


def by_name(*entries):
    return {entry.name: entry for entry in entries}


def packed(scheme, *shape):
    dense = torch.randn(shape, dtype=torch.bfloat16) / 8
    return quantkit.quantize(dense, scheme=scheme)


def test_a_joined_layer_is_found_by_its_parts_which_must_be_alike():
    entries = by_name(
        *(entry(f"l.0.a.{p}_proj.weight") for p in "qkv"), entry("l.0.x.weight", None)
    )
    assert sharding.find_linear(entries, "l.0.a.qkv_proj", {}).name == "l.0.a.q_proj.weight"
    assert sharding.find_linear(entries, "l.0.a.kv", {"kv": ["k_proj", "v_proj"]})
    assert sharding.find_linear(entries, "l.0.x", {}) is None
    for other in ("int8", None):
        entries |= by_name(entry("l.0.a.v_proj.weight", other))
        with pytest.raises(QuantkitError, match=r"--set 'l\.\*\.a\.v_proj\.weight=int4-g128'"):
            sharding.find_linear(entries, "l.0.a.qkv_proj", {})


def test_a_hybrids_layers_are_found_under_vllms_names():
    parts = "mamba.in_proj", "self_attn.o_proj", "a.up", "b.up"
    entries = by_name(*(entry(f"m.layers.{n}.{part}.weight") for n in (0, 1) for part in parts))
    for prefix in ("m.layers.1.mixer.in_proj", "m.3.mixer.in_proj"):
        assert sharding.find_linear(entries, prefix, {}).name == "m.layers.1.mamba.in_proj.weight"
    assert sharding.find_linear(entries, "m.layers.0.o_proj", {})
    assert sharding.find_linear(entries, "m.layers.0.c.up", {}) is None


def test_a_tied_head_and_a_nameless_embedding_find_their_table():
    entries = by_name(table := entry("embed.weight", role="embedding"))
    assert sharding.find_table(entries, "lm_head", (64, 256), is_head=True) == table
    entries |= by_name(entry("lm_head.weight", None, role="head"))
    assert sharding.find_table(entries, "", (64, 256), is_head=False) == table
    assert sharding.find_table(entries, "lm_head", (64, 256), is_head=True) is None


def test_experts_are_found_with_a_scheme_for_each_side():
    parts = dict(w1="int4", w3="int4", w2="int8")
    entries = by_name(
        *(entry(f"l.1.m.experts.0.{p}.weight", s, role="experts") for p, s in parts.items())
    )
    found = sharding.find_experts(entries, "l.1.m.experts")
    assert [side.packing.scheme.bits for side in found] == [4, 8]
    assert sharding.find_experts(entries, "l.10.m.experts") is None


@pytest.mark.parametrize(
    ("tensor", "inputs", "channels", "advice"),
    [
        (entry("w"), 64, 32, "--group-size 64"),
        (entry("w", "int4-g32"), 32, 32, "--set 'w=dense', or lower"),
        (entry("w", ordered=True), 128, 32, "activation order"),
        (entry("w"), 256, 6, "--set 'w=int8'"),
        (entry("w", "int8"), 256, 3, "--set 'w=dense'"),
    ],
)
def test_a_cut_through_a_line_or_a_group_is_refused_with_a_remedy(tensor, inputs, channels, advice):
    with pytest.raises(QuantkitError, match=advice):
        sharding.check_inputs(tensor, inputs)
        sharding.check_channels(tensor, [channels])


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(("axis", "shape"), [("output_dim", (32, 256)), ("input_dim", (64, 128))])
def test_cutting_as_the_parameters_say_gives_that_part_of_the_weight(scheme, axis, shape):
    whole, layer = packed(scheme, 64, 256), nn.Module()
    share = Share.create(layer, "weight", entry("w", scheme), shape, None)
    for suffix, data in split_parts(whole).items():
        param = layer.get_parameter(f"weight{suffix}")
        param.copy_(data.chunk(2, getattr(param, axis))[1] if hasattr(param, axis) else data)
    assert torch.equal(share.of(layer).dequantize(), whole.dequantize()[-shape[0] :, -shape[1] :])


def test_a_vocabulary_may_end_within_a_line():
    whole, layer = packed("int4-g32-zp", 101, 96), nn.Module()
    share = Share.create(layer, "weight", entry("w", "int4-g32-zp"), (64, 96), None)
    for suffix, data in split_parts(whole).items():
        weights.load_table(64, layer.get_parameter(f"weight{suffix}"), data)
    assert torch.equal(share.of(layer).dequantize(), F.pad(whole.dequantize()[64:], (0, 0, 0, 27)))


def expert_rank(scheme, projections, rank, ranks, device="cpu"):
    layer, count, width = nn.Module(), len(projections["w1"]), 128 // ranks
    gate_up = Share.create(layer, "w13", entry("w", scheme), (count, 2 * width, 64), None)
    down = Share.create(layer, "w2", entry("w", scheme), (count, 64, width), None)
    for shard, experts in projections.items():
        for number, weight in enumerate(experts):
            for suffix, data in split_parts(weight).items():
                param = layer.get_parameter(("w2" if shard == "w2" else "w13") + suffix)
                weights.load_expert(param, data, shard, number, rank)
    layer.to(device)
    experts = weights.Experts(gate_up.of(layer), down.of(layer), Gate("silu"))
    return lambda x, ids, gates, places=None: experts.run(x, weights.local_ids(ids, places), gates)


def mixture(scheme, device="cpu"):
    shapes = dict(w1=(128, 64), w3=(128, 64), w2=(64, 128))
    parts = {name: [packed(scheme, *shape) for _ in range(4)] for name, shape in shapes.items()}
    x, gates = torch.randn(5, 64).bfloat16(), torch.rand(5, 2)
    ids = torch.rand(5, 4).argsort()[:, :2].int()
    w1, w3, w2 = (torch.stack([w.dequantize().double() for w in ws])[ids] for ws in parts.values())
    column = x.double()[:, None, :, None]
    expected = ((w2 @ (F.silu(w1 @ column) * (w3 @ column)))[..., 0] * gates[..., None]).sum(1)
    return SimpleNamespace(parts=parts, inputs=[t.to(device) for t in (x, ids, gates)], y=expected)


def assert_near(actual, expected):
    assert (actual.cpu().double() - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_ranks_shares_of_experts_add_up(scheme):
    case = mixture(scheme)
    assert_near(sum(expert_rank(scheme, case.parts, r, 2)(*case.inputs) for r in (0, 1)), case.y)
    total = 0
    for first, places in ((0, [0, 1, -1, -1]), (2, [-1, -1, 0, 1])):
        mine = {name: experts[first : first + 2] for name, experts in case.parts.items()}
        total += expert_rank(scheme, mine, 0, 1)(*case.inputs, torch.tensor(places))
    assert_near(total, case.y)


@pytest.mark.filterwarnings("ignore:.*(float32 activations|one at a time)")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_layer_calls_compile_whole_and_replay_in_a_graph(device, dtype):
    case, whole, layer = mixture("int4-g64", device), packed("int4-g64", 64, 64), nn.Module()
    share = Share.create(layer, "weight", entry("w", "int4-g64"), (64, 64), None)
    layer.load_state_dict({f"weight{suffix}": data for suffix, data in split_parts(whole).items()})
    layer.to(device)
    experts = expert_rank("int4-g64", case.parts, 0, 1, device)
    case.inputs[0] = case.inputs[0].to(dtype)

    def step(x, ids, gates):
        table = share.of(layer)
        return quantkit.ops.linear(experts(x, ids, gates), table) + table.lookup(ids[:, 0].long())

    dense = whole.dequantize().double()
    expected = case.y @ dense.T + dense[case.inputs[1][:, 0].cpu()]
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    for tensor in case.inputs:
        torch._dynamo.mark_dynamic(tensor, 0)
    with torch.inference_mode():
        assert_near(compiled(*case.inputs), expected)
        if device == "cuda":
            blanks = [torch.zeros_like(tensor) for tensor in case.inputs]
            compiled(*blanks)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                y = compiled(*blanks)
            for blank, tensor in zip(blanks, case.inputs, strict=True):
                blank.copy_(tensor)
            graph.replay()
            assert_near(y, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("adapted", [False, True])
def test_no_request_compiles_after_the_warm_up(adapted, monkeypatch):
    def weight(*shape):
        return quantkit.quantize(torch.randn(shape, dtype=torch.bfloat16, device="cuda"), 4, 64)

    linear, most = weight(1536 + 256 * adapted, 1024), 700
    experts = weights.Experts(weight(8, 1024, 1024), weight(8, 1024, 512), Gate("silu"))
    weights.warm_up_linear(linear, torch.bfloat16, most)
    monkeypatch.setattr(weights, "_WARMED", set())
    weights.warm_up_experts(experts, torch.bfloat16, 2, most, adapted)
    loaded = launch.load_kernel.cache_info().currsize
    for m in range(1, most + 1):
        x, ids = linear.scales.new_ones(m, 1024), torch.randint(8, (m, 2), device="cuda").int()
        quantkit.ops.linear(x, linear)
        if adapted:
            experts.project_down(experts.gate(experts.project_up(x, ids)), ids, ids.float())
        else:
            experts.run(x, ids, ids.float())
    assert launch.load_kernel.cache_info().currsize == loaded > 10


def test_the_entry_point_imports_nothing_by_itself():
    code = "import sys, quantkit.vllm; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
