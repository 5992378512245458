"""Open a checkpoint as a transformers model whose weights stay packed."""

import shutil
import tempfile
import uuid
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.quantizers.auto import register_quantization_config, register_quantizer

from quantkit.checkpoint.files import CONFIG
from quantkit.checkpoint.manifest import FORMAT_NAME, Entry
from quantkit.checkpoint.reader import load_weights
from quantkit.checkpoint.sources.hub import Location
from quantkit.devices import choose_device, choose_dtype
from quantkit.errors import QuantkitError
from quantkit.generation import fast_path
from quantkit.hf.architecture import build_on_meta, model_class, no_progress_bars
from quantkit.hf.loadable import refuse_missing
from quantkit.hf.quantizer import QuantkitConfig, QuantkitQuantizer

_FUSE = ContextVar("fuse", default=True)  # from_pretrained passes a quantizer no options


class _FusingQuantizer(QuantkitQuantizer):
    def _process_model_after_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        super()._process_model_after_weight_loading(model, **kwargs)
        if _FUSE.get():
            fast_path.install(model)


@cache
def register_with_transformers() -> None:
    """Let `from_pretrained` open quantkit checkpoints. Calling it again does nothing."""
    register_quantization_config(FORMAT_NAME)(QuantkitConfig)
    register_quantizer(FORMAT_NAME)(_FusingQuantizer)


def load(
    checkpoint: Location,
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
    *,
    device_map: str | Mapping[str, torch.device | str | int] | None = None,
    fuse: bool = True,
    trust_remote_code: bool = False,
) -> PreTrainedModel:
    """The checkpoint's own transformers class, in eval mode, with every checksum checked.

    `device` defaults to the GPU if there is one. `dtype` is that of the activations and the dense
    weights, by default the source's; scales always keep their own. `device_map` is transformers':
    "auto", or a device for each part of the model.
    """
    if device is not None and device_map is not None:
        raise QuantkitError("pass a device or a device_map, not both")
    for part in device_map.values() if isinstance(device_map, Mapping) else ():
        if part != "disk":
            choose_device(f"cuda:{part}" if isinstance(part, int) else part)
    place, compute_dtype = choose_device(device), choose_dtype(dtype)
    opened = load_weights(checkpoint)
    folder = opened.folder
    config = opened.config()
    match config:
        case {"quantization_config": {"quant_method": method}} if method == FORMAT_NAME:
            cls = model_class(config, folder if trust_remote_code else None)
        case _:
            opened.refuse([f"{CONFIG} has lost its quantization_config"])
    if cls is None:
        raise QuantkitError(
            f"{folder / CONFIG} names no model class that transformers knows; "
            "read the tensors with quantkit.load_weights, or pass trust_remote_code for its own"
        )
    build_on_meta(cls, config)  # explains a bad config
    if compute_dtype is None and not (config.get("dtype") or config.get("torch_dtype")):
        # transformers would take the first float tensor's, which may be a scale.
        compute_dtype = max(opened.entries.values(), key=_float_elements).source.dtype
    register_with_transformers()
    model: PreTrainedModel
    report: dict[str, set[str]]
    # Only made if the device_map sends something to disk.
    spill = Path(tempfile.gettempdir(), f"quantkit-{uuid.uuid4().hex}")
    with no_progress_bars(), _fusing(fuse):
        model, report = cls.from_pretrained(  # type: ignore[misc]
            folder,
            dtype=compute_dtype or "auto",
            device_map=device_map or {"": place},
            offload_folder=spill,
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
        )
    weakref.finalize(model, shutil.rmtree, spill, ignore_errors=True)
    refuse_missing(model, list(report["missing_keys"]))
    return model


@contextmanager
def _fusing(fuse: bool) -> Iterator[None]:
    token = _FUSE.set(fuse)
    try:
        yield
    finally:
        _FUSE.reset(token)


def _float_elements(entry: Entry) -> int:
    return entry.source.numel * entry.source.dtype.is_floating_point
