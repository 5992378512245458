"""Read compressed-tensors' packed formats.

Integers lie in int32 words: `weight_packed` is [N, K * bits / 32], packed along K, and
`weight_zero_point` is packed along N. fp4.py has the layout of 4-bit floats.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from quantkit.formats import foreign, fp4
from quantkit.formats.foreign import (
    ForeignWeight,
    Module,
    Modules,
    Tensors,
    part,
    unpack_words,
)
from quantkit.schemes import PER_CHANNEL, Scheme
from quantkit.sizes import ceil_div

METHOD, FORMAT = "compressed-tensors", "pack-quantized"  # a float's name goes before the latter
CODES, SCALE, ZERO, SHAPE = "weight_packed", "weight_scale", "weight_zero_point", "weight_shape"
GLOBAL_SCALE = "weight_global_scale"  # it divides
_INDICES = (torch.int32, torch.int64)


def read(tensors: Tensors, config: Mapping[str, Any], modules: Modules) -> Iterator[ForeignWeight]:
    groups = list((config.get("config_groups") or {}).values())
    for module in foreign.modules_with(tensors, CODES):
        group = _group_of(module, modules[module], groups)
        kind = (group.get("format") or config["format"]).removesuffix(f"-{FORMAT}")
        if kind in fp4.SCALE_DTYPES:
            yield fp4.read_layer(tensors, module, kind, CODES, GLOBAL_SCALE, divides=True)
        else:
            yield _read_layer(tensors, module, group["weights"])


def _group_of(module: str, built: Module, groups: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
    """A target that is the module's name wins over a pattern, and that over a class's name."""

    def rank(target: str) -> int:
        if target.startswith("re:"):
            return 2 * any(re.match(target[3:], name) for name in (module, built.name))
        return 3 if target in (module, built.name) else target == built.kind

    best = max(groups, key=lambda group: max(map(rank, group["targets"])), default=None)
    if best is None or (len(groups) > 1 and not any(map(rank, best["targets"]))):
        foreign.refuse(module, "no group of the quantization config targets it")
    return best


def _read_layer(tensors: Tensors, module: str, scheme: Mapping[str, Any]) -> ForeignWeight:
    kind, strategy, bits = scheme.get("type", "int"), scheme.get("strategy"), scheme["num_bits"]
    if kind != "int" or strategy not in ("group", "channel"):
        foreign.refuse(module, f"it is {kind} per {strategy}, not int per group or channel")
    group_size = scheme.get("group_size") if strategy == "group" else PER_CHANNEL
    foreign.check_scheme(module, bits, group_size, Scheme.widths())
    assert isinstance(group_size, int)
    n, k = part(tensors, f"{module}.{SHAPE}", (2,), _INDICES).whole().tolist()
    if min(n, k) < 1:
        foreign.refuse(module, f"its {SHAPE} is {[n, k]}; fetch the checkpoint again")
    words, groups = ceil_div(k * bits, 32), foreign.count_groups(k, group_size)
    codes = part(tensors, f"{module}.{CODES}", (n, words), (torch.int32,))
    scales = part(tensors, f"{module}.{SCALE}", (n, groups))
    symmetric, key = scheme.get("symmetric", True), f"{module}.{ZERO}"
    column_groups = None
    if f"{module}.weight_g_idx" in tensors or scheme.get("actorder") in ("group", "dynamic", True):
        column_groups = part(tensors, f"{module}.weight_g_idx", (k,), _INDICES)

    def read_codes(start: int, stop: int) -> Tensor:
        return unpack_words(codes.read(start * words, words, stop - start, words), bits)[:, :k]

    def read_zeros() -> Tensor:
        if key in tensors and tensors[key].spec.dtype == torch.int8:  # as early versions have it
            signed = part(tensors, key, (n, groups), (torch.int8,)).whole()
            return signed.view(torch.uint8).add(1 << (bits - 1))
        packed = part(tensors, key, (ceil_div(n * bits, 32), groups), (torch.int32,)).whole()
        return unpack_words(packed.t(), bits)[:, :n].t()

    return ForeignWeight(
        f"{module}.weight",
        (n, k),
        f"int{bits}",
        group_size,
        symmetric,
        scales.spec.dtype,
        foreign.keys_of(module, CODES, SCALE, ZERO, SHAPE, "weight_g_idx"),
        read_codes,
        scales.whole,
        read_zeros if key in tensors or not symmetric else None,
        column_groups,
    )
