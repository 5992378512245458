"""Small checkpoints for tests, made and read with the stock libraries."""

import json

import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from quantkit.checkpoint.files import CARD
from quantkit.checkpoint.manifest import text_checksum
from quantkit.weight import QuantizedWeight

SHARD = "model-00001-of-00001.safetensors"
INDEX = "model.safetensors.index.json"
UP = "layers.0.up.weight"

# Widths that are no multiple of a group, and vocabularies that are no multiple of a line.
_DECODER = dict(
    vocab_size=101,
    hidden_size=96,
    intermediate_size=160,
    num_hidden_layers=2,
    num_attention_heads=2,
)
_MODELS = {
    "llama": ("LlamaForCausalLM", _DECODER | dict(num_key_value_heads=1, tie_word_embeddings=True)),
    "untied": ("LlamaForCausalLM", _DECODER),
    "gpt2": (
        "GPT2LMHeadModel",
        dict(vocab_size=101, n_embd=96, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0),
    ),
    "bert": ("BertForMaskedLM", _DECODER),
    "t5": (
        "T5ForConditionalGeneration",
        dict(vocab_size=101, d_model=96, d_kv=32, d_ff=160, num_layers=1, num_heads=2),
    ),
    "mixtral": ("MixtralForCausalLM", _DECODER | dict(num_key_value_heads=1, num_local_experts=4)),
    "mamba": ("MambaForCausalLM", dict(vocab_size=101, hidden_size=96, num_hidden_layers=1)),
}


def tiny_model(kind):
    name, settings = _MODELS[kind]
    cls = getattr(transformers, name)
    model = cls(cls.config_class(**settings)).eval()
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if key.endswith("bias"):  # they start at zero, which would hide a lost one
                parameter.normal_(std=0.1)
    return model


def random_weight(*shape_and_scheme, dtype=torch.bfloat16):
    """Every code and zero point, and scales of many sizes. The weights are about 0.02."""
    *shape, scheme = shape_and_scheme
    groups = *shape[:-1], scheme.groups(shape[-1])
    codes, zeros = (torch.randint(2**scheme.bits, s, dtype=torch.uint8) for s in (shape, groups))
    whole = None
    if scheme.format == "mxfp4":
        scales = torch.randint(117, 122, groups, dtype=torch.uint8)
    elif scheme.format == "nvfp4":
        scales = torch.randint(127, groups, dtype=torch.uint8)
        whole = (torch.rand(*shape[:-1], 1) + 1) * 5e-5
        whole = torch.where(torch.rand_like(whole) < 0.5, whole, -1 / whole)
    else:
        scales = (torch.randn(groups) * 0.07 / scheme.span).to(dtype)
    zeros = zeros if scheme.zero_point else None
    return QuantizedWeight.from_codes(codes, scales, zeros, scheme, None, whole)


def multimodal_model():
    tower = dict(model_type="clip_vision_model", hidden_size=64, intermediate_size=64)
    tower |= dict(num_hidden_layers=2, num_attention_heads=2, image_size=28, patch_size=14)
    text = _DECODER | dict(model_type="llama")
    config = transformers.LlavaConfig(vision_config=tower, text_config=text, image_token_index=99)
    return transformers.LlavaForConditionalGeneration(config).eval()


def saved_model(folder, kind="llama", dtype=torch.float32):
    tiny_model(kind).to(dtype).save_pretrained(folder)
    return folder


@torch.no_grad()
def logits(model):
    ids = torch.tensor([[3, 100, 7, 42, 1, 98]], device=model.device)
    extra = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    return model(ids, **extra).logits.float().cpu()


def plain_source(folder, **extra):
    """A folder with weights and a side file, but no config."""
    folder.mkdir()
    tensors = {
        UP: torch.randn(70, 200).bfloat16(),
        "layers.0.down.weight": torch.randn(33, 64).half(),
        "layers.0.norm.weight": torch.randn(200),
        "steps": torch.tensor(7),
        "empty": torch.zeros(0, 3),
    }
    save_file(tensors | extra, folder / "model.safetensors")
    (folder / "tokenizer.json").write_text("{}")
    return folder


def read_all(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


def contents(folder):
    """Each file's bytes, as they would be in a folder named "out": the card names its folder."""
    found = {path.name: path.read_bytes() for path in folder.iterdir()}
    if card := found.get(CARD):
        found[CARD] = card.replace(f'("{folder.name}")'.encode(), b'("out")')
        old, new = (text_checksum(each.decode()).encode() for each in (card, found[CARD]))
        found = {
            name: data.replace(old, new) if name == INDEX else data for name, data in found.items()
        }
    return found


def rewrite(path, change):
    """Save a safetensors file again after `change(tensors, metadata)`."""
    with safe_open(path, "pt") as file:
        tensors = {key: file.get_tensor(key).clone() for key in list(file.keys())}
        metadata = file.metadata()
    change(tensors, metadata)
    save_file(tensors, path, metadata)


def flip_bit(path, name):
    data = bytearray(path.read_bytes())
    length = int.from_bytes(data[:8], "little")
    data[8 + length + json.loads(data[8 : 8 + length])[name]["data_offsets"][0]] ^= 1
    path.write_bytes(data)


def edit_json(path, change):
    value = json.loads(path.read_text())
    change(value)
    path.write_text(json.dumps(value))
