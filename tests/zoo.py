"""Tiny random models of many architectures, and how to run any of them."""

import torch
import transformers

_TEXT = dict(
    vocab_size=101,
    hidden_size=96,
    intermediate_size=160,
    num_hidden_layers=1,
    num_attention_heads=2,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=2,
)
_DECODER = _TEXT | dict(num_key_value_heads=2)
_MIXTURE = _DECODER | dict(num_local_experts=4, num_experts_per_tok=2)
_QWEN_MIXTURE = _DECODER | dict(num_experts=11, num_experts_per_tok=2, moe_intermediate_size=70)
_VISION = dict(
    hidden_size=96,
    intermediate_size=160,
    num_hidden_layers=1,
    num_attention_heads=2,
    image_size=16,
    patch_size=8,
)
_T5 = dict(vocab_size=101, d_model=96, d_kv=32, d_ff=160, num_layers=1, num_heads=2)
_BART = dict(vocab_size=101, d_model=96, pad_token_id=0, decoder_start_token_id=1) | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in dict(layers=1, attention_heads=2, ffn_dim=160).items()
}

ARCHITECTURES = {
    # Decoders
    "LlamaForCausalLM": _DECODER | dict(tie_word_embeddings=True),
    "Qwen2ForCausalLM": _DECODER,
    "Gemma3ForCausalLM": _DECODER | dict(head_dim=32),
    "Phi3ForCausalLM": _DECODER,
    "GPT2LMHeadModel": _TEXT,
    "GPTNeoXForCausalLM": _TEXT,
    "FalconForCausalLM": _TEXT,
    "MambaForCausalLM": _TEXT,
    "Mamba2ForCausalLM": _TEXT
    | dict(num_heads=6, head_dim=32, n_groups=1, state_size=8, chunk_size=8),
    # Mixtures: one tensor per expert, [E, N, K] and [E, K, N]
    "MixtralForCausalLM": _MIXTURE,
    "Qwen2MoeForCausalLM": _QWEN_MIXTURE | dict(shared_expert_intermediate_size=64),
    "DeepseekV3ForCausalLM": _DECODER
    | dict(n_routed_experts=4, num_experts_per_tok=2, n_group=1, topk_group=1)
    | dict(moe_intermediate_size=64, first_k_dense_replace=0, q_lora_rank=32, kv_lora_rank=32),
    "GraniteMoeForCausalLM": _MIXTURE,
    "GptOssForCausalLM": _MIXTURE,
    "Llama4ForCausalLM": _MIXTURE | dict(head_dim=48, intermediate_size_mlp=64),
    "JetMoeForCausalLM": _MIXTURE | dict(kv_channels=16, num_attention_heads=4),
    "SwitchTransformersForConditionalGeneration": _T5
    | dict(num_decoder_layers=1, num_sparse_encoder_layers=1, num_sparse_decoder_layers=1),
    # Encoders; Nomic's joined QKV is split on loading
    "BertForMaskedLM": _TEXT,
    "ModernBertForMaskedLM": _TEXT | dict(cls_token_id=1, sep_token_id=2),
    "NomicBertModel": _TEXT,
    # Encoder-decoders
    "T5ForConditionalGeneration": _T5,
    "BartForConditionalGeneration": _BART,
    # Vision; SigLIP pools with nn.MultiheadAttention
    "ViTForImageClassification": _VISION,
    "SiglipVisionModel": _VISION,
    # Speech; WavLM hands its projections' weights to torch's attention
    "WhisperForConditionalGeneration": _BART
    | dict(num_mel_bins=8, max_source_positions=8, bos_token_id=1, eos_token_id=2),
    "WavLMModel": _TEXT | dict(conv_dim=[8, 8], conv_stride=[5, 2], conv_kernel=[10, 3]),
    # Multimodal
    "CLIPModel": dict(text_config=_TEXT, vision_config=_VISION, projection_dim=40),
    "LlavaForConditionalGeneration": dict(
        text_config=_DECODER | dict(model_type="llama"),
        vision_config=_VISION | dict(model_type="clip_vision_model"),
        vision_feature_layer=-1,
        image_token_index=5,
    ),
    "Qwen3VLMoeForConditionalGeneration": dict(
        text_config=_QWEN_MIXTURE | dict(head_dim=48),
        vision_config=dict(depth=1, hidden_size=32, intermediate_size=40, num_heads=2)
        | dict(out_hidden_size=96, deepstack_visual_indexes=[]),
    ),
}


def build(name):
    cls = getattr(transformers, name)
    settings = {k: dict(v) if isinstance(v, dict) else v for k, v in ARCHITECTURES[name].items()}
    model = cls._from_config(cls.config_class(**settings), experts_implementation="eager").eval()
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            # Biases start at zero, and experts too small to matter: either would hide a fault.
            if key.endswith("bias") or "expert" in key:
                parameter.normal_(std=0.1)
    return model


@torch.no_grad()
def outputs(model):
    """The model's main output for a fixed input of each kind that it takes."""
    generator, config = torch.Generator().manual_seed(0), model.config

    def noise(*shape):
        return torch.randn(shape, generator=generator).to(model.device, model.dtype)

    ids = torch.tensor([[3, 100, 5, 5, 5, 5, 7, 42, 98, 2]], device=model.device)
    inputs = {"decoder_input_ids": ids} if config.is_encoder_decoder else {}
    if size := getattr(getattr(config, "vision_config", config), "image_size", None):
        inputs["pixel_values"] = noise(1, 3, size, size)
    if model.main_input_name == "input_features":
        inputs["input_features"] = noise(1, config.num_mel_bins, 2 * config.max_source_positions)
    elif model.main_input_name == "input_values":
        inputs["input_values"] = noise(1, 200)
    elif model.main_input_name == "input_ids":
        inputs["input_ids"] = ids
    result = model(**inputs)
    names = [n for n in ("text_embeds", "image_embeds", "logits", "pooler_output") if n in result]
    return torch.cat([result[n].flatten() for n in names or ["last_hidden_state"]]).float().cpu()
