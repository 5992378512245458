"""Decoding speed and memory of a Llama-3-8B-shaped model with random weights, beside bf16."""

import gc
import tempfile
import time
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM, StaticCache

import quantkit
from benchmarks.timing import capture, describe_machine

PROMPT, NEW = 128, 256
CONFIG = LlamaConfig(
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=8192,
    eos_token_id=None,
)


@torch.no_grad()
def dense_rate(model, prompt):
    """transformers' own model and static cache, with the greedy step captured in a graph."""
    cache = StaticCache(CONFIG, PROMPT + NEW + 1)
    token = torch.tensor([prompt], device="cuda")
    token = model(token, past_key_values=cache).logits[:, -1:].argmax(-1)
    graph = capture([lambda: token.copy_(model(token, past_key_values=cache).logits.argmax(-1))])
    start = time.perf_counter()
    for _ in range(NEW - 2):
        graph.replay()
    torch.cuda.synchronize()
    return (NEW - 2) / (time.perf_counter() - start)


def write_checkpoint(folder, prompt):
    """Returns the rate of the dense model that it was made from."""
    with torch.device("cuda"):
        model = LlamaForCausalLM._from_config(CONFIG, dtype=torch.bfloat16).eval()
    rate = dense_rate(model, prompt)
    with tempfile.TemporaryDirectory() as source:
        model.save_pretrained(source)
        quantkit.quantize_checkpoint(source, folder)
    return rate


def measure(folder, prompt, dense, **options):
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    model = quantkit.load(folder, **options)
    quantkit.generate(model, prompt, 4)  # compiles the kernels
    result = quantkit.generate(model, prompt, NEW)
    size = sum(path.stat().st_size for path in folder.iterdir())
    cache = 2 * 32 * 8 * 128 * 2 * (PROMPT + NEW)
    peaks = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    allocated, reserved = ((peak - cache) / size for peak in peaks)
    print(
        f"{options}: {result.tokens_per_second:.0f} tokens/s, "
        f"{result.tokens_per_second / dense:.2f}x bf16; {NEW / result.seconds:.0f} tokens/s with "
        f"the prompt and the capture; besides the cache, peak memory is {allocated:.2f}x the "
        f"checkpoint's {size / 1e9:.2f} GB ({reserved:.2f}x reserved)",
        flush=True,
    )


def main():
    print(describe_machine())
    prompt = torch.randint(CONFIG.vocab_size, (PROMPT,)).tolist()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "int4")
        dense = write_checkpoint(folder, prompt)
        print(f"bf16 transformers in a CUDA graph: {dense:.0f} tokens/s", flush=True)
        for fuse in (True, False):
            measure(folder, prompt, dense, fuse=fuse)


if __name__ == "__main__":
    main()
