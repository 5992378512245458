"""A rank's share of a packed weight, as parameters of one of vLLM's layers, and its products."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from quantkit import ops
from quantkit.checkpoint.manifest import CODES, ORDER, SCALE, TENSOR_SCALE, ZERO, PackedEntry
from quantkit.checkpoint.tensor_file import TensorSpec
from quantkit.ops.linear.cuda import compile_for
from quantkit.ops.linear.tiles import telling_counts
from quantkit.ops.moe import cuda as moe
from quantkit.ops.moe.gate import Gate
from quantkit.ops.moe.op import expert_linear
from quantkit.runtime.gpu import has_kernels
from quantkit.schemes import PER_CHANNEL, Scheme
from quantkit.weight import QuantizedWeight


@dataclass(frozen=True)
class Share:
    """The parameters `name`, `name_scale` and so on, whose logical shape is `shape`."""

    name: str
    shape: tuple[int, ...]
    scheme: Scheme

    @classmethod
    def create(
        cls,
        layer: nn.Module,
        name: str,
        entry: PackedEntry,
        shape: tuple[int, ...],
        weight_loader: Callable[..., Any],
    ) -> "Share":
        """The parameters' attributes tell a loader how to cut them."""
        scheme = entry.packing.scheme
        packing = replace(entry.packing, transposed=False)
        local = replace(entry, source=TensorSpec(entry.source.dtype, shape), packing=packing)
        for suffix, spec in local.parts.items():
            parameter = nn.Parameter(torch.zeros(spec.shape, dtype=spec.dtype), False)
            cuts: dict[str, Any] = (
                {"ignore_warning": True} if suffix == ORDER else {"output_dim": 0}
            )
            if suffix == CODES:
                cuts |= dict(input_dim=1, packed_dim=0, packed_factor=scheme.channels_per_line)
            elif suffix in (SCALE, ZERO) and scheme.group_size != PER_CHANNEL:
                cuts["input_dim"] = 1
            vars(parameter).update(cuts, weight_loader=weight_loader)
            layer.register_parameter(name + suffix, parameter)
        return cls(name, shape, scheme)

    def of(self, layer: Any) -> QuantizedWeight:
        """Built for each call, since vLLM moves and replaces parameters as it sees fit."""
        codes, scales = getattr(layer, self.name), getattr(layer, self.name + SCALE)
        zeros, *others = (getattr(layer, self.name + s, None) for s in (ZERO, ORDER, TENSOR_SCALE))
        codes = codes.view(torch.int8) if codes.dtype == torch.int32 else codes
        return QuantizedWeight(codes, scales, zeros, self.shape, self.scheme, *others)


def keep_as_words(codes: Any) -> None:
    """Make the parameter int32, with the same bytes."""
    load, codes.data = codes.weight_loader, codes.data.view(torch.int32)
    codes.weight_loader = lambda param, loaded: load(param, loaded.view(torch.int32))


def load_rows(rows: Tensor, param: Any, loaded_weight: Tensor) -> None:
    param.data.copy_(loaded_weight[rows.to(loaded_weight.device)])


def load_table(first_token: int, param: Any, loaded_weight: Tensor) -> None:
    """vLLM's own loader drops the last line of a vocabulary that does not fill it."""
    start = first_token // getattr(param, "packed_factor", 1)
    rows = loaded_weight[start : start + len(param)]
    param.data[: len(rows)] = rows


def load_expert(param: Any, loaded_weight: Tensor, shard: str, expert: int, rank: int) -> None:
    """One expert's gate ("w1"), down ("w2"), up ("w3") or both in turns ("w13"), for a rank."""
    target = param.data[expert]
    if shard != "w2":
        target = target if shard == "w13" else target.chunk(2)[shard == "w3"]
        loaded_weight = loaded_weight.narrow(0, rank * len(target), len(target))
    elif hasattr(param, "input_dim"):
        loaded_weight = loaded_weight.narrow(1, rank * target.shape[1], target.shape[1])
    target.copy_(loaded_weight.view(target.shape))


def local_ids(topk_ids: Tensor, expert_map: Tensor | None) -> Tensor:
    """`expert_map` has each expert's place on this rank, or -1, which adds nothing."""
    if expert_map is None:
        return topk_ids
    return torch.where(topk_ids >= 0, expert_map[topk_ids], -1)


class Experts(NamedTuple):
    """A rank's experts. Adapters need the two products apart."""

    gate_up: QuantizedWeight
    down: QuantizedWeight
    gate: Gate
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None

    def run(self, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
        settings = self.gate._asdict()
        settings |= dict(gate_up_bias=self.gate_up_bias, down_bias=self.down_bias)
        return ops.moe(x, self.gate_up, self.down, ids, shares, **settings)

    def project_up(self, x: Tensor, ids: Tensor) -> Tensor:
        return expert_linear(x, self.gate_up, ids, self.gate_up_bias)

    def project_down(self, hidden: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
        return expert_linear(hidden, self.down, ids, self.down_bias).mul_(shares[..., None])


def warm_up_linear(weight: QuantizedWeight, dtype: torch.dtype, most_tokens: int) -> None:
    """Compile all that the layer can need, so that neither a capture nor a request has to."""
    if not _is_new(dtype, weight):
        return
    if has_kernels(weight.scales):
        compile_for([(weight, dtype)], telling_counts(most_tokens), weight.scales.get_device())
    for m in (1, 256):  # where many tokens make a layer dequantize, 256 do
        ops.linear(weight.scales.new_zeros(m, weight.shape[1], dtype=dtype), weight)


def warm_up_experts(
    experts: Experts, dtype: torch.dtype, top_k: int, most_tokens: int, adapted: bool
) -> None:
    if not _is_new(dtype, experts.gate_up, experts.down):
        return
    x = experts.down.scales.new_zeros(most_tokens, experts.down.shape[1], dtype=dtype)
    sides = experts.gate_up, experts.down
    together = [sides[:1], sides[1:]] if adapted else [sides]
    for m in {m for weights in together for m in moe.telling_counts(x, weights, top_k)}:
        ids = x.new_zeros(m, top_k, dtype=torch.int32)
        if adapted:
            experts.project_down(experts.gate(experts.project_up(x[:m], ids)), ids, ids.float())
        else:
            experts.run(x[:m], ids, ids.float())


_WARMED: set[object] = set()


def _is_new(dtype: torch.dtype, *weights: QuantizedWeight) -> bool:
    """Most of a model's layers repeat those of its first block."""
    kind = dtype, *((w.shape, w.scheme, w.dtype, w.device) for w in weights)
    is_new = kind not in _WARMED
    _WARMED.add(kind)
    return is_new
