"""Time and peak memory of calibration on blocks of a large model's shape, with random weights.

    python -m benchmarks.gptq llama-3-8b        # on a GPU; 10 GB of disk
    python -m benchmarks.gptq qwen3-30b-a3b --method gptq
    python -m benchmarks.gptq tiny              # the same steps on a CPU, to try the script

It quantizes from disk to disk, with the real vocabulary and the default amount of text. A run of
one block and one of several tell the time for each block from the time that is spent once. `rtn`
runs beside them, and the result is verified. Nothing is downloaded.
"""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    LlamaConfig,
    PreTrainedTokenizerFast,
    Qwen3MoeConfig,
)

import quantkit

MODELS = {
    "llama-3-8b": LlamaConfig(
        vocab_size=128256, intermediate_size=14336, num_hidden_layers=32, num_key_value_heads=8
    ),
    "qwen3-30b-a3b": Qwen3MoeConfig(num_hidden_layers=48, head_dim=128),
    "tiny": LlamaConfig(
        vocab_size=512, hidden_size=64, intermediate_size=128, num_attention_heads=2
    ),
}


def write_model(folder: Path, name: str, blocks: int, device: str) -> Path:
    """With a tokenizer of bytes, which reads the built-in text."""
    config = type(MODELS[name])(**MODELS[name].to_dict() | {"num_hidden_layers": blocks})
    with torch.device(device):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    letters = Tokenizer(models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    letters.pre_tokenizer = pre_tokenizers.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(folder)
    return folder


def timed(source: Path, method: str, device: str) -> tuple[float, quantkit.Summary]:
    if device == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    output = source.with_name(f"{source.name}-{method}")
    summary = quantkit.quantize_checkpoint(source, output, 4, 64, method, device=device)
    return time.perf_counter() - start, summary


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--method", default="auto")
    parser.add_argument("--blocks", type=int, default=3)
    args = parser.parse_args()
    device = "cpu" if args.model == "tiny" else "cuda"
    print(torch.cuda.get_device_name() if device == "cuda" else "CPU", flush=True)
    torch.manual_seed(0)
    with TemporaryDirectory() as name:
        folder, seconds = Path(name), []
        timed(write_model(folder / "warm", "tiny", 1, device), args.method, device)
        for blocks in (1, args.blocks):
            source = write_model(folder / str(blocks), args.model, blocks, device)
            took, summary = timed(source, args.method, device)
            seconds.append(took)
            print(f"{blocks} blocks in {took:.1f} s", *summary.notes, flush=True)
        each, count = (seconds[1] - seconds[0]) / (blocks - 1), MODELS[args.model].num_hidden_layers
        print(
            f"{each:.1f} s for each block, so {(seconds[0] + each * (count - 1)) / 60:.1f} minutes "
            f"for {count}; {torch.cuda.max_memory_reserved() / 2**30:.1f} GiB reserved on the GPU",
            flush=True,
        )
        ratio = seconds[1] / timed(source, "rtn", device)[0]
        faults = quantkit.verify(summary.path, source, device=device).faults
        print(f"that is {ratio:.0f} times rtn's time; faults: {faults}")


if __name__ == "__main__":
    main()
