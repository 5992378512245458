"""How many drafted tokens a real model accepts. A CPU will do."""

import tempfile
from pathlib import Path

import quantkit

MODEL, SMALL = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT, NEW = Path(__file__).parent.parent, 96
PROMPTS = {
    "editing": "Write this again, with 'Program' in place of 'Software':\n\n"
    + (ROOT / "LICENSE").read_text(),
    "explaining": "Explain why the sky is blue.",
    "coding": "Write a Python function that merges two sorted lists.",
}


def main():
    with tempfile.TemporaryDirectory() as folder:
        for name, source in (("model", MODEL), ("small", SMALL)):
            quantkit.quantize_checkpoint(source, f"{folder}/{name}", bits=8, method="rtn")
        model, small = (quantkit.load(f"{folder}/{name}") for name in ("model", "small"))
        for task, prompt in PROMPTS.items():
            for label, draft in (("lookup", "lookup"), (SMALL, small)):
                reply = quantkit.generate(model, prompt, NEW, temperature=0, draft=draft)
                counts = f"{reply.accepted_tokens} of {reply.drafted_tokens} accepted"
                print(f"{task}, {label}: {counts}, in {len(reply.token_ids)} tokens", flush=True)


if __name__ == "__main__":
    main()
