"""Read 4-bit floats: GPT-OSS's MXFP4 experts, ModelOpt's NVFP4, and compressed-tensors' of both.

All of them put two codes in a byte along K, the first in the low nibble.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from quantkit.checkpoint.tensor_file import StoredTensor
from quantkit.formats import foreign
from quantkit.formats.foreign import ForeignWeight, Modules, Tensors, part
from quantkit.schemes import Scheme

SCALE_DTYPES = {"mxfp4": torch.uint8, "nvfp4": torch.float8_e4m3fn}


def read_gpt_oss(tensors: Tensors, _: Mapping[str, Any], __: Modules) -> Iterator[ForeignWeight]:
    """`NAME_blocks` is [E, N, groups, 16], and `NAME_scales` is [E, N, groups]."""
    for name in (key.removesuffix("_blocks") for key in tensors if key.endswith("_blocks")):
        keys = f"{name}_blocks", f"{name}_scales"
        codes = part(tensors, keys[0], (None, None, None, 16), (torch.uint8,))
        scales = part(tensors, keys[1], codes.spec.shape[:-1], (torch.uint8,))
        yield _weight(name, "mxfp4", codes, scales, keys)


def read_modelopt(tensors: Tensors, _: Mapping[str, Any], __: Modules) -> Iterator[ForeignWeight]:
    for module in foreign.modules_with(tensors, "weight_scale_2"):
        if f"{module}.pre_quant_scale" in tensors:
            foreign.refuse(module, "AWQ scales its input, which transformers would not do")
        yield read_layer(tensors, module, "nvfp4", "weight", "weight_scale_2", divides=False)


def read_layer(
    tensors: Tensors, module: str, kind: str, codes_name: str, tensor_scale: str, divides: bool
) -> ForeignWeight:
    """The codes are [N, K / 2]. nvfp4's `tensor_scale` multiplies or `divides` each group's."""
    keys = foreign.keys_of(module, codes_name, "weight_scale", tensor_scale)
    codes, scheme = part(tensors, keys[0], (None, None), (torch.uint8,)), Scheme.parse(kind)
    n, k = codes.spec.shape[0], 2 * codes.spec.shape[1]
    if k % scheme.group_size:
        foreign.refuse(module, f"its {k} inputs make no whole groups of {scheme.group_size}")
    scales = part(tensors, keys[1], (n, scheme.groups(k)), (SCALE_DTYPES[kind],))
    weight = _weight(f"{module}.weight", kind, codes, scales, keys[:2])
    if not scheme.has_tensor_scale:
        return weight
    is_scalar = keys[2] in tensors and not tensors[keys[2]].spec.shape
    value = part(tensors, keys[2], () if is_scalar else (1,), (torch.float32,)).whole().item()
    if not 0 < value < torch.inf:
        foreign.refuse(module, f"its {tensor_scale} is {value}; fetch the checkpoint again")
    return replace(weight, keys=keys, tensor_scale=-value if divides else value)


def _weight(
    name: str, kind: str, codes: StoredTensor, scales: StoredTensor, keys: tuple[str, ...]
) -> ForeignWeight:
    scheme, (*channels, groups) = Scheme.parse(kind), scales.spec.shape
    width = groups * scheme.group_size // 2

    def read_codes(start: int, stop: int) -> Tensor:
        return foreign.unpack_words(codes.read(start * width, width, stop - start, width), 4)

    def read_scales() -> Tensor:
        found = scales.whole().view(torch.uint8).view(-1, groups)
        if kind == "nvfp4" and (found >> 7).any():
            foreign.refuse(name, "a scale is negative; fetch the checkpoint again")
        return found

    shape = *channels, 2 * width
    return ForeignWeight(
        name, shape, kind, scheme.group_size, True, torch.uint8, keys, read_codes, read_scales, None
    )
