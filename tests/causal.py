"""Shrink any causal language model that transformers ships, and decode with it."""

import contextlib
import copy
import dataclasses

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import quantkit
from quantkit.nn.layers import PackedLayer

KINDS = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCABULARY, WINDOW = 120, 8
_SIZES = {
    128: "hidden_size n_embd d_model dim emb_dim embedding_dim embedding_size word_embed_proj_dim"
    " lru_width attention_hidden_size d_embed hidden_dim input_embedding_size mamba_d_ssm"
    " output_embedding_size",
    192: "intermediate_size ffn_dim n_inner ffn_hidden_size decoder_ffn_dim encoder_ffn_dim d_inner"
    " intermediate_size_mlp shared_intermediate_size dff d_ff dense_intermediate_size"
    " prefix_dense_intermediate_size block_ff_dim",
    64: "moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size"
    " moe_shared_expert_intermediate_size expert_intermediate_size",
    32: "head_dim d_head kv_channels global_head_dim v_head_dim q_lora_rank kv_lora_rank"
    " linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input swa_head_dim",
    16: "qk_rope_head_dim qk_nope_head_dim rotary_dim state_size mamba_d_state ssm_state_size"
    " chunk_size mamba_chunk_size laurel_rank",
    4: "num_attention_heads n_head n_heads decoder_attention_heads encoder_attention_heads"
    " attention_heads num_local_experts num_experts n_routed_experts moe_num_experts"
    " linear_num_value_heads",
    2: "num_key_value_heads num_experts_per_tok moe_k moe_topk linear_num_key_heads",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    WINDOW: "sliding_window attention_chunk_size window_size attention_window_size",
}
_DEPTHS = "num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers"
_MAMBA = dict(mamba_n_heads=8, mamba_d_head=32)
_MLA = dict(num_key_value_heads=4, head_dim=16)
_EXCEPTIONS = {
    "bamba": _MAMBA | dict(attn_layer_indices=[1]),
    "deepseek_v2": dict(num_experts_per_tok=2),
    "dots1": dict(n_routed_experts=4, n_shared_experts=1, num_experts_per_tok=2),
    "dbrx": dict(
        attn_config=dict(kv_n_heads=2, rope_theta=1e4, clip_qkv=8.0),
        ffn_config=dict(ffn_hidden_size=128, moe_num_experts=4, moe_top_k=2),
    ),
    "recurrent_gemma": dict(block_types=["recurrent", "attention"]),
    "xmod": dict(default_language="en_XX"),
    "zamba": dict(
        num_hidden_layers=4,
        layers_block_type=["mamba", "hybrid"] * 2,
        use_mamba_kernels=False,
        attention_hidden_size=256,
        attention_head_dim=64,
    ),
    "zamba2": dict(layers_block_type=["mamba", "hybrid"], hybrid_layer_ids=[1]),
    "zaya": dict(num_experts_per_tok=1),
    "falcon_h1": dict(mamba_n_heads=4, mamba_d_head=32),
    "gpt_neo": dict(attention_types=[[["global", "local"], 1]], num_heads=4),
    "granitemoehybrid": _MAMBA | dict(layer_types=["mamba", "attention"]),
    "jamba": dict(attn_layer_period=2, attn_layer_offset=1, use_mamba_kernels=False),
    "lfm2": dict(layer_types=["conv", "full_attention"]),
    "lfm2_moe": dict(layer_types=["conv", "full_attention"], num_dense_layers=1),
    "mamba2": dict(num_heads=8),
    "nemotron_h": dict(mamba_num_heads=8, mamba_head_dim=32),
    "gemma3n_text": dict(num_kv_shared_layers=0, activation_sparsity_pattern=[0.5, 0.0]),
}


