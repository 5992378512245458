"""A rank's share of a packed weight, as parameters of one of vLLM's layers, and its products."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from quantkit import ops
from quantkit.checkpoint.manifest import CODES, ORDER, SCALE, ZERO, PackedEntry
from quantkit.checkpoint.tensor_file import TensorSpec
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
        local = replace(entry, source=TensorSpec(entry.source.dtype, shape))
        for suffix, spec in local.parts.items():
            parameter = nn.Parameter(torch.zeros(spec.shape, dtype=spec.dtype), False)
            cuts: dict[str, Any] = (
                {"ignore_warning": True} if suffix == ORDER else {"output_dim": 0}
            )
            if suffix == CODES:
                cuts |= dict(input_dim=1, packed_dim=0, packed_factor=scheme.channels_per_line)
            elif suffix != ORDER and scheme.group_size != PER_CHANNEL:
                cuts["input_dim"] = 1
            vars(parameter).update(cuts, weight_loader=weight_loader)
            layer.register_parameter(name + suffix, parameter)
        return cls(name, shape, scheme)

    def of(self, layer: Any) -> QuantizedWeight:
        """Built for each call, since vLLM moves and replaces parameters as it sees fit."""
        codes, scales = getattr(layer, self.name), getattr(layer, self.name + SCALE)
        zeros, order = (getattr(layer, self.name + suffix, None) for suffix in (ZERO, ORDER))
        return QuantizedWeight(codes, scales, zeros, self.shape, self.scheme, order)


def load_table(first_token: int, param: Any, loaded_weight: Tensor) -> None:
    """vLLM's own loader drops the last line of a vocabulary that does not fill it."""
    start = first_token // getattr(param, "packed_factor", 1)
    rows = loaded_weight[start : start + len(param)]
    param.data[: len(rows)] = rows


def load_expert(param: Any, loaded_weight: Tensor, shard: str, expert: int, rank: int) -> None:
    """One expert's gate ("w1"), down ("w2") or up ("w3"), cut for a tensor-parallel rank."""
    target = param.data[expert]
    if shard != "w2":
        target = target.chunk(2)[shard == "w3"]
        loaded_weight = loaded_weight.narrow(0, rank * len(target), len(target))
    elif hasattr(param, "input_dim"):
        loaded_weight = loaded_weight.narrow(1, rank * target.shape[1], target.shape[1])
    target.copy_(loaded_weight.view(target.shape))


def run_experts(
    x: Tensor,
    gate_up: QuantizedWeight,
    down: QuantizedWeight,
    topk_ids: Tensor,
    topk_weights: Tensor,
    activation: str,
    expert_map: Tensor | None,
) -> Tensor:
    """`expert_map` has each expert's place on this rank, or -1, which adds nothing."""
    if expert_map is not None:
        topk_ids = torch.where(topk_ids >= 0, expert_map[topk_ids], -1)
    return ops.moe(x, gate_up, down, topk_ids, topk_weights, activation)


_WARMED: set[object] = set()


def warm_up(kind: object, batch_sizes: Iterable[int], run: Callable[[int], object]) -> None:
    """Compile a layer's kernels, which cannot be done during a graph's capture."""
    if kind not in _WARMED:
        for m in batch_sizes:
            run(m)
        _WARMED.add(kind)
