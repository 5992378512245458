"""Read GPTQ checkpoints, versions 1 and 2: `qweight` is [K * bits / 32, N], packed along K."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from quantkit.checkpoint.sources.quantized import GPTQ_WIDTHS, gptq_layout
from quantkit.checkpoint.tensor_file import StoredTensor
from quantkit.formats import foreign
from quantkit.formats.foreign import (
    WORD_DTYPES,
    ForeignWeight,
    Modules,
    Tensors,
    part,
    unpack_words,
)
from quantkit.sizes import ceil_div

_ADVICE = (
    'version 1 stores zero - 1, and some files that say "gptq" are really version 2; '
    'if so, set "checkpoint_format" to "gptq_v2" in the config'
)
_OLD_INT3_OFFSETS = 0x24924924, 0x92492492, 0x49249249  # of three words in turn


def read(tensors: Tensors, config: Mapping[str, Any], modules: Modules) -> Iterator[ForeignWeight]:
    for module in foreign.modules_with(tensors, "qweight"):
        overrides = _overrides((module, modules[module].name), config)
        yield _read_layer(tensors, module, {**config, **overrides}, gptq_layout(config))


def _overrides(names: tuple[str, str], config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Those of the first pattern under `dynamic` that matches. A "-:" pattern means dense."""
    for pattern, settings in (config.get("dynamic") or {}).items():
        if any(re.match(pattern.removeprefix("+:").removeprefix("-:"), name) for name in names):
            return {} if pattern.startswith("-:") else settings
    return {}


def _read_layer(
    tensors: Tensors, module: str, config: Mapping[str, Any], layout: str
) -> ForeignWeight:
    bits, group_size = config.get("bits", 4), config.get("group_size", 128)
    foreign.check_scheme(module, bits, group_size, GPTQ_WIDTHS)
    dtypes = WORD_DTYPES[:1] if bits == 3 else WORD_DTYPES
    codes = part(tensors, f"{module}.qweight", (None, None), dtypes)
    (rows, n), word = codes.spec.shape, 8 * codes.spec.dtype.itemsize
    k, column_groups = rows * word // bits, None
    if f"{module}.g_idx" in tensors or config.get("desc_act"):
        column_groups = part(tensors, f"{module}.g_idx", (None,), (torch.int32, torch.int64))
        k = column_groups.spec.numel
        part(tensors, f"{module}.qweight", (ceil_div(k * bits, word), n), dtypes)
    groups = foreign.count_groups(k, group_size)
    scales = part(tensors, f"{module}.scales", (groups, n))
    zeros = part(
        tensors, f"{module}.qzeros", (groups, ceil_div(n * bits, word)), (codes.spec.dtype,)
    )

    def read_codes(start: int, stop: int) -> Tensor:
        return unpack_words(codes.read(start, stop - start, rows, n).t(), bits)[:, :k]

    def read_zeros() -> Tensor:
        if layout == "gptq_v2":
            return unpack_words(zeros.whole(), bits)[:, :n].t()
        return _add_one(module, zeros, bits, config)[:, :n].t()

    return ForeignWeight(
        f"{module}.weight",
        (n, k),
        f"int{bits}",
        group_size,
        bool(config.get("sym", True)),
        scales.spec.dtype,
        foreign.keys_of(module, "qweight", "qzeros", "scales", "g_idx"),
        read_codes,
        lambda: scales.whole().t(),
        read_zeros,
        column_groups,
        _ADVICE if layout == "gptq" else ForeignWeight.zeros_advice,
    )


def _add_one(module: str, zeros: StoredTensor, bits: int, config: Mapping[str, Any]) -> Tensor:
    """Version 1 stores zero - 1, so a field of all ones is a zero point of 0 that wrapped around.

    GPTQModel up to 7.7 subtracts from the whole word, so there such a field has borrowed from the
    next. Other writers subtract from each field, or set every higher field to ones. For 3 bits,
    older versions of GPTQModel subtract words that are not a one in each field.
    """
    words, version = zeros.whole(), re.search(r"gptqmodel:(\d+)\.(\d+)", str(config.get("meta")))
    fields, all_ones = unpack_words(words, bits), (1 << bits) - 1
    if bits == 3:
        offsets = torch.tensor(_OLD_INT3_OFFSETS)[torch.arange(words.shape[1]) % 3]
        if ((restored := unpack_words((words + offsets).int(), 3)) == 4).all():
            return restored
        has_wrapped = bool(version or (fields == all_ones).any())
    elif version and (int(version[1]), int(version[2])) <= (7, 7):
        ones = torch.full((words.itemsize,), 0x11 if bits == 4 else 1, dtype=torch.uint8)
        return unpack_words(words + ones.view(words.dtype), bits)
    else:  # a word's top field has no next
        has_wrapped = bool((fields.view(*words.shape, -1)[..., :-1] == all_ones).any())
    if has_wrapped and not config.get("sym", True):  # a symmetric one is refused for any such
        foreign.refuse(
            module,
            "its zero points are ambiguous, since writers of GPTQ's version 1 store them in "
            "different ways, and the config does not say which wrote it; save it as gptq_v2 with "
            "the tool that made it, or quantize the original",
        )
    return (fields + 1) & all_ones
