"""Read the 4-bit weights of bitsandbytes as dense values, a block at a time.

The flattened weight has two codes in a byte, the first in the high nibble. Each picks one of 16
levels, which its block's `absmax` multiplies. Nested, `absmax` is such codes too, of 8 bits, plus
an offset. The library takes only whole tensors, and may ask the Hub for a kernel on its import.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from quantkit.checkpoint.sources.quantized import LOSS_IS_THERE
from quantkit.checkpoint.tensor_file import (
    DerivedTensor,
    StoredTensor,
    TensorSpec,
    as_bytes,
    parse_json,
)
from quantkit.devices import dtype_name
from quantkit.errors import QuantkitError
from quantkit.sizes import ceil_div
from quantkit.weight import FLOAT_DTYPES

_STATE = ".quant_state.bitsandbytes__"  # then nf4 or fp4
_DTYPES = {dtype_name(dtype): dtype for dtype in FLOAT_DTYPES}
# These models have Conv1D layers, whose [K, N] weights transformers hands to the library as [N, K].
_CONV1D_MODELS = "gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp", "clvp_decoder"
_CONV1D_WEIGHTS = ".c_attn.weight", ".q_attn.weight", ".c_proj.weight", ".c_fc.weight"


@dataclass(frozen=True)
class _Blocks:
    """What turns codes into values: the `levels`, and a scale for each `size` codes."""

    levels: StoredTensor
    scales: StoredTensor
    size: int

    def reach(self, start: int, count: int) -> tuple[int, int]:
        """The first scale of these codes, and how many they have."""
        return start // self.size, ceil_div(start + count, self.size) - start // self.size

    def values(self, codes: Tensor, start: int, scales: Tensor) -> Tensor:
        places = torch.arange(len(codes), device="cpu").add_(start % self.size) // self.size
        return self.levels.whole().index_select(0, codes.int()).mul_(scales[places])


@dataclass(frozen=True)
class _Weight(DerivedTensor):
    codes: StoredTensor  # as bytes
    blocks: _Blocks
    nested: _Blocks | None
    offset: float

    def window(self, rows: range, columns: range) -> Tensor:
        start, count = rows.start * self.spec.shape[-1], len(rows) * self.spec.shape[-1]
        data = self.codes.read(start // 2, ceil_div(start % 2 + count, 2))[0]
        codes = torch.stack([data >> 4, data & 15], 1).flatten()[start % 2 :][:count]
        first, many = self.blocks.reach(start, count)
        scales = self.blocks.scales.read(first, many)[0]
        if nested := self.nested:
            outer = nested.scales.read(*nested.reach(first, many))[0]
            scales = nested.values(scales, first, outer).add_(self.offset)
        values = self.blocks.values(codes, start, scales).view(len(rows), -1)
        return values[:, columns.start : columns.stop].to(self.spec.dtype).contiguous()


@dataclass(frozen=True)
class _Transposed(DerivedTensor):
    weight: _Weight

    def window(self, rows: range, columns: range) -> Tensor:
        return self.weight.window(columns, rows).t().contiguous()


def as_dense(
    stored: Mapping[str, StoredTensor], config: Mapping[str, Any]
) -> tuple[dict[str, StoredTensor], list[str]]:
    """The tensors with each 4-bit weight and its state made one, and what the user should know."""
    tensors, states = dict(stored), [key for key in stored if _STATE in key]
    parts = [part for part in (config, *config.values()) if isinstance(part, Mapping)]
    has_conv1d = any(part.get("model_type") in _CONV1D_MODELS for part in parts)
    for key in states:
        name = key.partition(_STATE)[0]
        try:
            tensors[name] = weight = _take_weight(tensors, name, tensors.pop(key))
        except (KeyError, TypeError, ValueError) as error:
            raise QuantkitError(
                f"{name} is no whole bitsandbytes weight ({error!r:.200}); fetch it again"
            ) from None
        if has_conv1d and name.endswith(_CONV1D_WEIGHTS):
            spec = replace(weight.spec, shape=weight.spec.shape[::-1])
            tensors[name] = _Transposed(spec, weight.path, 0, weight)
    note = f"{len(states)} 4-bit weights of bitsandbytes were dequantized. {LOSS_IS_THERE}"
    return tensors, [note] if states else []


def _take_weight(tensors: dict[str, StoredTensor], name: str, settings: StoredTensor) -> _Weight:
    """Its parts leave `tensors`."""
    state = parse_json(bytes(as_bytes(settings.whole())), "its state")
    spec, is_nested = (
        TensorSpec(_DTYPES[state["dtype"]], (*state["shape"],)),
        "nested_offset" in state,
    )
    sizes = *spec.shape, state["blocksize"], state.get("nested_blocksize", 1)
    if not spec.shape or any(type(size) is not int or size < 1 for size in sizes):
        raise ValueError(f"its shape and block sizes are {sizes}")

    def take(part: str, dtype: torch.dtype, count: int) -> StoredTensor:
        if (found := tensors.pop(f"{name}.{part}")).spec != TensorSpec(dtype, (count,)):
            raise ValueError(f"its {part} is {found.spec}")
        return found

    def take_blocks(prefix: str, levels: int, codes: int, dtype: torch.dtype) -> _Blocks:
        size = state[f"{prefix}blocksize"]
        table = take(f"{prefix}quant_map", torch.float32, levels)
        return _Blocks(table, take(f"{prefix}absmax", dtype, ceil_div(codes, size)), size)

    codes = tensors[name]  # FSDP stores its bytes as floats
    if codes.spec.nbytes != ceil_div(spec.numel, 2):
        raise ValueError(f"{codes.spec} does not hold {spec}")
    codes = replace(codes, spec=TensorSpec(torch.uint8, (codes.spec.nbytes,)))
    blocks = take_blocks("", 16, spec.numel, torch.uint8 if is_nested else torch.float32)
    count = blocks.scales.spec.numel
    nested = take_blocks("nested_", 256, count, torch.float32) if is_nested else None
    return _Weight(spec, codes.path, 0, codes, blocks, nested, float(state.get("nested_offset", 0)))
