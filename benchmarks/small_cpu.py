"""Small real models on the CPU, packed beside dense, on inputs too short to hide any work."""

import statistics
import tempfile
import timeit
from functools import partial

import torch
from transformers import AutoModel

import quantkit


def ids(rows, tokens):
    return torch.arange(100, 100 + rows * tokens).view(rows, tokens)


INPUTS = {
    "sentence-transformers/all-MiniLM-L6-v2": [
        dict(input_ids=ids(1, 16)),
        dict(input_ids=ids(1, 64)),
        dict(input_ids=ids(8, 32)),
    ],
    "google/flan-t5-small": [
        dict(input_ids=ids(1, 32), decoder_input_ids=ids(1, 16)),
        dict(input_ids=ids(1, 64), decoder_input_ids=ids(1, 1)),
    ],
    "openai/whisper-tiny": [
        dict(input_features=torch.randn(1, 80, 3000), decoder_input_ids=ids(1, 16))
    ],
    "openai-community/gpt2": [dict(input_ids=ids(1, 64)), dict(input_ids=ids(1, 512))],
}
TURNS = 9


@torch.no_grad()
def main():
    print(f"{torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}")
    for name, calls in INPUTS.items():
        models = [AutoModel.from_pretrained(name, dtype=torch.float32)]
        for bits in (4, 8):
            with tempfile.TemporaryDirectory() as folder:
                quantkit.quantize_checkpoint(
                    name, f"{folder}/out", bits, method="rtn", device="cpu"
                )
                models.append(quantkit.load(f"{folder}/out", "cpu").base_model)
        for call in calls:
            runs = [partial(model, **call) for model in models]
            turns = [[timeit.timeit(run, number=1) for run in runs] for _ in range(TURNS)]
            dense, *packed = map(statistics.median, zip(*turns, strict=True))
            shapes = " and ".join(str(list(x.shape)) for x in call.values())
            ratios = ", ".join(
                f"int{b} {dense / t:.2f}x" for b, t in zip((4, 8), packed, strict=True)
            )
            print(f"{name}, {shapes}: dense {dense * 1e3:.1f} ms, {ratios}", flush=True)


if __name__ == "__main__":
    main()
