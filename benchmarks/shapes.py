"""Models of real shapes with random weights."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM


def _shape(kind, vocabulary, hidden, intermediate, layers, heads, kv_heads, head_size, **more):
    sizes = dict(vocab_size=vocabulary, hidden_size=hidden, intermediate_size=intermediate)
    sizes |= dict(num_hidden_layers=layers, num_attention_heads=heads)
    sizes |= dict(num_key_value_heads=kv_heads, max_position_embeddings=65536)
    return kind, sizes | ({"head_dim": head_size} if head_size else {}) | more


SHAPES = {
    "Llama-3-8B": _shape("llama", 128256, 4096, 14336, 32, 32, 8, 128),
    "Qwen3-1.7B": _shape("qwen3", 151936, 2048, 6144, 28, 16, 8, 128, tie_word_embeddings=True),
    "Gemma-3-12B": _shape("gemma3_text", 262208, 3840, 15360, 48, 16, 8, 256, sliding_window=1024),
    "Phi-4-14B": _shape(
        "phi3", 100352, 5120, 17920, 40, 40, 10, None, original_max_position_embeddings=65536
    ),
    "Qwen3.5-9B": _shape("qwen3_5_text", 248320, 4096, 12288, 32, 16, 4, 256),
    "Qwen3-30B-A3B": _shape(
        "qwen3_moe", 151936, 2048, 6144, 48, 32, 4, 128, num_experts=128, norm_topk_prob=True
    ),
    "GPT-OSS-20B": _shape("gpt_oss", 201088, 2880, 2880, 24, 64, 8, 64, num_local_experts=32),
    "DeepSeek-V2-Lite": _shape(
        *("deepseek_v2", 102400, 2048, 10944, 27, 16, 16, None),
        moe_intermediate_size=1408,
        num_experts_per_tok=6,
        first_k_dense_replace=1,
        q_lora_rank=None,
    ),
    "Gemma-2-9B": _shape("gemma2", 256000, 3584, 14336, 42, 16, 8, 256),
    "OLMo-2-7B": _shape("olmo2", 100352, 4096, 11008, 32, 32, 32, None),
    "Command-R7B": _shape("cohere2", 256000, 4096, 14336, 32, 32, 8, None),
    "Pythia-6.9B": (
        "gpt_neox",
        dict(
            hidden_size=4096,
            intermediate_size=16384,
            num_hidden_layers=32,
            num_attention_heads=32,
            max_position_embeddings=65536,
        ),
    ),
    "Falcon-7B": ("falcon", dict(max_position_embeddings=65536)),
}


def random_model(name):
    kind, sizes = SHAPES[name]
    return built(AutoModelForCausalLM, kind, **sizes)


def built(auto, kind, **sizes):
    config = AutoConfig.for_model(kind, **sizes, eos_token_id=None)
    with torch.device("cuda"):
        return auto.from_config(config, dtype=torch.bfloat16).eval()
