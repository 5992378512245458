"""vLLM's own loader, models, scheduler and parallelism. `on_cpu.sh` sets them up and runs this."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import transformers

import quantkit

pytestmark = pytest.mark.skipif(not find_spec("plain_torch"), reason="run tests/vllm/on_cpu.sh")
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, COUNT = [[1, 90, 7, 42, 5], [1, 33, 100], [1, 8, 9, 10, 11, 12, 13, 60]], 16
TINY = dict(vocab_size=101, hidden_size=128, intermediate_size=256, num_hidden_layers=2)
TINY |= dict(num_attention_heads=4, num_key_value_heads=2, head_dim=32, initializer_range=0.1)
EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=128)
MIXED = {"*.0.mlp.down_proj": "int8", "*.1.*.o_proj": "dense", "*.1.*.[qkv]_proj": "int8-g32-zp"}
# A model's type, its settings, and the options that it is quantized with.
MODELS = {
    "smol": (None, {}, dict(group_size=64)),
    "tied": ("llama", dict(tie_word_embeddings=True), dict(group_size=64, embeddings=4)),
    "mixed": ("llama", {}, dict(group_size=32, overrides=MIXED | {"lm_head": "int4-g64"})),
    "mixture": ("qwen3_moe", EXPERTS, dict(group_size=64)),
    "stacked": ("granitemoe", dict(num_local_experts=4), dict(bits=8)),
    "coarse": ("llama", {}, {}),
    "mixtral": ("mixtral", dict(num_local_experts=4), dict(embeddings=8)),
}


def quantized(name, folder):
    kind, settings, options = MODELS[name]
    if kind:
        config = transformers.AutoConfig.for_model(kind, **TINY | settings)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "source")
    quantkit.quantize_checkpoint(folder / "source" if kind else SMOL, folder / "ours", **options)
    return folder / "ours"


def serve(folder, **options):
    job = json.dumps([str(folder), PROMPTS, COUNT, options])
    settings = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_NO_USAGE_STATS": "1"}
    settings |= {"VLLM_HOST_IP": "127.0.0.1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("serve.py"), job],
        env=os.environ | settings,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    print(done.stdout)
    return done.stdout


@torch.no_grad()
def assert_greedy_tokens(log, checkpoint):
    served = json.loads(log.partition("TOKENS")[2].partition("\n")[0])
    model = quantkit.load(checkpoint, "cpu", torch.float32)
    for prompt, tokens in zip(PROMPTS, served, strict=True):
        logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        assert len(tokens) == COUNT and logits.argmax(-1).tolist() == tokens


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("smol", {}),
        ("smol", {"tensor_parallel_size": 3}),  # vLLM cannot share its nine heads between two
        ("tied", {"tensor_parallel_size": 2}),
        ("tied", {"pipeline_parallel_size": 2}),
        ("mixed", {"tensor_parallel_size": 2}),
        ("mixture", {}),
        ("mixture", {"tensor_parallel_size": 2}),
        ("mixture", {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
        ("stacked", {"tensor_parallel_size": 2}),
    ],
    ids=str,
)
def test_the_plugin_gives_our_tokens(name, options, tmp_path):
    ours = quantized(name, tmp_path)
    assert_greedy_tokens(serve(ours, **options), ours)


@pytest.mark.parametrize("name", ["smol", "tied", "mixed", "mixture"])
def test_the_export_gives_our_tokens(name, tmp_path):
    ours = quantized(name, tmp_path)
    quantkit.convert(ours, tmp_path / "export", "compressed-tensors")
    assert_greedy_tokens(serve(tmp_path / "export"), ours)


@pytest.mark.parametrize(
    ("name", "options", "advice"),
    [
        ("coarse", {"tensor_parallel_size": 2}, "--group-size 64"),
        ("mixtral", {}, "no --embeddings"),
    ],
    ids=str,
)
def test_what_cannot_be_served_is_refused_with_a_remedy(name, options, advice, tmp_path):
    log = serve(quantized(name, tmp_path), **options)
    assert f"quantize the original with {advice}" in log and "TOKENS" not in log
