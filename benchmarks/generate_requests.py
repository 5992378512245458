"""Real use of one model: mixed requests, each way to decode, and drafts.

A stall is a request's time less its time when repeated.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial

import torch
from transformers import DynamicCache

import quantkit
from benchmarks.generate import NEW, PROMPT, pack, random_ids, seconds
from benchmarks.shapes import SHAPES, random_model
from benchmarks.timing import describe_machine

BATCHES = 1, 4, 2, 1, 8, 3, 1, 5, 2, 7, 1, 6, 4, 1, 2, 8
LENGTHS = 128, 20, 700, 6000, 45, 1500, 310, 90, 3000, 200, 2200, 33, 1000, 64, 4500, 400


class Sink:
    def put(self, tokens):
        tokens.tolist()

    def end(self):
        pass


WAYS = {
    "greedy": {},
    "greedy, with a streamer": dict(streamer=Sink()),
    "top-p sampling": dict(do_sample=True, top_p=0.9),
    "min-p, repetition penalty": dict(do_sample=True, min_p=0.05, repetition_penalty=1.1),
    "4 beams": dict(num_beams=4),
    "static cache": dict(cache_implementation="static"),
    "with a callback": dict(stopping_criteria=[lambda ids, scores: ids[:, 0] < 0]),
}


def show(label, figure):
    print(f"{label:48} {figure}", flush=True)


def request(model, batch, length, new, **options):
    """Each sequence but the first is padded on the left."""
    ids, tokens = random_ids(batch, length), torch.arange(length, device="cuda")
    mask = (tokens >= torch.arange(batch, device="cuda")[:, None] * length // 16).long()
    options = dict(attention_mask=mask, max_new_tokens=new, do_sample=False) | options
    return partial(model.generate, ids, pad_token_id=0, **options)


def warm_seconds(call, turns=3):
    call()
    return statistics.median(seconds(call) for _ in range(turns))


def stalls(model):
    calls = [request(model, *shape, 32) for shape in zip(BATCHES, LENGTHS, strict=True)]
    found = [seconds(call) - seconds(call) for call in calls]
    show("  each stall, s", " ".join(f"{stall:.2f}" for stall in found))
    show("  the longest after the first; all together", f"{max(found[1:]):.2f}; {sum(found):.1f}")


def ways(model):
    show("first token, ms", f"{1e3 * warm_seconds(request(model, 1, PROMPT, 1), 9):.1f}")
    for label, options in WAYS.items():
        rate = NEW / warm_seconds(request(model, 1, PROMPT, NEW, **options))
        show(f"model.generate, {label}, tokens/s", f"{rate:.0f}")


@torch.no_grad()
def draft_check(model):
    cache = DynamicCache(config=model.config)
    model(random_ids(1, PROMPT), past_key_values=cache)

    def steps(ids):
        for _ in range(30):
            model(ids, past_key_values=cache)
            cache.crop(-ids.shape[1])

    one, nine = (warm_seconds(partial(steps, random_ids(1, count))) for count in (1, 9))
    show("checking 8 drafted tokens, in single steps", f"{nine / one:.2f}")
    *_, step = model._quantkit.decoder.steps.values()
    show("the dry run of a reply, ms", f"{1e3 * warm_seconds(partial(step.repeats, model)):.1f}")


@torch.no_grad()
def lookup(model):
    """The table and the head are rewritten, so that each token is followed by a chosen one."""
    table, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    table.normal_(std=1000)
    prompt, successors = list(range(PROMPT)), torch.arange(len(table), device="cuda") + 1
    for label, after_the_prompt in (("repeats its prompt", 0), ("does not", PROMPT)):
        successors[PROMPT - 1] = after_the_prompt
        head.zero_().index_copy_(0, successors[:1024], table[:1024] / 50000)
        calls = [partial(quantkit.generate, model, prompt, NEW, draft=d) for d in (None, "lookup")]
        plain, drafted = (call().token_ids for call in calls)
        assert plain == drafted and (plain[:PROMPT] == prompt) == (after_the_prompt == 0)
        plain, drafted = map(warm_seconds, calls)
        show(f"lookup over plain, output that {label}", f"{plain / drafted:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="Llama-3-8B", choices=SHAPES)
    parser.add_argument("--parts", nargs="+", help="run these in this process, such as `ways`")
    options = parser.parse_args()
    if options.parts:
        model = pack(random_model(options.model))
        for part in options.parts:
            globals()[part](model)
        return
    print(describe_machine())
    command = [sys.executable, "-m", __spec__.name, "--model", options.model, "--parts", "stalls"]
    with tempfile.TemporaryDirectory() as cache:
        for label, more in (("nothing", []), ("kernels", ["ways", "draft_check", "lookup"])):
            print(f"Mixed requests, with {label} cached on disk", flush=True)
            subprocess.run(command + more, env=os.environ | {"QUANTKIT_CACHE": cache}, check=True)


if __name__ == "__main__":
    main()
