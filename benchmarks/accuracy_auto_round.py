"""Quantize a model with auto-round, for the comparison in docs/accuracy.md.

    pip install auto-round==0.16.1
    python benchmarks/accuracy_auto_round.py MODEL CALIBRATION.txt OUTPUT

It gets what `gptq` gets: symmetric int4 in groups of 64, and 32 windows of 512 tokens. OUTPUT
holds the dequantized weights as an ordinary checkpoint.
"""

import sys
import time
from pathlib import Path

from auto_round import AutoRound
from transformers import AutoModelForCausalLM, AutoTokenizer

WINDOWS, LENGTH = 32, 512


def main() -> None:
    name, text, output = sys.argv[1:]
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name)
    encoded = tokenizer(
        Path(text).read_text("utf-8"), add_special_tokens=False, return_tensors="pt"
    )
    windows = encoded["input_ids"][0, : WINDOWS * LENGTH].view(WINDOWS, 1, LENGTH)
    AutoRound(
        model,
        tokenizer,
        bits=4,
        group_size=64,
        sym=True,
        iters=50,
        batch_size=2,
        nsamples=WINDOWS,
        seqlen=LENGTH,
        dataset=list(windows),
        device_map="cpu",
    ).quantize()
    model.save_pretrained(output)
    tokenizer.save_pretrained(output)
    print(f"{time.process_time():.0f} CPU seconds")


if __name__ == "__main__":
    main()
