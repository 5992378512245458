"""Open a checkpoint as a transformers model whose weights stay packed."""

import shutil
import tempfile
import uuid
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.utils import logging

from quantkit.checkpoint.files import CONFIG, DIFFUSERS_CLASS, Location
from quantkit.checkpoint.manifest import FORMAT_NAME, Entry
from quantkit.checkpoint.pipeline import Pipeline
from quantkit.checkpoint.reader import load_weights
from quantkit.checkpoint.sources.hub import locate
from quantkit.checkpoint.sources.source import check_unpacked, open_stored
from quantkit.decoding import fast_path
from quantkit.devices import choose_device, choose_dtype
from quantkit.errors import QuantkitError, warn_once
from quantkit.hf.pipelines import load_component, load_pipeline
from quantkit.hf.plugin import fusing, register_with_transformers
from quantkit.models.classes import (
    classifier_class,
)
from quantkit.models.loadable import check_loadable
from quantkit.models.opening import as_model
from quantkit.models.skeleton import Skeleton
from quantkit.nn.experts import PackedExperts
from quantkit.nn.layers import PackedLayer
from quantkit.ops.linear.fp8 import check_compute

_OF_THE_HUB = "token", "cache_dir", "local_files_only", "force_download"


def load(
    checkpoint: Location,
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
    *,
    device_map: str | Mapping[str, torch.device | str | int] | None = None,
    fuse: bool = True,
    trust_remote_code: bool = False,
    revision: str | None = None,
    subfolder: str | None = None,
    compute: str | None = None,
    **options: Any,
) -> Any:
    """The checkpoint's own class in transformers or diffusers, with every checksum checked.

    `device` defaults to the GPU if there is one. `dtype` is that of the activations and the dense
    weights, by default the source's; scales always keep their own. `device_map` is transformers':
    "auto", or a device for each part of the model. `compute` is `ops.linear`'s. Other `options` go
    to `from_pretrained`, and `num_labels` gives a classifier with a new head.
    """
    check_compute(compute)
    if device is not None and device_map is not None:
        raise QuantkitError("pass a device or a device_map, not both")
    for part in device_map.values() if isinstance(device_map, Mapping) else ():
        if part != "disk":
            choose_device(f"cuda:{part}" if isinstance(part, int) else part)
    place, compute_dtype = choose_device(device), choose_dtype(options.pop("torch_dtype", dtype))
    of_the_hub = {name: options.pop(name) for name in _OF_THE_HUB if name in options}
    folder = locate(checkpoint, revision, subfolder, **of_the_hub)
    if pipeline := Pipeline.at(folder):
        if device_map is not None:
            raise QuantkitError("a pipeline takes a device; offload it with diffusers' own calls")
        each = partial(load, fuse=fuse, compute=compute, trust_remote_code=trust_remote_code)
        return load_pipeline(pipeline, place, compute_dtype, each, **options)
    config = (opened := load_weights(folder)).config()
    if DIFFUSERS_CLASS in config and "architectures" not in config:
        if device_map is not None or options:
            raise QuantkitError("a model of diffusers takes only a device, a dtype and compute")
        return _set_compute(load_component(folder, place, compute_dtype), compute)
    match config:
        case {"quantization_config": {"quant_method": method}} if method == FORMAT_NAME:
            skeleton = Skeleton.of(config, folder if trust_remote_code else None)
        case _:
            opened.refuse([f"{CONFIG} has lost its quantization_config"])
    if skeleton is None:
        raise QuantkitError(
            f"{folder / CONFIG} names no model class that transformers knows; "
            "read the tensors with quantkit.load_weights, or pass trust_remote_code for its own"
        )
    cls = type(skeleton.model)
    check_loadable(skeleton, opened.entries)  # so that nothing but a new head is left random
    if options.keys() & {"num_labels", "id2label"}:
        cls = classifier_class(cls, config)
    if compute_dtype is None and not (config.get("dtype") or config.get("torch_dtype")):
        # transformers would take the first float tensor's, which may be a scale.
        compute_dtype = max(opened.entries.values(), key=_float_elements).source.dtype
    register_with_transformers()
    model: PreTrainedModel
    # Only made if the device_map sends something to disk.
    spill = Path(tempfile.gettempdir(), f"quantkit-{uuid.uuid4().hex}")
    options.setdefault("offload_folder", spill)
    with _no_progress_bars(), fusing(fuse):
        try:
            model = cls.from_pretrained(
                folder,
                dtype=compute_dtype or "auto",
                device_map=device_map or {"": place},
                trust_remote_code=trust_remote_code,
                **options,
            )
        except TypeError as error:
            if not any(f"'{name}'" in str(error) for name in options):
                raise
            raise QuantkitError(f"transformers does not take this option: {error}") from None
    weakref.finalize(model, shutil.rmtree, spill, ignore_errors=True)
    return _set_compute(model, compute)


def _set_compute(model: torch.nn.Module, compute: str | None) -> torch.nn.Module:
    for layer in model.modules() if compute else ():
        if isinstance(layer, PackedExperts):
            warn_once(f"experts compute without {compute}, which only plain linear layers take")
        elif isinstance(layer, PackedLayer):
            layer.compute = compute
    return model


def load_dense(
    location: Location, device: torch.device | str | None, dtype: torch.dtype | str | None
) -> PreTrainedModel:
    """An ordinary model on the fast path, to compare a quantized one with."""
    place, compute_dtype = choose_device(device), choose_dtype(dtype)
    source = open_stored(location, lambda config, origin, _: check_unpacked(config, origin))
    if (skeleton := as_model(source).skeleton) is None:
        raise QuantkitError(f"{location} names no model class that transformers knows")
    check_loadable(skeleton, {k: Entry(k, t.spec, "") for k, t in source.tensors.items()})
    cls = type(skeleton.model)
    with _no_progress_bars():
        model = cls.from_pretrained(source.path, dtype=compute_dtype or "auto", device_map=place)
    fast_path.install(model)
    return model


def _float_elements(entry: Entry) -> int:
    return entry.source.numel * entry.source.dtype.is_floating_point


@contextmanager
def _no_progress_bars() -> Iterator[None]:
    previous = logging.set_tqdm_hook(lambda bar, args, kw: bar(*args, **kw | {"disable": True}))
    try:
        yield
    finally:
        logging.set_tqdm_hook(previous)
