"""vLLM's own loader, models, scheduler and parallelism. `on_cpu.sh` sets them up and runs this."""

import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import quantkit
from tests.cli.test_serve import assert_greedy_reply, served
from tests.language import language_model

pytestmark = pytest.mark.skipif(not find_spec("plain_torch"), reason="run tests/vllm/on_cpu.sh")
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, COUNT = [[1, 90, 7, 42, 5], [1, 33, 100], [1, 8, 9, 10, 11, 12, 13, 60]], 16
TINY = dict(vocab_size=101, hidden_size=128, intermediate_size=256, num_hidden_layers=2)
TINY |= dict(num_attention_heads=4, num_key_value_heads=2, head_dim=32, initializer_range=0.1)
EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=128)
LATENT = dict(kv_lora_rank=512, q_lora_rank=64, num_key_value_heads=4, first_k_dense_replace=2)
LATENT |= dict(head_dim=64, num_experts_per_tok=2)
MAMBA = dict(mamba_n_heads=8, mamba_d_head=32, mamba_d_state=16, mamba_d_ssm=256)
GRANITE = dict(
    layer_types=["mamba", "attention"], num_local_experts=0, shared_intermediate_size=256
)
MIXED = {"*.0.mlp.down_proj": "int8", "*.1.*.o_proj": "dense", "*.1.*.[qkv]_proj": "int8-g32-zp"}
NEWER = {"*.0.*.[qkv]_proj": "int3-g32-zp", "*.0.*.o_proj": "int6-g64", "*.1.*.o_proj": "nl4-g64"}
# A model's type, its settings, and the options that it is quantized with.
MODELS = {
    "smol": (None, {}, dict(group_size=64)),
    "tied": ("llama", dict(tie_word_embeddings=True), dict(group_size=64, embeddings=4)),
    "mixed": ("llama", {}, dict(group_size=32, overrides=MIXED | {"lm_head": "int4-g64"})),
    "mixture": ("qwen3_moe", EXPERTS, dict(group_size=64)),
    "stacked": ("granitemoe", dict(num_local_experts=4), dict(bits=8)),
    "newer": ("qwen3_moe", EXPERTS, dict(scheme="nvfp4", embeddings="nvfp4", overrides=NEWER)),
    "oss-mxfp4": ("gpt_oss", dict(num_local_experts=4), dict(scheme="mxfp4", overrides=NEWER)),
    "coarse": ("llama", {}, {}),
    "oss": ("gpt_oss", dict(num_local_experts=4, num_experts_per_tok=2), dict(group_size=64)),
    "latent": ("deepseek_v2", LATENT, dict(group_size=64)),
    "hybrid": ("falcon_h1", MAMBA, dict(group_size=32, zero_point=True)),
    "granite": ("granitemoehybrid", MAMBA | GRANITE, dict(bits=8)),
    "mixtral": ("mixtral", dict(num_local_experts=4), dict(embeddings=8)),
}
SETTINGS = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_NO_USAGE_STATS": "1"}
SETTINGS |= {"VLLM_HOST_IP": "127.0.0.1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}


def quantized(name, folder):
    kind, settings, options = MODELS[name]
    if kind:
        config = transformers.AutoConfig.for_model(kind, **TINY | settings)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for key, parameter in model.named_parameters():
            if key.endswith("bias"):
                parameter.data.normal_(0, 0.1)
        model.save_pretrained(folder / "source")
    options = {"method": "rtn"} | options
    quantkit.quantize_checkpoint(folder / "source" if kind else SMOL, folder / "ours", **options)
    return folder / "ours"


def serve(folder, **options):
    job = json.dumps([str(folder), PROMPTS, COUNT, options])
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("serve.py"), job],
        env=os.environ | SETTINGS,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    print(done.stdout)
    return done.stdout


