"""What two of the recipes cost.

python -m benchmarks.recipes memory   # peak memory of quantizing a 1B model while loading it
python -m benchmarks.recipes lora BITS [TEXT]   # what is left of a tune on BITS after merging
"""

import multiprocessing
import re
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers

import quantkit
from quantkit.verification.sentences import SENTENCES

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA_1B = dict(vocab_size=128256, hidden_size=2048, intermediate_size=8192, num_hidden_layers=16)
LLAMA_1B |= dict(num_attention_heads=32, num_key_value_heads=8, tie_word_embeddings=True)


def load_and_run(folder):
    options = dict(quantization_config=quantkit.QuantkitConfig(bits=4))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    with torch.no_grad():
        assert model(torch.tensor([[1, 2, 3]])).logits.isfinite().all()
    peak_kib = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    return sum(p.nbytes for p in model.parameters()) / 2**30, int(peak_kib) / 2**20


def memory(folder):
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA_1B)).bfloat16()
    model.to_empty(device="cpu").tie_weights()
    noise = (0.02 * torch.randn(2048)).bfloat16()
    for parameter in model.parameters():
        parameter.data.view(-1, 2048).copy_(noise)
    model.save_pretrained(folder)
    del model
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        packed, peak = process.submit(load_and_run, folder).result()
    print(f"packed {packed:.2f} GiB, peak resident {peak:.2f} GiB")


def lora(folder):
    import peft

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    ids = tokenizer(" ".join(SENTENCES[::8]), return_tensors="pt").input_ids

    bits = int(sys.argv[2])

    def report(name, model):
        with torch.no_grad():
            print(f"{name}: {model.eval()(ids, labels=ids).loss:.2f}", flush=True)

    def quantized(method="rtn", **options):
        quantkit.quantize_checkpoint(
            MODEL, folder / "out", method=method, overwrite=True, **options
        )
        return quantkit.load(folder / "out", "cpu", "float32")

    report(f"int{bits}, before tuning", model := quantized(bits=bits, group_size={4: 64}.get(bits)))
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-3)
    while (loss := model(ids, labels=ids).loss) > 0.3:
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    report(f"int{bits} with the adapter", model)
    model.save_pretrained(adapter := folder / "adapter")
    report("merged, int8", quantized(bits=8, adapter=adapter))
    report("merged, int4 rtn", quantized(group_size=64, adapter=adapter))
    options = dict(calibration=sys.argv[3]) if sys.argv[3:] else {}  # else the built-in text
    report("merged, int4 gptq", quantized(group_size=64, method="gptq", adapter=adapter, **options))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        {"memory": memory, "lora": lora}[sys.argv[1]](Path(name))
