"""Read FP8 weights as the dense values they stand for, and refuse every other quantized source."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quantkit.checkpoint.sources.quantized import (
    USE_THE_ORIGINAL,
    advice,
    importer_of,
    quantization_settings,
    settings_in,
)
from quantkit.checkpoint.tensor_file import DerivedTensor, StoredTensor, TensorSpec
from quantkit.devices import dtype_name
from quantkit.errors import QuantkitError
from quantkit.sizes import ceil_div

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_PACKED_NAMES = (".qweight", ".weight_packed", ".W_q", "_proj_blocks", ".blocks", ".absmax", ".SCB")
ACTIVATION_SCALES = (
    *("input_scale", "input_scale_ub", "output_scale", "activation_scale", ".scale_input"),
    "input_global_scale",
    *(".q_scale", ".k_scale", ".v_scale", ".kv_scale"),
)


@dataclass(frozen=True)
class ScaledTensor(DerivedTensor):
    """`codes` times `scales`, a [matrices, row blocks, column blocks] `grid` of `block` values."""

    codes: StoredTensor
    scales: StoredTensor
    grid: tuple[int, ...]
    block: tuple[int, ...]

    def window(self, rows: range, columns: range) -> Tensor:
        height, width = (1, *self.spec.shape)[-2:]
        codes = self.codes.read(rows.start * width + columns.start, len(columns), len(rows), width)
        row_ids = torch.arange(rows.start, rows.stop, device="cpu")
        bands = (
            row_ids // height // self.block[0] * self.grid[1] + row_ids % height // self.block[1]
        )
        first, last = int(bands.min()), int(bands.max())
        scales = self.scales.read(first * self.grid[2], (last + 1 - first) * self.grid[2])
        if scales.dtype == torch.uint8:  # powers of two, as their exponents alone
            scales = scales.view(torch.float8_e8m0fnu)
        scales = scales.float().view(-1, self.grid[2])
        if self.grid[2] > 1:
            scales = scales[:, torch.arange(columns.start, columns.stop) // self.block[2]]
        # A table, because torch widens FP8 one value at a time on a CPU.
        table = torch.arange(256, dtype=torch.uint8, device="cpu").view(codes.dtype).float()
        values = table.index_select(0, codes.view(torch.uint8).flatten().int()).view(codes.shape)
        return values.mul_(scales[bands - first]).to(self.spec.dtype)


def declared_dtype(config: Mapping[str, Any]) -> torch.dtype:
    declared = config.get("dtype") or config.get("torch_dtype")
    return {"float16": torch.float16, "float32": torch.float32}.get(str(declared), torch.bfloat16)


def as_dense(
    stored: Mapping[str, StoredTensor], config: Mapping[str, Any], path: Path
) -> tuple[dict[str, StoredTensor], list[str]]:
    """The tensors with each FP8 weight and its scales made one, and what the user should know."""
    tensors, used, dtype = dict(stored), set(), declared_dtype(config)
    for name, tensor in stored.items():
        scale = next((key for key in _scale_names(name) if key in stored), None)
        is_integer = not tensor.spec.dtype.is_floating_point
        if is_integer and (scale or name.endswith(_PACKED_NAMES)):
            raise _already_quantized(path, f"{name} is {tensor.spec}")
        if name.endswith(("weight_zero_point", ".absmax", ".SCB")):
            raise _already_quantized(path, f"it holds {name}")
        if tensor.spec.dtype in _FP8 and scale:
            grid, block = _blocks(name, tensor.spec, stored[scale].spec, config)
            spec = TensorSpec(dtype, tensor.spec.shape)
            tensors[name] = ScaledTensor(spec, tensor.path, 0, tensor, stored[scale], grid, block)
            used.add(scale)
    for name, tensor in tensors.items():
        if tensor.spec.dtype in _FP8 and name not in used:
            raise QuantkitError(
                f"{name} in {tensor.path} is FP8, but has no scale such as {name}_scale; "
                "name the folder with all the shards, or use the dense original"
            )
    _refuse_companions(tensors, used)
    if not used:
        return tensors, []
    note = f"{len(used)} FP8 weights were read as {dtype_name(dtype)}"
    used |= {name for name in tensors if name.endswith(ACTIVATION_SCALES)}
    kept = {name: tensor for name, tensor in tensors.items() if name not in used}
    return kept, [f"{note}; scales for activations were dropped."]


def _refuse_companions(tensors: Mapping[str, StoredTensor], scales: set[str]) -> None:
    """Anything else that stands beside an FP8 weight may change what its values are."""
    weights = [name for name, tensor in tensors.items() if isinstance(tensor, ScaledTensor)]
    owners = {name.removesuffix(".weight"): name for name in weights}
    for name in tensors.keys() - scales - {*weights} if weights else ():
        if not name.endswith(("bias", *ACTIVATION_SCALES)):
            for mark in re.finditer("[._]", name):
                owner = owners.get(stem := name[: mark.start()])
                if owner and (mark[0] == "." or owner == stem):
                    raise QuantkitError(
                        f"{owner} is FP8, and what {name} does to it is not known; "
                        "use the dense original"
                    )


def _already_quantized(path: Path, evidence: str) -> QuantkitError:
    settings = quantization_settings(path) if path.is_dir() else {}
    step = advice(settings, path) if importer_of(settings) else USE_THE_ORIGINAL
    return QuantkitError(f"{path} is already quantized ({evidence}); {step}")


def _scale_names(name: str) -> list[str]:
    """Despite its name, `_scale_inv` multiplies too."""
    names = [name + "_scale_inv", name + "_scale"]
    if name.endswith(".weight"):
        names += [name.removesuffix("weight") + s for s in ("scale", "scales", "scale_weight")]
    return names


def _blocks(
    name: str, codes: TensorSpec, scales: TensorSpec, config: Mapping[str, Any]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The grid of scales and the extent of one, each as (matrices, rows, columns)."""
    rank = len(codes.shape)
    # Scales of a lower rank go with the leading axes: one per expert, or one per channel.
    grid = (*(scales.shape if scales.numel > 1 else ()), *[1] * rank)[:rank]
    shape, grid = (1, 1, 1, *codes.shape)[-3:], (1, 1, 1, *grid)[-3:]
    declared = [1, *(_declared_block(settings_in(config)) or (None, None))]
    block = tuple(map(_extent, shape, grid, declared))
    fits = rank <= 3 and grid[0] * grid[1] * grid[2] == scales.numel > 0 and all(block)
    if not fits or not (scales.dtype.is_floating_point or scales.dtype == torch.uint8):
        raise QuantkitError(
            f"{name} is {codes}, and its scales, {scales}, do not say which values each serves; "
            "give quantization_config.weight_block_size in config.json, or use the dense original"
        )
    return grid, block


def _extent(size: int, count: int, declared: int | None) -> int:
    """How many of `size` values each of `count` scales serves, or 0 if that is not certain."""
    if count in (1, size):
        return size // max(count, 1)
    candidates = {declared} if declared else {128, size // count if size % count == 0 else 128}
    fitting = [extent for extent in candidates if ceil_div(size, extent) == count]
    return fitting[0] if len(fitting) == 1 else 0


def _declared_block(settings: Mapping[str, Any]) -> Sequence[int] | None:
    groups = settings.get("config_groups")
    for place in (settings, *(groups.values() if isinstance(groups, dict) else ())):
        match place:
            case {"weight_block_size": [int(n), int(k)]} if min(n, k) > 0:
                return n, k
            case {"weights": {"num_bits": int(bits)}} if bits != 8:  # packed layers beside FP8
                continue
            case {"weights": {"block_structure": [int(n), int(k)]}} if min(n, k) > 0:
                return n, k
            case {"weights": {"group_size": int(k)}} if k > 0:
                return 1, k
    return None
