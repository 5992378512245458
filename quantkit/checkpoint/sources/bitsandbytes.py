"""Read the 4-bit weights of bitsandbytes as the dense values that its library gives."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from threading import Lock
from typing import Any

import torch
from torch import Tensor

from quantkit.checkpoint.sources.quantized import LOSS_IS_THERE, library
from quantkit.checkpoint.tensor_file import DerivedTensor, StoredTensor, TensorSpec
from quantkit.errors import QuantkitError
from quantkit.sizes import ceil_div

_STATE = ".quant_state.bitsandbytes__"  # then nf4 or fp4
_PARTS = "absmax", "quant_map", "nested_absmax", "nested_quant_map"
_ONE_AT_A_TIME = Lock()  # threads read blocks of the same weight


@dataclass(frozen=True)
class _Weight(DerivedTensor):
    codes: StoredTensor
    state: tuple[tuple[str, StoredTensor], ...]

    def window(self, rows: range, columns: range) -> Tensor:
        with _ONE_AT_A_TIME:
            whole = _dequantized(self, self.path.stat().st_mtime_ns)
        return whole[rows.start : rows.stop, columns.start : columns.stop].clone()


@lru_cache(2)
def _dequantized(weight: _Weight, modified: int) -> Tensor:
    """The library takes only whole tensors. `modified` keeps a rewritten file out of the cache."""
    codes = weight.codes.whole().view(-1).view(torch.uint8)[:, None]
    values: Tensor = _functional().dequantize_4bit(codes, _read_state(weight.state))
    return values.reshape(-1, weight.spec.shape[-1])


def _functional() -> Any:
    return library("bitsandbytes").functional


def _read_state(state: tuple[tuple[str, StoredTensor], ...]) -> Any:
    parts = {name: tensor.whole() for name, tensor in state}
    return _functional().QuantState.from_dict(parts, torch.device("cpu"))


def as_dense(stored: Mapping[str, StoredTensor]) -> tuple[dict[str, StoredTensor], list[str]]:
    """The tensors with each 4-bit weight and its state made one, and what the user should know."""
    tensors, states = dict(stored), [key for key in stored if _STATE in key]
    for key in states:
        name = key.partition(_STATE)[0]
        keys = [key, *(f"{name}.{part}" for part in _PARTS)]
        state = tuple((k.removeprefix(f"{name}."), tensors.pop(k)) for k in keys if k in tensors)
        try:
            tensors[name] = _checked(stored[name], state)
        except QuantkitError:
            raise
        except Exception as error:  # the library asserts, or stumbles on what is missing
            raise QuantkitError(
                f"{name} is no whole bitsandbytes weight ({error!r:.200}); fetch it again"
            ) from None
    note = f"{len(states)} 4-bit weights of bitsandbytes were dequantized. {LOSS_IS_THERE}"
    return tensors, [note] if states else []


def _checked(codes: StoredTensor, state: tuple[tuple[str, StoredTensor], ...]) -> _Weight:
    """The library's kernels trust the state's shape, and would read past shorter tensors."""
    found = _read_state(state)
    spec = TensorSpec(found.dtype, tuple(found.shape))
    blocks = ceil_div(spec.numel, found.blocksize)
    sizes = [(codes.spec.nbytes, ceil_div(spec.numel, 2)), (found.absmax.numel(), blocks)]
    if inner := found.state2:
        sizes += [(inner.absmax.numel(), ceil_div(blocks, inner.blocksize)), (len(inner.code), 256)]
    if any(size != wanted for size, wanted in sizes) or found.absmax.is_floating_point() == bool(
        inner
    ):
        raise ValueError(f"its parts do not make {spec}")
    return _Weight(spec, codes.path, 0, codes, state)
