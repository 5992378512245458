"""Open a diffusers pipeline whose large components are packed."""

from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights

from quantkit.checkpoint.files import DIFFUSERS_CLASS, read_config
from quantkit.checkpoint.pipeline import Pipeline
from quantkit.checkpoint.reader import load_weights
from quantkit.checkpoint.sources.source import plain_config
from quantkit.errors import QuantkitError
from quantkit.hf.modules import load_into
from quantkit.models.compat import forget_folder


def load_pipeline(
    pipeline: Pipeline,
    device: torch.device,
    dtype: torch.dtype | None,
    load: Callable[..., Any],
    **options: Any,
) -> Any:
    """`load` opens a component by its folder, device and dtype. `options` may give others."""
    dtype = dtype or _stored_dtype(pipeline.folder / pipeline.packed()[-1])
    packed = (name for name in pipeline.packed() if name not in options)
    parts = {name: load(pipeline.folder / name, device, dtype) for name in packed}
    whole = _diffusers().DiffusionPipeline.from_pretrained(
        pipeline.folder, torch_dtype=dtype, **parts, **options
    )
    for part in (whole, *whole.components.values()):
        if isinstance(part, _diffusers().ConfigMixin):
            forget_folder(part)
    return whole.to(device)


def load_component(folder: Path, device: torch.device, dtype: torch.dtype | None) -> Any:
    """One of diffusers' own models."""
    load_weights(folder).check_whole()
    config, diffusers = plain_config(read_config(folder)), _diffusers()
    cls: Any = getattr(diffusers, str(config[DIFFUSERS_CLASS]), None)
    if not (isinstance(cls, type) and issubclass(cls, diffusers.ModelMixin)):
        raise QuantkitError(
            f"diffusers has no model {config[DIFFUSERS_CLASS]!r}; upgrade it, or build the model "
            "and fill it with quantkit.load_into"
        )
    with init_empty_weights():
        model = cls.from_config(config)  # type: ignore[attr-defined]
    model = load_into(model, folder, device).eval()
    return model if dtype in (None, _stored_dtype(folder)) else model.to(dtype)


def _stored_dtype(folder: Path) -> torch.dtype:
    return max(load_weights(folder).entries.values(), key=lambda e: e.source.numel).source.dtype


def _diffusers() -> Any:
    try:
        return import_module("diffusers")
    except ImportError as error:
        raise QuantkitError(f"this model needs diffusers ({error}); pip install it") from None
