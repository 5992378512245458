"""Attention to a cache of latents, as in DeepSeek, without expanding them into keys and values.

Such a model multiplies its whole cache by a weight in each step. By associativity, the query and
the result can meet that weight instead.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantkit import compat
from quantkit.fusion.matmuls import LINEARS
from quantkit.fusion.tape import Node, Tape, View, aten, replace_leaves

_MOVES = aten.new_empty.default, aten.copy_.default, aten.cat.default, aten.clone.default


class Expansion(NamedTuple):
    """Each head's key is a part of `latents @ weight`, then `shared`. Its value is the rest."""

    matmul: Node
    latents: Tensor  # [batch, tokens, rank]
    shared: Tensor

    @classmethod
    def find(cls, tape: Tape, cached: Any, keys: Tensor, values: Tensor) -> "Expansion | None":
        """The one that made these keys and values from a layer of the cache, if any did."""
        matmul = next((node for node in reversed(tape.nodes) if node.op not in _MOVES), None)
        if not matmul or not (matmul.op in LINEARS or matmul.op is aten.mm.default):
            return None
        has_more = matmul.op in LINEARS and any(matmul.args[-2:])  # a bias or an activation
        latents, x = tape.view(cached.keys), matmul.args[0]
        is_of_cache = (x.buffer, x.offset, x.numel) == (
            latents.buffer,
            latents.offset,
            latents.numel,
        )
        is_fixed = all(buffer.is_external for buffer in matmul.reads)
        if has_more or not (is_of_cache and is_fixed) or cached.keys.shape[1] != 1:
            return None
        with compat.without_dispatch_modes():
            found = cls(matmul, cached.keys[:, 0], cached.values[:, 0])
            expanded = found._times_weight(found.latents.flatten(0, 1))
            heads = expanded.view(len(keys), keys.shape[2], keys.shape[1], -1).transpose(1, 2)
            shared, size = cached.values.expand(-1, keys.shape[1], -1, -1), values.shape[3]
            own_keys = torch.cat([heads[..., :-size], shared], -1)
            is_same = torch.equal(own_keys, keys) and torch.equal(heads[..., -size:], values)
        return found if is_same else None

    def _times_weight(self, x: Tensor) -> Tensor:
        rest = replace_leaves(View, lambda v: v.on(v.buffer.storage()), self.matmul.args[1:])
        y: Tensor = self.matmul.op(x, *rest)
        return y

    def attend(self, q: Tensor, mask: Tensor, scale: float) -> Tensor:
        """[batch, heads, value size], for [batch, heads, key size] and [batch, 1, tokens]."""
        rank, own = self.latents.shape[2], q.shape[2] - self.shared.shape[2]
        identity = torch.eye(rank, dtype=q.dtype, device=q.device)
        weight = self._times_weight(identity).view(rank, q.shape[1], -1).transpose(0, 1)
        absorbed = torch.bmm(q[..., :own].transpose(0, 1), weight[..., :own].mT).transpose(0, 1)
        scores = (_scores(absorbed, self.latents) + _scores(q[..., own:], self.shared)) * scale
        scores = torch.where(mask, scores, -1e30) if mask.dtype == torch.bool else scores + mask
        mixed = torch.bmm(scores.softmax(-1).to(q.dtype), self.latents)
        return torch.bmm(mixed.transpose(0, 1), weight[..., own:]).transpose(0, 1)


def _scores(q: Tensor, keys: Tensor) -> Tensor:
    """In float32, as fused attention has them. torch's CPU kernel cannot widen by itself."""
    if q.device.type == "cuda" and q.itemsize == 2:
        return torch.bmm(q, keys.mT, out_dtype=torch.float32)
    return torch.bmm(q.float(), keys.mT.float())
