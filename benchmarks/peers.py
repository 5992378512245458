"""Each contender in the matmul benchmark, holding the same quantized weight in its own layout.

A contender takes a QuantizedWeight and returns a function that makes one more copy of it. A copy
maps M to {variant: function of x}, and the fastest variant counts.
"""

import functools
import json
from copy import deepcopy

import torch
import torch.nn.functional as F

from quantkit import ops
from quantkit.formats.foreign import pack_words


def cublas(w):
    def copy():
        dense = ops.dequantize(w)
        return lambda m: {"": lambda x: F.linear(x, dense)}

    return copy


def quantkit(w, compute=None):
    def copy():
        own = deepcopy(w)
        return lambda m: {"": lambda x: ops.linear(x, own, compute=compute)}

    return copy


def dequantized(w):
    def copy():
        own = deepcopy(w)
        return lambda m: {"": lambda x: F.linear(x, ops.dequantize(own))}

    return copy


def tinygemm(w):
    if w.scheme.bits != 4:
        return None
    codes = w.codes()
    pairs = codes[:, ::2] << 4 | codes[:, 1::2]

    def copy():
        packed = torch._convert_weight_to_int4pack(pairs, 8)
        table = torch.stack([w.scales.t(), torch.zeros_like(w.scales.t())], -1).contiguous()

        def run(x):
            return torch._weight_int4pack_mm(x, packed, w.scheme.group_size, table)

        return lambda m: {"": run} if m <= 64 else {}  # its time grows linearly with M

    return copy


def humming(w, compute=None):
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    words = pack_words(w.codes(), w.scheme.bits)
    config = {"dtype": w.scheme.format, "group_size": max(w.scheme.group_size, 0)}

    def copy():
        with torch.device("cuda"):
            inputs = {"dtype": "float8e4m3"} if compute else None
            layer = HummingLayer(
                *w.shape, weight_config=dict(config), input_config=inputs, torch_dtype=w.dtype
            )
        scales = w.scales.view(layer.weight_scale.shape)
        layer.load_from_tensors({"weight": words, "weight_scale": scales})
        layer.transform()

        def variants(m):
            tuning = get_heuristics_config(layer.humming_config, shape_m=m)
            return {
                f"pdl={pdl}": functools.partial(
                    layer, tuning_config=json.dumps(tuning | {"use_pdl": pdl})
                )
                for pdl in (False, True)
            }

        return variants

    return copy


def gemlite(w):
    """It has stored configurations for some shapes on an H100, and tunes itself for the others."""
    import gemlite as library

    (n, k), codes = w.shape, w.codes().contiguous()
    dtypes = {"input_dtype": library.DType.BF16, "output_dtype": library.DType.BF16}

    def copy():
        group = w.scheme.group_width(k)
        layer = library.GemLiteLinear(w.scheme.bits, group, in_features=k, out_features=n, **dtypes)
        if w.scheme.bits == 4:
            layer.pack(codes, w.scales.clone(), torch.full_like(w.scales, 8))
        else:
            layer.pack((codes ^ 128).view(torch.int8), w.scales.clone(), None)
        split = {"split-k": lambda x: layer.forward_manual(x, "GEMM_SPLITK")}
        return lambda m: {"": layer} | (split if m == 64 else {})

    return copy


PEERS = {"tinygemm": tinygemm, "humming": humming, "gemlite": gemlite}
