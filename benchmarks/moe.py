"""One layer of a mixture of experts, beside Humming's grouped kernels and torch's bf16 grouped_mm.

Ours is the whole `ops.moe`. Each peer gets its sorted routing tables for free, and our kernels for
the activation and the weighted sum.
"""

import argparse
import functools
import itertools
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from copy import deepcopy

import torch
import torch.nn.functional as F

import quantkit
from benchmarks.timing import copies_to_rotate, describe_machine, race, relative_error
from quantkit import ops
from quantkit.formats.foreign import pack_words
from quantkit.ops.moe.cuda import combine

# experts, chosen for each token, hidden, intermediate, group size
MODELS = {
    "Qwen3-30B-A3B": (128, 8, 2048, 768, 128),
    "Mixtral-8x7B": (8, 2, 4096, 14336, 128),
    "GPT-OSS-20B": (32, 4, 2880, 2880, 64),
}
TOKENS = 1, 8, 64, 512, 4096


def random_stacks(model):
    experts, _, hidden, inner, group = MODELS[model]
    shapes = (experts, 2 * inner, hidden), (experts, hidden, inner)
    dense = (torch.randn(s, device="cuda", dtype=torch.bfloat16).div_(s[2] ** 0.5) for s in shapes)
    return [quantkit.quantize(w, 4, group) for w in dense]


def random_routing(model, tokens, skewed=False):
    """If skewed, every other token chooses expert 0."""
    scores = torch.rand(tokens, MODELS[model][0], device="cuda")
    scores[::2, 0] += skewed
    top = scores.topk(MODELS[model][1])
    return top.indices, top.values.softmax(-1).bfloat16()


# A contender holds one copy of the weights. Given x and a routing, it returns {variant: call}.


def ours(stacks):
    own = deepcopy(stacks)
    return lambda x, ids, shares: {"": lambda: ops.moe(x, *own, ids, shares)}


def _sorted_call(x, ids, shares, experts, first, second):
    pairs = ids.flatten().argsort(stable=True)
    tokens, places = pairs // ids.shape[1], pairs.argsort().int()

    def call():
        h = ops.gated(*first(x.index_select(0, tokens)).chunk(2, -1))
        return combine(second(h), ids, experts, places.data_ptr(), shares)

    return call


def grouped_mm(stacks):
    dense, experts = [ops.dequantize(w).mT for w in stacks], stacks[0].shape[0]

    def prepare(x, ids, shares):
        ends = ids.flatten().bincount(minlength=experts).cumsum(0).int()
        layers = (functools.partial(F.grouped_mm, mat_b=w, offs=ends) for w in dense)
        return {"": _sorted_call(x, ids, shares, experts, *layers)}

    return prepare


def humming(stacks, modes=("indexed", "grouped_contiguous")):
    from humming.layer import HummingLayer
    from humming.testing.data import generate_moe_tensors
    from humming.tune import get_heuristics_config

    layers, experts = [], stacks[0].shape[0]
    for w in stacks:
        config = {"dtype": "int4", "group_size": w.scheme.group_size}
        padding = dict(pad_n_to_multiple=256, pad_k_to_multiple=128)
        with torch.device("cuda"):
            layer = HummingLayer(
                *w.shape[1:], config, num_experts=experts, torch_dtype=w.dtype, **padding
            )
        layer.load_from_tensors({"weight": pack_words(w.codes(), 4), "weight_scale": w.scales})
        layer.transform()
        layers.append(layer)

    def bind(layer, ids, mode):
        tuning = get_heuristics_config(layer.humming_config, ids.numel(), gemm_type=mode)
        tables = generate_moe_tensors(ids, experts, mode, tuning["block_shape"][0])[1:]
        names = "expert_layout", "sorted_ids", "expert_ids", "num_tokens_padded"
        configs = dict(
            compute_config=json.dumps({"gemm_type": mode}), tuning_config=json.dumps(tuning)
        )
        return functools.partial(layer, **dict(zip(names, tables, strict=True)), **configs)

    def variant(x, ids, shares, mode):
        first, second = (bind(layer, ids, mode) for layer in layers)
        if mode != "indexed":
            return _sorted_call(x, ids, shares, experts, first, second)

        def call():
            h = ops.gated(*first(x, top_k=ids.shape[1]).chunk(2, -1))
            return combine(second(h), ids, experts, 0, shares)

        return call

    return lambda *inputs: {mode: variant(*inputs, mode) for mode in modes}


CONTENDERS = {"quantkit": ours, "humming": humming, "grouped_mm": grouped_mm}


def random_tokens(model, tokens):
    return torch.randn(tokens, MODELS[model][2], device="cuda", dtype=torch.bfloat16)


def compile_in_worker(name, model, tokens):
    """The disk caches then serve the timed process."""
    x = random_tokens(model, tokens)
    for call in CONTENDERS[name](random_stacks(model))(x, *random_routing(model, tokens)).values():
        call()
    torch.cuda.empty_cache()


def measure(model, names, counts):
    stacks = random_stacks(model)
    copies = copies_to_rotate(sum(w.qweight.nbytes for w in stacks))
    held = {name: [CONTENDERS[name](stacks) for _ in range(copies)] for name in names}
    for skewed, tokens in itertools.product((False, True), counts):
        x, calls = random_tokens(model, tokens), {}
        # So many routings that the experts which they read are far more than L2 holds.
        routings = [random_routing(model, tokens, skewed) for _ in range(max(32 // tokens, 4))]
        for name, (number, routing) in itertools.product(names, enumerate(routings)):
            for variant, call in held[name][number % copies](x, *routing).items():
                calls.setdefault((name, variant), []).append(call)
        expected = ops.moe(x, *stacks, *routings[0])
        for key, listed in calls.items():
            assert relative_error(listed[0](), expected) < 0.02, key
        times = race(calls, rounds=5)
        best = {name: min(t for key, t in times.items() if key[0] == name) for name in names}
        cells = "  ".join(f"{name} {time:7.1f}" for name, time in best.items())
        print(
            f"{model:14} {'skewed' if skewed else 'even':6} {tokens:5} tokens, µs:  {cells}",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS)
    parser.add_argument("--peers", nargs="*", default=["humming", "grouped_mm"], choices=CONTENDERS)
    options = parser.parse_args()
    print(describe_machine())
    names = ["quantkit", *options.peers]
    jobs = itertools.product(
        [n for n in names if n != "grouped_mm"], options.models, options.tokens
    )
    with ProcessPoolExecutor(8, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(compile_in_worker, *zip(*jobs, strict=True)))
    for model in options.models:
        measure(model, names, options.tokens)


if __name__ == "__main__":
    main()
