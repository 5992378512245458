"""Open the model, the adapter, the draft and the tokenizer that `generate` is asked for."""

import os
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedModel

from quantkit.checkpoint.files import Location
from quantkit.checkpoint.ownership import is_checkpoint
from quantkit.checkpoint.sources.hub import Origin, locate
from quantkit.checkpoint.tensor_file import read_json
from quantkit.errors import QuantkitError
from quantkit.hf.loading import load, load_dense
from quantkit.models.adapter import Adapter
from quantkit.models.merging import with_tokenizer_of
from quantkit.models.tokenizer import load_tokenizer


def open_model(
    checkpoint: Location | PreTrainedModel,
    device: torch.device | str | None,
    dtype: torch.dtype | str | None,
    compute: str | None,
    adapter: Location | None = None,
) -> Any:
    model: Any = checkpoint
    if isinstance(checkpoint, str | os.PathLike):
        if is_checkpoint(folder := locate(checkpoint)):
            model = load(folder, device, dtype, compute=compute)
        elif compute is not None:
            raise QuantkitError(f"--compute is for a quantized model, and {checkpoint} is dense")
        else:
            model = load_dense(folder, device, dtype)
        if adapter is not None:
            _attach(model, Adapter(locate(adapter)))
    elif adapter is not None:
        raise QuantkitError("adapter applies to a checkpoint; add it to a model with PEFT")
    elif compute is not None:
        raise QuantkitError("compute applies to a checkpoint; give it to quantkit.load instead")
    elif device is not None or dtype is not None:
        raise QuantkitError("device and dtype apply to a checkpoint; move a model with .to()")
    if not (hasattr(model, "generate") and model.main_input_name == "input_ids"):
        raise QuantkitError(f"{type(model).__name__} does not generate text from text")
    return model


def _attach(model: Any, adapter: Adapter) -> None:
    """Unmerged, since merging would round the packed weights again. It takes the model's dtype."""
    try:
        peft = import_module("peft")
    except ImportError as error:
        raise QuantkitError(f"an adapter needs peft ({error}); pip install it") from None
    remedy = "check its base model, or merge it with `quantkit quantize --adapter`"
    try:
        config = peft.LoraConfig.from_peft_type(**adapter.settings)
        tuned = peft.PeftModel(model, config, autocast_adapter_dtype=False)
        result = tuned.load_adapter(adapter.folder, "default", autocast_adapter_dtype=False)
    except (ValueError, RuntimeError, KeyError) as error:
        adapter.refuse(f"it does not fit the model ({str(error)[:200]})", remedy)
    # PEFT would go on without these.
    if keys := [*result.unexpected_keys, *result.missing_keys]:
        adapter.refuse(f"it and the model do not both have {keys[0]}", remedy)
    if (path := adapter.folder / "generation_config.json").is_file():
        model.generation_config = GenerationConfig.from_dict(read_json(path))
    model.eval()


def open_draft(draft: Any, model: Any, tokenizer: Any) -> Any:
    """None, "lookup" or a model."""
    if draft is None or draft == "lookup":
        return draft
    if isinstance(draft, str | os.PathLike):
        draft = open_model(draft, model.device, model.dtype, None)
    if tokenizer and (own := find_tokenizer(draft)):
        words, theirs = tokenizer.get_vocab(), own.get_vocab()
        if 2 * len(words.items() & theirs.items()) < len(words):
            raise QuantkitError(
                "the draft has another tokenizer than the model, so it cannot guess"
            )
    return draft


def find_tokenizer(model: PreTrainedModel, adapter: Location | None = None) -> Any:
    """The one beside the model. Its files are looked for, or transformers makes an empty one."""
    folder = model.name_or_path
    names = "tokenizer.json", "tokenizer_config.json", "vocab.json", "vocab.txt"
    if not (folder and any(os.path.isfile(os.path.join(folder, name)) for name in names)):
        return None
    files = Origin(folder).side_files()
    if adapter is not None:
        files, _ = with_tokenizer_of(locate(adapter), files)
    return load_tokenizer(Path(folder), "generating", side_files=files)
