"""Real models on the CPU, in int4 with groups of 128, beside their dense originals."""

import statistics
import tempfile
import time

import torch
from transformers import AutoModelForCausalLM

import quantkit

MODELS = {
    "openai-community/gpt2": torch.float32,
    "HuggingFaceTB/SmolLM2-360M-Instruct": torch.bfloat16,
}
NEW, PREFILL, TURNS = 32, 512, 9


def decode_seconds(model):
    """For each token of plain `model.generate`, after the first."""
    times, ids = [], torch.arange(100, 116)[None]

    def clock(ids, scores):
        times.append(time.perf_counter())
        return scores

    counts = dict(min_new_tokens=NEW, max_new_tokens=NEW, pad_token_id=0)
    model.generate(ids, do_sample=False, logits_processor=[clock], **counts)
    return (times[-1] - times[0]) / (NEW - 1)


@torch.no_grad()
def prefill_seconds(model):
    start = time.perf_counter()
    model(torch.arange(100, 100 + PREFILL)[None], logits_to_keep=1)
    return time.perf_counter() - start


def main():
    print(f"{torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}")
    for name, dtype in MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            quantkit.quantize_checkpoint(name, f"{folder}/out", method="rtn", device="cpu")
            packed = quantkit.load(f"{folder}/out", "cpu", dtype)
        models = packed, AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        print(f"{name}, the first {NEW} tokens: {NEW * decode_seconds(packed):.1f} s", flush=True)
        for label, measure in (("a token", decode_seconds), ("a prompt", prefill_seconds)):
            turns = [[measure(model) for model in models] for _ in range(TURNS)]
            ours, dense = map(statistics.median, zip(*turns, strict=True))
            print(f"{name}, {label}: {ours * 1e3:.0f} ms, {dense / ours:.2f}x dense", flush=True)


if __name__ == "__main__":
    main()