@torch.no_grad()
def assert_greedy_tokens(log, checkpoint, model=None):
    served = json.loads(log.partition("TOKENS")[2].partition("\n")[0])
    model = model or quantkit.load(checkpoint, "cpu", torch.float32)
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
        ("newer", {"tensor_parallel_size": 2}),
        ("oss-mxfp4", {"tensor_parallel_size": 2}),
        ("stacked", {"tensor_parallel_size": 2}),
        ("oss", {"tensor_parallel_size": 2}),
        ("oss", {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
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


def test_an_adapter_on_packed_experts_gives_the_merged_models_tokens(tmp_path):
    ours, dense, adapter = quantized("mixture", tmp_path), tmp_path / "dense", tmp_path / "adapter"
    quantkit.convert(ours, dense, "dense")
    targets, factors = ["q_proj", "gate_proj", "up_proj", "down_proj"], {}
    for shard in dense.glob("*.safetensors"):
        tensors = load_file(shard)
        for name, weight in tensors.items():
            if name.split(".")[-2] in targets:
                a, b = torch.randn(8, weight.shape[1]) / 6, torch.randn(len(weight), 8) / 6
                module = "base_model.model." + name.removesuffix(".weight")
                factors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
                weight += b @ a
        save_file({name: tensor.clone() for name, tensor in tensors.items()}, shard)
    adapter.mkdir()
    save_file(factors, adapter / "adapter_model.safetensors")
    settings = dict(r=8, lora_alpha=8, target_modules=targets)
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
    log = serve(ours, enable_lora=True, adapter=str(adapter))
    assert_greedy_tokens(log, ours, transformers.AutoModelForCausalLM.from_pretrained(dense))


def build(folder, *models, ranks=1, **settings):
    """For each model's options and each rank, what build.py saves."""
    jobs = [(options, str(folder / f"held{number}")) for number, options in enumerate(models)]
    script, meeting = Path(__file__).with_name("build.py"), folder / "meeting"
    meeting.unlink(missing_ok=True)
    processes = [
        subprocess.Popen(
            [sys.executable, script, json.dumps([jobs, str(meeting), rank, ranks])],
            env=os.environ | SETTINGS | settings,
        )
        for rank in range(ranks)
    ]
    assert not any([process.wait() for process in processes])
    return [[torch.load(f"{target}-{rank}") for rank in range(ranks)] for _, target in jobs]


@pytest.mark.parametrize("name", ["latent", "hybrid", "granite"])
def test_each_rank_holds_what_it_would_of_the_dense_model(name, tmp_path):
    ours, dense = quantized(name, tmp_path), tmp_path / "dense"
    quantkit.convert(ours, dense, "dense")
    held = build(tmp_path, dict(model=str(ours)), dict(model=str(dense)), ranks=2)
    for actual, expected in zip(*held, strict=True):
        del actual["hash"], expected["hash"]
        assert any(key.endswith(("kv_b_proj", "in_proj")) for key in expected)
        torch.testing.assert_close(actual, expected)


def test_the_compile_cache_tells_apart_checkpoints_with_one_path_and_config(tmp_path):
    ours, hashes, configs = quantized("coarse", tmp_path), [], set()
    for layer in (0, 1, 0):
        options = dict(method="rtn", overrides={f"*.{layer}.*.o_proj": "int8"}, overwrite=True)
        quantkit.quantize_checkpoint(tmp_path / "source", ours, **options)
        configs.add((ours / "config.json").read_text())
        hashes.append(build(tmp_path, dict(model=str(ours)))[0][0]["hash"])
    assert len(configs) == 1 and hashes[0] == hashes[2] != hashes[1]


def test_the_files_come_from_vllms_revision_and_download_folder_when_offline(tmp_path):
    ours, commit, repository = quantized("coarse", tmp_path), "c" * 40, "models--team--tiny"
    for cache, names in (("downloads", ()), ("hub", ("*.safetensors", "*.index.json"))):
        snapshot = tmp_path / cache / repository / "snapshots" / commit
        shutil.copytree(ours, snapshot, ignore=shutil.ignore_patterns(*names))
    named = dict(model="team/tiny", revision=commit, download_dir=str(tmp_path / "downloads"))
    named["keep_id"] = True
    settings = dict(HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path / "hub"))
    (fetched,), (local,) = build(tmp_path, named, dict(model=str(ours)), **settings)
    del fetched["hash"], local["hash"]
    torch.testing.assert_close(fetched, local)


def test_serve_streams_our_greedy_reply(tmp_path):
    sizes = dict(hidden_size=128, max_position_embeddings=128, eos_token_id=None)
    source = language_model(tmp_path / "source", **sizes)
    quantkit.quantize_checkpoint(source, ours := tmp_path / "ours", method="rtn")
    flags = "--dtype", "float32", "--enforce-eager", "--kv-cache-memory-bytes", str(1 << 28)
    flags += "--compilation-config", '{"custom_ops": ["none"]}'
    settings = os.environ | SETTINGS | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    with served(ours, *flags, settings=settings) as client:
        assert_greedy_reply(client, ours)
