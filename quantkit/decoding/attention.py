"""What a step is traced with in place of the cache's layers and of the model's attention."""

import itertools
from typing import Any

import torch
from torch import Tensor

from quantkit import compat
from quantkit.decoding.attention_hook import POSITIONS, sdpa_arguments
from quantkit.decoding.cache import window_of
from quantkit.decoding.latent import Expansion
from quantkit.decoding.prompt_attention import without_cudnn
from quantkit.fusion.script import as_one_call
from quantkit.fusion.tape import NotReplayable, Tape
from quantkit.ops.decode_attention import (
    Context,
    attend,
    decode_attention,
    first_visible,
    has_kernel,
)

_PROBE_TOKENS = 12


class TracedLayer:
    """Goes in front of a layer's own class. Its length is a tensor, so no step depends on it.

    Unless `is_whole`, its keys and values have only a shape, and only our attention may take them.
    """

    is_compileable = True  # transformers then builds every mask, without looking at values
    keys: Tensor
    values: Tensor
    length: Tensor
    place: Tensor  # as `Context` has it
    is_whole: bool
    new: list[Tensor]

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        as_one_call(self._append, keys, values)
        return self.keys, self.values

    def _append(self, keys: Tensor, values: Tensor) -> None:
        if self.new:
            raise NotReplayable("it adds to one layer of its cache twice in a step")
        self.new += keys, values
        if self.is_whole:
            self.keys.index_copy_(2, self.length[None], keys)
            self.values.index_copy_(2, self.length[None], values)

    def get_seq_length(self) -> Tensor:
        return self.length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.keys.shape[2], 0


