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


def random_model():
    with torch.device("cuda"):
        return LlamaForCausalLM._from_config(CONFIG, dtype=torch.bfloat16).eval()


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


def write_checkpoint(folder):
    with tempfile.TemporaryDirectory() as source:
        random_model().save_pretrained(source)
        quantkit.quantize_checkpoint(source, folder)


def measure(folder, prompt, **options):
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
        f"{options}: {result.tokens_per_second:.0f} tokens/s, {NEW / result.seconds:.0f} with "
        f"the prompt and the capture; besides the cache, peak memory is {allocated:.2f}x the "
        f"checkpoint's {size / 1e9:.2f} GB ({reserved:.2f}x reserved)",
        flush=True,
    )
    return result.tokens_per_second


def main():
    print(describe_machine())
    prompt = torch.randint(CONFIG.vocab_size, (PROMPT,)).tolist()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "int4")
        write_checkpoint(folder)
        fused = measure(folder, prompt)
        dense = dense_rate(random_model(), prompt)
        print(
            f"bf16 transformers in a CUDA graph: {dense:.0f} tokens/s; ours is {fused / dense:.2f}x"
        )
        measure(folder, prompt, fuse=False)


if __name__ == "__main__":
    main()
