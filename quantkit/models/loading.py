"""Open a checkpoint as a transformers model whose weights stay packed."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from transformers import PreTrainedModel
from transformers.utils import logging

from quantkit.checkpoint.manifest import FORMAT_NAME, Entry
from quantkit.checkpoint.reader import load_weights
from quantkit.checkpoint.source import CONFIG, Location
from quantkit.checkpoint.tensor_file import read_json
from quantkit.errors import QuantkitError
from quantkit.models.architecture import model_class
from quantkit.models.fusing import fuse_model
from quantkit.models.quantizer import register_with_transformers
from quantkit.settings import choose_device, choose_dtype


def load(
    checkpoint: Location,
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
    *,
    device_map: str | Mapping[str, torch.device | str | int] | None = None,
    fuse: bool = True,
) -> PreTrainedModel:
    """The checkpoint's own transformers class, in eval mode, with every checksum checked.

    `device` defaults to the GPU if there is one. `dtype` is that of the activations and the dense
    weights, by default the source's; scales always keep their own.
    """
    place, compute_dtype = choose_device(device), choose_dtype(dtype)
    opened = load_weights(checkpoint)
    folder = opened.folder
    if not (folder / CONFIG).is_file():
        opened.refuse([f"{CONFIG} is missing"])
    config = read_json(folder / CONFIG)
    match config:
        case {"quantization_config": {"quant_method": method}} if method == FORMAT_NAME:
            cls = model_class(config)
        case _:
            opened.refuse([f"{CONFIG} has lost its quantization_config"])
    if cls is None:
        raise QuantkitError(
            f"{folder / CONFIG} names no model class that transformers knows; "
            "read the tensors with quantkit.load_weights"
        )
    if compute_dtype is None and not (config.get("dtype") or config.get("torch_dtype")):
        # transformers would take the first float tensor's, which may be a scale.
        compute_dtype = max(opened.entries.values(), key=_float_elements).source.dtype
    register_with_transformers()
    model: PreTrainedModel
    report: dict[str, set[str]]
    with _no_progress_bars():
        model, report = cls.from_pretrained(  # type: ignore[misc]
            folder,
            dtype=compute_dtype or "auto",
            device_map=device_map or {"": place},
            output_loading_info=True,
        )
    if missing := sorted(report["missing_keys"]):
        raise QuantkitError(
            f"{folder} lacks {len(missing)} tensors that {cls.__name__} needs, such as "
            f"{missing[0]}; quantize a complete source"
        )
    if fuse:
        fuse_model(model)
    return model


@contextmanager
def _no_progress_bars() -> Iterator[None]:
    previous = logging.set_tqdm_hook(lambda bar, args, kw: bar(*args, **kw | {"disable": True}))
    try:
        yield
    finally:
        logging.set_tqdm_hook(previous)


def _float_elements(entry: Entry) -> int:
    return entry.source.numel * entry.source.dtype.is_floating_point
