"""Tiny language models with a tokenizer, and scores from stock transformers in float64."""

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import quantkit

WORDS = ["<end>", "user", "assistant", "café", *(f"w{number}" for number in range(97))]
LENGTH = 32
_COMMON = dict(vocab_size=len(WORDS), bos_token_id=0, eos_token_id=0, pad_token_id=None)
_DECODER = _COMMON | dict(
    hidden_size=96,
    intermediate_size=160,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=1,
    max_position_embeddings=LENGTH,
    initializer_range=0.08,
)
_EXPERTS = _DECODER | dict(num_local_experts=4, num_experts_per_tok=2, intermediate_size=64)
KINDS = {
    "Llama": _DECODER | dict(tie_word_embeddings=True),
    "GPT2": _COMMON | dict(n_embd=96, n_layer=2, n_head=2, n_positions=LENGTH),
    "GPTNeoX": _DECODER,
    "OPT": _DECODER | dict(ffn_dim=160, word_embed_proj_dim=96, do_layer_norm_before=False),
    "Gemma2": _DECODER | dict(head_dim=48, sliding_window=8),
    "Granite": _DECODER | dict(residual_multiplier=0.3, logits_scaling=0.5),
    "Bloom": _COMMON | dict(hidden_size=96, n_layer=2, n_head=2),
    "Mixtral": _EXPERTS,
    "GraniteMoe": _EXPERTS,
    "GptOss": _EXPERTS | dict(head_dim=48, rope_parameters=dict(rope_type="default")),
    "Mamba": _DECODER | dict(state_size=4),
}


def language_model(folder, kind="Llama", dtype=torch.float32, change=None, bos=None, **settings):
    config = getattr(transformers, f"{kind}Config")(**KINDS[kind] | settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    if change:
        with torch.no_grad():
            change(model)
    model.to(dtype).save_pretrained(folder)
    return add_tokenizer(folder, bos)


def add_tokenizer(folder, bos=None):
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if bos:
        words.post_processor = processors.TemplateProcessing(
            f"{bos} $A", None, [(bos, WORDS.index(bos))]
        )
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}"
    tokenizer.save_pretrained(folder)
    return folder


def write_text(path, tokens=32 * LENGTH, seed=0):
    """Words of very unequal frequency, as in a language."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.multinomial(1 / torch.arange(1, 99) ** 1.5, tokens, True, generator=generator) + 3
    path.write_text(" ".join(WORDS[n] for n in ids), encoding="utf-8")
    return ids


@torch.no_grad()
def log_probs(folder, windows):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model(windows).logits[:, :-1].double().log_softmax(-1)


def dense_copy(checkpoint):
    quantkit.convert(checkpoint, dense := checkpoint.with_name(f"{checkpoint.name}-dense"))
    return dense


def kl(source, checkpoint):
    """On text that calibration has not seen."""
    windows = write_text(source.with_name("held-out.txt"), 16 * LENGTH, seed=1).view(-1, LENGTH)
    p, q = log_probs(source, windows), log_probs(dense_copy(checkpoint), windows)
    return (p.exp() * (p - q)).sum(-1).mean().item()


def reading_model(folder, kind="Llama", **settings):
    """A model whose tokenizer takes any text, a byte at a time."""
    return add_byte_tokenizer(language_model(folder, kind, **dict(vocab_size=256) | settings))


def add_byte_tokenizer(folder):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    letters = Tokenizer(models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    letters.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(folder)
    return folder
