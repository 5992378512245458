"""Read and write compressed-tensors' `pack-quantized` format, which vLLM and SGLang serve.

`weight_packed` is [N, K * bits / 32], packed along K, and `weight_zero_point` is packed along N.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from quantkit.checkpoint.tensor_file import TensorSpec
from quantkit.errors import QuantkitError
from quantkit.formats import foreign
from quantkit.formats.foreign import ForeignWeight, Tensors, part, unpack_words
from quantkit.scheme import PER_CHANNEL, Scheme

METHOD, FORMAT = "compressed-tensors", "pack-quantized"
CODES, SCALE, ZERO, SHAPE = "weight_packed", "weight_scale", "weight_zero_point", "weight_shape"
_INDICES = (torch.int32, torch.int64)


def read(tensors: Tensors, config: Mapping[str, Any]) -> Iterator[ForeignWeight]:
    for feature in ("kv_cache_scheme", "transform_config"):
        if config.get(feature):
            raise QuantkitError(f"the checkpoint has a {feature}, which quantkit cannot run")
    groups = list((config.get("config_groups") or {}).values())
    for group in groups:
        layout = group.get("format") or config.get("format")
        if layout != FORMAT:
            raise QuantkitError(
                f"the compressed-tensors format {layout!r} cannot be imported, only {FORMAT}"
                + ("; `quantkit quantize` reads FP8" if layout == "float-quantized" else "")
            )
        if group.get("input_activations") or group.get("output_activations"):
            raise QuantkitError("the checkpoint quantizes activations too, which quantkit does not")
    for module in foreign.modules_with(tensors, CODES):
        yield _read_layer(tensors, module, _group_of(module, groups)["weights"])


def _group_of(module: str, groups: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
    """A target that is the module's name wins over a pattern, and that over a class's name."""

    def rank(target: str) -> int:
        if target.startswith("re:"):
            return 2 * bool(re.match(target[3:], module))
        is_class = target == ("Embedding" if "embed" in module else "Linear")
        return 3 if target == module else is_class

    best = max(groups, key=lambda group: max(map(rank, group["targets"])), default=None)
    if best is None or (len(groups) > 1 and not any(map(rank, best["targets"]))):
        foreign.refuse(module, "no group of the quantization config targets it")
    return best


def _read_layer(tensors: Tensors, module: str, scheme: Mapping[str, Any]) -> ForeignWeight:
    kind, strategy, bits = scheme.get("type", "int"), scheme.get("strategy"), scheme["num_bits"]
    if kind != "int" or strategy not in ("group", "channel"):
        foreign.refuse(module, f"it is {kind} per {strategy}, not int per group or channel")
    group_size = scheme.get("group_size") if strategy == "group" else PER_CHANNEL
    foreign.check_scheme(module, bits, group_size)
    assert isinstance(group_size, int)
    n, k = part(tensors, f"{module}.{SHAPE}", (2,), _INDICES).whole().tolist()
    if min(n, k) < 1:
        foreign.refuse(module, f"its {SHAPE} is {[n, k]}; fetch the checkpoint again")
    words, groups = -(-k * bits // 32), foreign.count_groups(k, group_size)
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
        packed = part(tensors, key, (-(-n * bits // 32), groups), (torch.int32,)).whole()
        return unpack_words(packed.t(), bits)[:, :n].t()

    return ForeignWeight(
        module,
        (n, k),
        bits,
        group_size,
        symmetric,
        scales,
        [f"{module}.{suffix}" for suffix in (CODES, SCALE, ZERO, SHAPE, "weight_g_idx")],
        read_codes,
        scales.whole,
        read_zeros if key in tensors or not symmetric else None,
        column_groups,
    )


def layer_specs(
    shape: Sequence[int], scheme: Scheme, scale_dtype: torch.dtype
) -> dict[str, TensorSpec]:
    """The tensors that stand for one `weight`."""
    n, k = shape
    specs = {
        CODES: TensorSpec(torch.int32, (n, -(-k * scheme.bits // 32))),
        SCALE: TensorSpec(scale_dtype, (n, scheme.groups(k))),
        SHAPE: TensorSpec(torch.int64, (2,)),
    }
    zeros = TensorSpec(torch.int32, (-(-n * scheme.bits // 32), scheme.groups(k)))
    return specs | ({ZERO: zeros} if scheme.zero_point else {})


def quantization_config(
    targets: Mapping[Scheme, Sequence[str]], ignore: Sequence[str]
) -> dict[str, Any]:
    groups = {}
    for number, (scheme, names) in enumerate(targets.items()):
        per_channel = scheme.group_size == PER_CHANNEL
        weights = {
            "num_bits": scheme.bits,
            "type": "int",
            "symmetric": not scheme.zero_point,
            "strategy": "channel" if per_channel else "group",
            "group_size": None if per_channel else scheme.group_size,
            "dynamic": False,
        }
        groups[f"group_{number}"] = {"targets": list(names), "weights": weights, "format": FORMAT}
    return {
        "quant_method": METHOD,
        "format": FORMAT,
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": list(ignore),
    }
