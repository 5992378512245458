"""Dequantize a GGUF file into an ordinary model folder, through transformers.

transformers knows each architecture's names and permutations, and rebuilds the config and the
tokenizer. It reads only a whole model, so that has to fit in memory.
"""

from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import transformers

from quantkit.checkpoint.sources.quantized import LOSS_IS_THERE, USE_THE_ORIGINAL
from quantkit.checkpoint.tensor_file import check_fetched
from quantkit.errors import QuantkitError

_FLOAT_TYPES = {"F32", "F16", "BF16"}
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3_text": 62}
# A file holds only the divisors of the frequencies that these settings give.
_USUAL_SCALING = dict(
    rope_type="llama3",
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=8192,
)


def gguf_package() -> Any:
    try:
        return import_module("gguf")
    except ImportError:
        raise QuantkitError(
            "GGUF needs the gguf package; install quantkit's extra, [gguf]"
        ) from None


def is_gguf(path: Path) -> bool:
    return path.suffix.lower() == ".gguf" and path.is_file()


def write_dense(path: Path, folder: Path) -> list[str]:
    """Returns what the user should know."""
    check_fetched(path)
    gguf = gguf_package()
    try:
        reader = gguf.GGUFReader(path)
        if "split.count" in reader.fields and reader.fields["split.count"].contents() > 1:
            raise QuantkitError(
                f"{path} is one of several; join them with llama-gguf-split --merge"
            )
        kinds = {tensor.tensor_type.name for tensor in reader.tensors}
        config = transformers.AutoConfig.from_pretrained(path.parent, gguf_file=path.name)
        _restore_rotary(reader, config)
        _restore_attention_scale(config)
        tokenizer = transformers.AutoTokenizer.from_pretrained(path.parent, gguf_file=path.name)
        dtype = torch.float16 if kinds == {"F32", "F16"} else torch.bfloat16
        model = _load(path, config, torch.float32 if kinds == {"F32"} else dtype)
        _check_optional(reader, model)
    except (QuantkitError, MemoryError):
        raise
    except Exception as error:  # each library fails in its own way
        raise QuantkitError(
            f"{path} is a GGUF file that cannot be read ({error!s:.200}); {USE_THE_ORIGINAL}"
        ) from None
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    notes = [f"transformers rebuilt {path.name}'s tokenizer, which may split some text otherwise."]
    if packed := sorted(kinds - _FLOAT_TYPES):
        notes.append(f"Its {', '.join(packed)} weights were dequantized. {LOSS_IS_THERE}")
    return notes


def _load(path: Path, config: Any, dtype: torch.dtype) -> Any:
    """A plain model, since one that was loaded from GGUF refuses to be saved."""
    auto: Any = transformers.AutoModelForCausalLM
    if config.is_encoder_decoder:
        auto = transformers.AutoModelForSeq2SeqLM
    settings = transformers.GgufConfig(dequantize=True)
    model, report = auto.from_pretrained(
        path.parent,
        gguf_file=path.name,
        dtype=dtype,
        quantization_config=settings,
        output_loading_info=True,
    )
    if missing := report["missing_keys"]:
        raise ValueError(f"transformers finds no {min(missing)} in it")
    return type(model).from_pretrained(
        None, config=config, state_dict=model.state_dict(), dtype=dtype
    )


def _check_optional(reader: Any, model: Any) -> None:
    """llama.cpp applies a layer's bias or scale wherever a file has one. transformers skips it."""
    for kind in ("bias", "scale"):
        stored = sum(t.n_elements for t in reader.tensors if t.name.endswith(f".{kind}"))
        if stored > sum(t.numel() for key, t in model.state_dict().items() if key.endswith(kind)):
            raise ValueError(f"transformers would drop some of its tensors *.{kind}")


def _restore_attention_scale(config: Any) -> None:
    """No file states Gemma's. llama.cpp tells it by the depth, and transformers assumes 256."""
    if depth := _GEMMA_27B_LAYERS.get(config.model_type):
        share = config.hidden_size // config.num_attention_heads
        is_27b = config.num_hidden_layers == depth
        config.query_pre_attn_scalar = share if is_27b else config.head_dim


def _restore_rotary(reader: Any, config: Any) -> None:
    """transformers passes over most scaling of positions, which would spoil long contexts."""
    kept = repr(getattr(config, "rope_parameters", None))
    rope = {
        k.partition(".rope.")[2]: f.contents() for k, f in reader.fields.items() if ".rope." in k
    }
    factor = rope.get("scaling.factor") or rope.get("scale_linear") or 1
    kind = rope.get("scaling.type", "none" if factor == 1 else "linear")  # as llama.cpp takes it
    if kind != "none" and repr(kind) not in kept:
        raise ValueError(f"transformers would drop its {kind} scaling of positions")
    for tensor in reader.tensors:
        if tensor.name.startswith("rope_"):
            divisors, plain = torch.tensor(tensor.data), config.rope_parameters
            config.rope_parameters = plain | _USUAL_SCALING | {"factor": 1.0}
            unscaled = transformers.ROPE_INIT_FUNCTIONS["llama3"](config, "cpu")[0]
            config.rope_parameters["factor"] = float(divisors.max())
            scaled = transformers.ROPE_INIT_FUNCTIONS["llama3"](config, "cpu")[0]
            if tensor.name != "rope_freqs.weight" or not scaled.allclose(
                unscaled / divisors, atol=0
            ):
                raise ValueError(f"transformers would drop its {tensor.name}")