def settings(default):
    """The config's own fields, with each known size made small and each kind of layer kept."""
    fields = {f.name for f in dataclasses.fields(default)}
    found = {name: value for name, value in vars(default).items() if name in fields}
    small = {name: size for size, names in _SIZES.items() for name in names.split()}
    chosen = {n: small[n] for n in fields & small.keys() if found.get(n, 0) is not None}
    chosen |= {n: small[n] for n in fields & {"head_dim", "num_key_value_heads"}}
    chosen |= dict.fromkeys(fields & {*_DEPTHS, "encoder_layers"}, 2)
    if "kv_lora_rank" in fields:
        chosen |= {name: size for name, size in _MLA.items() if name in fields}
    for name in fields & {"layer_types", "mlp_layer_types"}:
        if kinds := list(dict.fromkeys(found.get(name) or ())):
            chosen[name] = [kinds[0], kinds[-1]]
    chosen |= {name: None for name in fields & {"eos_token_id", "forced_eos_token_id"}}
    chosen |= dict.fromkeys(fields & {"pad_token_id", "bos_token_id"}, 0)
    chosen |= dict.fromkeys(fields & {"initializer_range", "init_std"}, 0.08)
    chosen |= dict.fromkeys(fields & {"is_decoder"}, True)
    for name, value in found.items():
        if isinstance(value, transformers.PreTrainedConfig):
            chosen[name] = type(value)(**settings(value))
    return chosen | _EXCEPTIONS.get(default.model_type, {})


def shrunk(kind, **changes):
    """None where these rules give no small model that runs in plain transformers."""
    with contextlib.suppress(Exception):
        default = transformers.AutoConfig.for_model(kind)
        config = type(default)(**settings(default) | changes)
        with torch.device("meta"):
            blank = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config))
        if blank.num_parameters() < 40e6:
            torch.manual_seed(0)
            model = transformers.AutoModelForCausalLM.from_config(
                config, dtype=torch.float32
            ).eval()
            with torch.no_grad():
                for parameter in model.parameters():
                    # Ones and zeros would hide a lost norm or bias, and tie a router's scores.
                    if parameter.ndim == 1 or not parameter.any():
                        parameter.add_(torch.randn_like(parameter) * 0.1)
            decode(model, 2)
            return model
    return None


def prompts(device="cpu", padded=True):
    """Longer than the window. The second is padded on the left."""
    ids = torch.randint(3, VOCABULARY, (2, 2 * WINDOW), generator=torch.Generator().manual_seed(1))
    mask = torch.ones_like(ids)
    mask[1, :5] = 0
    inputs = dict(input_ids=ids * mask, attention_mask=mask)
    return {name: value[: 1 + padded].to(device) for name, value in inputs.items()}


def decode(model, count, padded=True, follow=None, **options):
    """The tokens and logits [steps, batch, vocabulary]. It takes the tokens of `follow`, if any."""

    def force(ids, scores):
        chosen = follow[:, ids.shape[1], None].to(scores.device)
        return torch.zeros_like(scores).scatter(1, chosen, 1.0)

    options |= dict(do_sample=False, return_dict_in_generate=True, output_logits=True)
    processors = [] if follow is None else [force]
    inputs = prompts(model.device, padded)
    output = model.generate(**inputs, max_new_tokens=count, logits_processor=processors, **options)
    return output.sequences.cpu(), torch.stack(output.logits).float().cpu()


@contextlib.contextmanager
def own_code(model):
    """The model runs as if `load` had been given fuse=False."""
    model._quantkit.is_on = False
    yield
    model._quantkit.is_on = True


def packed_and_dense(kind, device, dtype=torch.float32, scheme="int8", **changes):
    """A packed model, and a plain float32 one on the CPU that holds its dequantized weights."""
    if (dense := shrunk(kind, **changes)) is None:
        pytest.skip("it does not shrink by these rules")
    return packed_twins(dense, device, dtype, scheme)


def packed_twins(dense, device, dtype, scheme="int8"):
    packed = quantkit.quantize_model(copy.deepcopy(dense.to(dtype)).to(device), scheme=scheme)
    dense.float()
    for path, layer in packed.named_modules():
        if isinstance(layer, PackedLayer):
            weight = layer.packed().dequantize(torch.float32).cpu()
            name = path if weight.ndim == 3 else f"{path}.weight"
            dense.get_parameter(name).data = (
                weight.mT if layer.transposed else weight
            ).contiguous()
    return packed, dense


def distance(found, expected):
    return ((found.cpu() - expected).norm() / expected.norm()).item()


def replayed(model):
    return model._quantkit.thread.replayed
