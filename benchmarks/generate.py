"""Whole models of real shapes with random weights: int4 in groups of 128, with a dense head.

GPT-OSS is packed as it is published: experts in mxfp4, and all else dense.
Beside each figure are the bf16 model through the same fast path, and through plain transformers.
"""

import argparse
import gc
import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch
from transformers import StoppingCriteria

import quantkit
from benchmarks.shapes import SHAPES, random_model
from benchmarks.timing import describe_machine
from quantkit.decoding import fast_path
from quantkit.nn.experts import PackedExperts
from quantkit.nn.layers import PackedLayer

PROMPT, NEW, CONTEXT, PREFILL = 128, 256, 8192, 4096
PLAIN_NEW = 24  # plain transformers is too slow for more, and its rate leaves the prompt out
PUBLISHED = {"gpt_oss": dict(scheme="mxfp4", overrides={"self_attn.*": "dense"})}
READ_BYTES_PER_SECOND = 3140e9  # an H100's, as benchmarks.matmul measures it


def seconds(call):
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def random_ids(batch, length):
    return torch.randint(3, 30000, (batch, length), device="cuda")


def steady_rate(model, length):
    prompt = random_ids(1, length)[0].tolist()
    quantkit.generate(model, prompt, 4)
    return quantkit.generate(model, prompt, NEW).tokens_per_second


def generate_rate(model, batch):
    """Plain `model.generate`, with the prompt's time."""
    ids = random_ids(batch, PROMPT)
    options = dict(attention_mask=torch.ones_like(ids), do_sample=False)
    model.generate(ids, max_new_tokens=4, **options)
    return batch * NEW / seconds(lambda: model.generate(ids, max_new_tokens=NEW, **options))


def plain_rate(model, batch, length):
    class Clock(StoppingCriteria):
        def __call__(self, ids, scores):
            torch.cuda.synchronize()
            times.append(time.perf_counter())
            return torch.zeros_like(ids[:, 0], dtype=torch.bool)

    times, ids = [], random_ids(batch, length)
    options = dict(attention_mask=torch.ones_like(ids), do_sample=False)
    model.generate(ids, max_new_tokens=PLAIN_NEW, stopping_criteria=[Clock()], **options)
    return batch * (len(times) - 4) / (times[-1] - times[3])


@torch.no_grad()
def prefill_ms(model):
    ids = random_ids(1, PREFILL)
    times = [seconds(lambda: model(ids, logits_to_keep=1)) for _ in range(5)]
    return 1e3 * statistics.median(times[2:])


def pack(model):
    """A block at a time, since a large model and its packed copy do not fit together."""
    lists = (m for m in model.modules() if isinstance(m, torch.nn.ModuleList))
    for block in max(lists, key=len):
        quantkit.quantize_model(block, **PUBLISHED.get(model.config.model_type, {}))
    fast_path.install(model)
    return model


def limit(model):
    """The rate at which the GPU could read the weights that one token needs."""
    table, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    total = sum(p.nbytes for p in model.parameters()) - (0 if head is table else table.nbytes)
    for stack in (m for m in model.modules() if isinstance(m, PackedExperts)):
        unread = 1 - model.config.num_experts_per_tok / stack.shape[0]
        total -= unread * sum(p.nbytes for p in stack.parameters())
    return READ_BYTES_PER_SECOND / total


def measure(name, batch, baselines):
    def show(label, *figures):
        print(f"{name:14} {label:20}", *(f"{figure:11.0f}" for figure in figures), flush=True)

    def fast(model):
        rates = steady_rate(model, PROMPT), steady_rate(model, CONTEXT), generate_rate(model, 1)
        return *rates, generate_rate(model, batch) if batch else torch.nan, prefill_ms(model)

    model = random_model(name)
    if baselines:
        short, long = plain_rate(model, 1, PROMPT), plain_rate(model, 1, CONTEXT)
        wide = plain_rate(model, batch, PROMPT) if batch else torch.nan
        show("bf16, transformers", short, long, short, wide, prefill_ms(model))
        fast_path.install(model)
        show("bf16, same path", *fast(model))
    show("packed", *fast(pack(model)), limit(model))
    for layer in (m for m in model.modules() if isinstance(m, PackedLayer)):
        layer.compute = "fp8"  # as `load` sets it
    show("packed, fp8 prefill", *[torch.nan] * 4, prefill_ms(model))


def first_calls(name):
    """Each in a process of its own, first with an empty kernel cache."""
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-m", "benchmarks.generate", "--models", name, "--only-first"]
        for label in ("an empty cache", "a later process"):
            found = subprocess.check_output(command, env=os.environ | {"QUANTKIT_CACHE": cache})
            print(f"{name:14} first call, {label}: {float(found):.1f} s", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(SHAPES)[:6], choices=SHAPES)
    parser.add_argument("--batch", type=int, default=32, help="0 leaves that column out")
    parser.add_argument("--no-baselines", action="store_true")
    parser.add_argument("--first-calls", action="store_true", help="time those instead")
    parser.add_argument("--only-first", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.only_first:
        model, ids = pack(random_model(options.models[0])), random_ids(1, PROMPT)
        print(seconds(lambda: model.generate(ids, max_new_tokens=4, do_sample=False)))
        return
    columns = "tokens/s", "at 8k", ".generate", f"batch {options.batch}", "prefill ms", "limit"
    print(f"{describe_machine():35}", *(f"{column:>11}" for column in columns))
    for name in options.models:
        if options.first_calls:
            first_calls(name)
        else:
            measure(name, options.batch, not options.no_baselines)
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
