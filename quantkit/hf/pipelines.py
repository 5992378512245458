"""Open and save a diffusers pipeline whose large components are packed."""

import shutil
from collections.abc import Callable
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights

from quantkit.checkpoint.files import (
    DIFFUSERS_CLASS,
    PIPELINE,
    WEIGHT_SUFFIXES,
    Location,
    as_path,
    read_config,
)
from quantkit.checkpoint.ownership import is_checkpoint, replaceable_files
from quantkit.checkpoint.pipeline import Pipeline
from quantkit.checkpoint.reader import load_weights
from quantkit.checkpoint.sources.source import plain_config
from quantkit.checkpoint.staging import staged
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
    whole.__class__ = _saving_safely(type(whole))  # type: ignore[arg-type]
    return whole.to(device)


@cache
def _saving_safely(cls: Any) -> type:
    """A subclass, since a method kept on the pipeline would keep its memory after `del`."""
    methods = {"save_pretrained": _save, "__reduce__": lambda self: (_blank, (cls,), vars(self))}
    return type(cls.__name__, (cls,), methods | {"__module__": cls.__module__})


def _blank(cls: Any) -> Any:
    return object.__new__(_saving_safely(cls))


def _save(pipeline: Any, save_directory: Location, *args: Any, **options: Any) -> None:
    """diffusers would write over one component after another, and leave our checksums stale."""
    if options.get("push_to_hub"):
        raise QuantkitError("a quantized pipeline saves without push_to_hub")
    folder = as_path(save_directory)
    replaces = (folder / PIPELINE).exists()
    if replaces and not any(map(is_checkpoint, folder.iterdir())):
        raise QuantkitError(
            f"{folder} holds a dense pipeline; saving there would destroy it, so choose another"
        )
    parts = (part for part in pipeline.components.values() if isinstance(part, torch.nn.Module))
    nbytes = sum(p.nbytes for part in parts for p in part.parameters())
    with staged(folder, [] if replaces else None, True, nbytes) as new:
        super(type(pipeline), pipeline).save_pretrained(new, *args, **options)
        for path in replaceable_files(folder) if replaces else ():  # such as the card
            copy = new / path.relative_to(folder)
            if not (copy.exists() or path.name.endswith((*WEIGHT_SUFFIXES, ".index.json"))):
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, copy)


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