class CachedAttention:
    """A handler for `attention_through`. It puts in our op wherever that computes the same."""

    def __init__(self, layers: list[TracedLayer], counts: Tensor) -> None:
        self._layers, self._counts = layers, counts
        self._served: set[TracedLayer] = set()
        self._firsts: dict[int, tuple[Tensor, Tensor]] = {}  # layers share a few masks
        self._probes: dict[object, tuple[Tensor, ...]] = {}
        self._expansion: Expansion | None = None  # of the present call's keys and values
        self.tape: Tape | None = None  # during a trace

    def __call__(self, function: Any, *args: Any, **options: Any) -> Any:
        if len(args) == 4 and "attention_mask" in options:
            args = (*args, options.pop("attention_mask"))
        given = options.get("scaling"), options.get("softcap"), options.get("s_aux")
        tensors = {name for name, value in options.items() if isinstance(value, Tensor)}
        is_plain = not (tensors - {*POSITIONS, "s_aux"} or options.get("dropout"))
        if len(args) == 5 and is_plain and (probe := as_one_call(self._probe, *args[1:], *given)):
            # A dry run repeats this call, and so notices a change in the model's attention.
            with compat.without_dispatch_modes():
                theirs = function(args[0], *probe, **options)[0]
            if (y := as_one_call(self._if_same, theirs, probe, args[1:], *given)) is not None:
                return y, None
        return function(*args, **options)

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """For `Script.record`. Older models call torch's attention, and not the interface."""
        if func is not compat.SDPA:
            return func(*args, **kwargs)
        q, keys, values, mask, dropout, is_causal, scale = sdpa_arguments(args, kwargs)
        if dropout or is_causal or not self._layer(q, keys, values, mask):
            return without_cudnn(*args, **kwargs)
        y = self._attend(q, keys, values, mask, None, scale or q.shape[-1] ** -0.5, 0.0)
        return y.transpose(1, 2)

    def finish(self) -> bool:
        """Lets go of a trace's tensors, and tells whether each new key has reached the cache."""
        is_done = all(x in self._served or (x.is_whole and x.new) for x in self._layers)
        self._firsts, self._probes, self._served = {}, {}, set()
        self._expansion = self.tape = None
        for layer in self._layers:
            layer.new.clear()
        return is_done

    def _layer(self, q: Any, keys: Any, values: Any, mask: Any) -> TracedLayer | None:
        """The layer of the cache that the model attends to just as it lies there, if any."""
        layer = next((t for t in self._layers if t.keys is keys and t.values is values), None)
        if not (layer and layer.new and isinstance(mask, Tensor)):
            return None
        if q.is_cuda and not has_kernel(q.dtype, keys.shape[3], values.shape[3]):
            return None
        rows = [(len(keys), t.shape[1], q.shape[2], t.shape[3]) for t in (keys, values)]
        fits = len(q) == len(keys) and q.shape[1] % keys.shape[1] == 0
        fits &= mask.shape[1:] == (1, q.shape[2], keys.shape[2]) and mask.stride(-1) == 1
        is_alike = {t.dtype for t in (keys, values, *layer.new)} == {q.dtype}
        return layer if fits and is_alike and [t.shape for t in layer.new] == rows else None

    def _expansion_of(self, q: Any, keys: Any, values: Any, mask: Any) -> Expansion | None:
        layer = next((t for t in reversed(self._layers) if t.new and t.is_whole), None)
        if not (self.tape and layer and isinstance(mask, Tensor)) or keys is layer.keys:
            return None
        fits = q.shape[:3] == (*keys.shape[:2], 1) and mask.shape[1:] == (1, 1, keys.shape[2])
        return Expansion.find(self.tape, layer, keys, values) if fits else None

    def _probe(
        self, q: Any, keys: Any, values: Any, mask: Any, scale: Any, cap: Any, _: Any
    ) -> Any:
        """Small arguments for the model's attention function, if ours could take its place."""
        self._expansion = self._expansion_of(q, keys, values, mask)
        if not (self._expansion or self._layer(q, keys, values, mask)):
            return None
        key = q.shape, keys.shape, values.shape, mask.dtype, scale, cap
        if key not in self._probes:
            with compat.without_dispatch_modes():
                self._probes[key] = _noise(q, keys, values, mask, scale, cap)
        return self._probes[key]

    def _if_same(self, theirs: Any, probe: Any, real: Any, scale: Any, cap: Any, sinks: Any) -> Any:
        """Our result for the real arguments, if some settings give `theirs` for the probe."""
        q, keys, values, mask = probe
        scale = float(scale or q.shape[-1] ** -0.5)
        for settings in itertools.product((sinks, None), (scale,), (float(cap or 0), 0.0)):
            with compat.without_dispatch_modes():
                ours = attend(q[:, :, 0], keys, values, mask[:, 0, 0], *settings)[:, None]
                if ours.shape != theirs.shape or not (ours - theirs).norm() < 5e-3 * ours.norm():
                    continue
            if not self._expansion:
                return self._attend(*real, *settings)
            if settings[0] is None and not settings[2]:
                return self._expansion.attend(real[0][:, :, 0], real[3][:, 0], scale)[:, None]
        return None

    def _attend(self, q: Tensor, keys: Any, values: Any, mask: Any, sinks: Any, *rest: Any) -> Any:
        """[batch, tokens, heads, value size]. One of the first two is 1."""
        layer, is_chain = self._layer(q, keys, values, mask), q.shape[2] > 1
        assert layer
        self._served.add(layer)
        q, key, value, visible = (
            t[0].transpose(0, 1) if is_chain else t[:, :, 0] for t in (q, *layer.new, mask)
        )
        if id(mask) not in self._firsts:
            self._firsts[id(mask)] = mask, first_visible(visible[:, 0])
        sinks = None if sinks is None else sinks.to(q.dtype).contiguous()
        where = layer.place, self._counts, visible[:, 0], self._firsts[id(mask)][1]
        context = Context(*where, sinks, is_chain, window_of(layer), *rest)
        return decode_attention(q, key, value, context).unsqueeze(0 if is_chain else 1)


def _noise(q: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: Any, cap: Any) -> Any:
    generator = torch.Generator(q.device).manual_seed(0)

    def noise(like: Tensor, length: int) -> Tensor:
        shape = 2, like.shape[1], length, like.shape[3]
        return torch.randn(shape, generator=generator, device=q.device, dtype=torch.float32)

    # Small scores in one sequence show sinks, and large ones in the other show a cap.
    spreads = q.new_tensor([1, cap or 4], dtype=torch.float32).view(2, 1, 1, 1)
    q = noise(q, 1) * spreads / (scale * q.shape[-1] ** 0.5 if scale else 1)
    visible = (torch.arange(2 * _PROBE_TOKENS, device=q.device) % 5 > 0).view(2, 1, 1, -1)
    if mask.dtype != torch.bool:
        bias = noise(q[:, :1], _PROBE_TOKENS)[..., :1].mT
        visible = torch.where(visible, bias, torch.finfo(torch.float32).min)
    return q, noise(keys, _PROBE_TOKENS), noise(values, _PROBE_TOKENS), visible
