"""Time and peak memory of `--method gptq` on Llama-3-8B-shaped blocks with random weights.

    python -m benchmarks.gptq                 # 4 blocks, on a GPU; 10 GB of disk
    python -m benchmarks.gptq --blocks 32     # the whole model
    python -m benchmarks.gptq --tiny          # the same steps on a CPU, to try the script

It quantizes from disk to disk, with the real vocabulary and the default amount of calibration text.
`rtn` runs beside it, and the result is verified. Nothing is downloaded.
"""

import argparse
import resource
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import quantkit
from quantkit.calibration.driver import window_count

BLOCKS = 32
LLAMA_3_8B = dict(
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    num_attention_heads=32,
    num_key_value_heads=8,
)
TINY = dict(vocab_size=512, hidden_size=64, intermediate_size=128, num_attention_heads=2)


def write_model(folder: Path, shape: dict[str, int], blocks: int, device: str) -> Path:
    """The model, its tokenizer of numbers, and random text."""
    with torch.device(device):
        model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=blocks, **shape))
    model.bfloat16().save_pretrained(folder)
    words = Tokenizer(models.WordLevel({str(n): n for n in range(shape["vocab_size"])}, "0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    numbers = torch.randint(shape["vocab_size"], (128 * 512,)).tolist()
    (text := folder / "text").write_text(" ".join(map(str, numbers)))
    return text


def warm_up(folder: Path, device: str) -> None:
    """So that loading libraries is not scaled up with the blocks."""
    text = write_model(folder / "tiny", TINY, 1, device)
    quantkit.quantize_checkpoint(
        folder / "tiny", folder / "warm", method="gptq", calibration=text, device=device
    )


def run(folder: Path, shape: dict[str, int], blocks: int, device: str) -> None:
    source, output = folder / "source", folder / "output"
    text = write_model(source, shape, blocks, device)
    if device == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    quantkit.quantize_checkpoint(source, output, method="gptq", calibration=text, device=device)
    seconds = time.perf_counter() - start
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    # Work that is done once, on the embeddings and the head, is scaled up with the blocks.
    print(
        f"{blocks} blocks in {seconds:.1f} s, so at most {seconds * BLOCKS / blocks / 60:.1f} "
        f"minutes for {BLOCKS}; {torch.cuda.max_memory_reserved() / 2**30:.1f} GiB reserved on the "
        f"GPU, {host:.1f} GiB on the host",
        flush=True,
    )
    start = time.perf_counter()
    quantkit.quantize_checkpoint(source, folder / "rtn", device=device)
    rounding = time.perf_counter() - start
    report = quantkit.verify(output, source, device=device)
    print(f"that is {seconds / rounding:.0f} times rtn's time; faults: {report.faults}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--blocks", type=int, default=4)
    parser.add_argument("--tiny", action="store_true")
    args = parser.parse_args()
    shape, device = (TINY, "cpu") if args.tiny else (LLAMA_3_8B, "cuda")
    name = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    print(f"{name}, {window_count(shape['intermediate_size'])} windows of 512 tokens", flush=True)
    torch.manual_seed(0)
    with TemporaryDirectory() as folder:
        warm_up(Path(folder), device)
        run(Path(folder), shape, args.blocks, device)


if __name__ == "__main__":
    main()
