"""What `from_pretrained` finds: it opens checkpoints, or packs a dense model as it reads it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from quantkit.checkpoint.manifest import FORMAT_NAME, Entry, PackedEntry, split_parts
from quantkit.checkpoint.sources import fp8
from quantkit.checkpoint.sources.source import read_weights
from quantkit.decoding import fast_path
from quantkit.devices import dtype_name
from quantkit.errors import QuantkitError
from quantkit.hf.in_memory import weights_of
from quantkit.hf.quantizer import QuantkitQuantizer
from quantkit.models.skeleton import Skeleton
from quantkit.quantization.calibrating import calibrate_in_memory
from quantkit.quantization.options import Recipe
from quantkit.quantization.plan import plan
from quantkit.quantization.writing import packed_pieces
from quantkit.schemes import DEFAULT_BITS, Scheme

_FUSE = ContextVar("fuse", default=True)  # from_pretrained passes a quantizer no options


class QuantkitConfig(QuantizationConfigMixin):
    """The options of `quantize_model`, as a `quantization_config` for `from_pretrained`."""

    def __init__(
        self,
        bits: int = DEFAULT_BITS,
        group_size: int | None = None,
        method: str = "rtn",
        zero_point: bool = False,
        *,
        scheme: str | None = None,
        embeddings: int | str | None = None,
        overrides: Mapping[str, str] | None = None,
        dtype: torch.dtype | str | None = None,
    ) -> None:
        self.quant_method = FORMAT_NAME  # type: ignore[assignment]
        Scheme.chosen(scheme, bits, group_size, zero_point)  # it refuses both at once
        self.scheme, self.bits, self.group_size = scheme, bits, group_size
        self.method, self.zero_point = method, zero_point
        self.embeddings, self.overrides = embeddings, overrides and dict(overrides)
        self.dtype = dtype_name(dtype) if isinstance(dtype, torch.dtype) else dtype
        self.recipe()  # it checks them
        register_with_transformers()

    def recipe(self) -> Recipe:
        """A checkpoint's config has both a scheme and its bits."""
        names: tuple[str, ...] = (
            ("scheme",) if self.scheme else ("bits", "group_size", "zero_point")
        )
        names += ("method", "embeddings", "overrides", "dtype")
        return Recipe(**{name: getattr(self, name) for name in names})

    @classmethod
    def from_dict(cls, config_dict: Any, return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        """A checkpoint's only describes it: the shards say what is packed, and how."""
        config = cls()
        vars(config).update(config_dict)
        return (config, kwargs) if return_unused_kwargs else config


class _Quantizer(QuantkitQuantizer):
    def plan_dense(self, model: PreTrainedModel, files: list[Path]) -> dict[str, Entry]:
        stored = {key: t for file in files for key, t in read_weights(file)[0].items()}
        self._tensors, notes = fp8.as_dense(stored, {}, files[0])
        if notes:
            raise QuantkitError(f"{files[0]} holds FP8 weights; run `quantkit quantize` on it")
        specs = {key: tensor.spec for key, tensor in stored.items()}
        self.new_head = self.keys_of_another_head(model, specs)
        specs = {key: spec for key, spec in specs.items() if key not in self.new_head}
        roles, _ = Skeleton(model).roles_by_key({key: spec.shape for key, spec in specs.items()})
        options = self.quantization_config
        assert isinstance(options, QuantkitConfig)
        opened = partial(weights_of, model, lambda key: self._tensors[key].whole(), specs)
        with _outside_of_loading():
            entries, self._calibrated = calibrate_in_memory(
                plan(specs, roles, options.recipe()), options.recipe(), opened, self.device
            )
        return {entry.name: entry for entry in entries}

    def pack(self, entry: PackedEntry) -> dict[str, Tensor]:
        if entry.name in self._calibrated:
            found = split_parts(self._calibrated.pop(entry.name))
            return {entry.name + suffix: part for suffix, part in found.items()}
        parts = {
            s: torch.empty(p.numel, dtype=p.dtype, device="cpu") for s, p in entry.parts.items()
        }
        filled = dict.fromkeys(parts, 0)
        for piece in packed_pieces(entry, self._tensors[entry.name], self.device):
            for suffix, data in split_parts(piece).items():
                parts[suffix][filled[suffix] :][: data.numel()] = data.flatten()
                filled[suffix] += data.numel()
        return {entry.name + s: part.view(entry.parts[s].shape) for s, part in parts.items()}

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        super()._process_model_after_weight_loading(model, **kwargs)
        if _FUSE.get():
            fast_path.install(model)


@contextmanager
def _outside_of_loading() -> Iterator[None]:
    """from_pretrained makes new tensors on the meta device, in the model's dtype."""
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.device("cpu"):
            yield
    finally:
        torch.set_default_dtype(dtype)


@cache
def register_with_transformers() -> None:
    """Let `from_pretrained` open quantkit checkpoints. Calling it again does nothing."""
    register_quantization_config(FORMAT_NAME)(QuantkitConfig)
    register_quantizer(FORMAT_NAME)(_Quantizer)


@contextmanager
def fusing(fuse: bool) -> Iterator[None]:
    """Whether the models that load meanwhile get the fast path."""
    token = _FUSE.set(fuse)
    try:
        yield
    finally:
        _FUSE.reset(token)
