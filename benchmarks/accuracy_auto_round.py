"""Quantize a model with auto-round, for the comparison in docs/accuracy.md.

    pip install auto-round==0.16.1
    python benchmarks/accuracy_auto_round.py MODEL CALIBRATION.txt TEST.txt

It gets symmetric int4 in groups of 64, the first 32 windows of 512 tokens, and its default 200
iterations, on batches of 2 where its default is 8. It is scored as `verify --text` scores.
"""

import sys
import time
from pathlib import Path

import torch
from auto_round import AutoRound
from transformers import AutoModelForCausalLM, AutoTokenizer

WINDOWS, LENGTH = 32, 512


def read_windows(tokenizer, path, count):
    text = Path(path).read_text("utf-8")
    ids = tokenizer(text, add_special_tokens=False, return_tensors="pt")["input_ids"]
    return ids[0, : count * LENGTH].view(count, 1, LENGTH)


@torch.no_grad()
def score(original, model, windows):
    rows = []
    for window in windows:
        p, q = (m.float()(window).logits[0, :-1].log_softmax(-1) for m in (original, model))
        per_token = (p.exp() * (p - q)).sum(-1), -q.gather(1, window[0, 1:, None])
        rows.append([x.float().mean() for x in (*per_token, p.argmax(-1) == q.argmax(-1))])
    kl, loss, top1 = torch.tensor(rows).mean(0)
    return f"KL {kl:.3f}, perplexity {loss.exp():.2f}, same top token {top1:.1%}"


def main():
    name, calibration, test = sys.argv[1:]
    start = time.perf_counter()
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name)
    AutoRound(
        model,
        tokenizer,
        bits=4,
        group_size=64,
        sym=True,
        batch_size=2,
        nsamples=WINDOWS,
        seqlen=LENGTH,
        dataset=list(read_windows(tokenizer, calibration, WINDOWS)),
        device_map="cpu",
    ).quantize()
    print(f"{time.perf_counter() - start:.0f} s")
    original = AutoModelForCausalLM.from_pretrained(name)
    print(score(original, model.eval(), read_windows(tokenizer, test, 16)))


if __name__ == "__main__":
    main()
