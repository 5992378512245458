"""Stand in for a model's attention function, once it is known to compute what ours does.

Models fetch that function from transformers' AttentionInterface, by the name in their config. That
name stays as it is, since their masks and some of their code depend on it.
"""

import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from quantkit.models import compat
from quantkit.ops.decode_attention import Context, reference

# It gets the model's own function, and then that function's arguments.
Handler = Callable[..., Any]
POSITIONS = "position_ids", "cache_position"  # models pass them on, for other kinds of attention
_SDPA_ARGUMENTS = "query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale"


class _Interception:
    """The interface is shared by all threads, so it is changed only while one of them needs it."""

    def __init__(self) -> None:
        self._lock, self._users, self._local = threading.Lock(), 0, threading.local()

    @contextmanager
    def __call__(self, handler: Handler) -> Iterator[None]:
        outer, self._local.handler = getattr(self._local, "handler", None), handler
        with self._lock:
            if not self._users:
                vars(compat.ALL_ATTENTION_FUNCTIONS)["get_interface"] = self._get_interface
                self.cudnn_was_on = torch.backends.cuda.cudnn_sdp_enabled()  # type: ignore[no-untyped-call]
                torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each length
            self._users += 1
        try:
            yield
        finally:
            self._local.handler = outer
            with self._lock:
                self._users -= 1
                if not self._users:
                    del vars(compat.ALL_ATTENTION_FUNCTIONS)["get_interface"]
                    torch.backends.cuda.enable_cudnn_sdp(self.cudnn_was_on)

    def _get_interface(self, *args: Any, **kwargs: Any) -> Any:
        interface = compat.ALL_ATTENTION_FUNCTIONS
        function = type(interface).get_interface(interface, *args, **kwargs)
        handler = getattr(self._local, "handler", None)
        return partial(handler, function) if handler else function


attention_through = _Interception()


def sdpa_arguments(args: Any, kwargs: Any) -> list[Any]:
    """Those of a call of torch's attention, in the order of `_SDPA_ARGUMENTS`. None if left out."""
    named = dict(zip(_SDPA_ARGUMENTS, args, strict=False)) | (kwargs or {})
    return [named.get(name) for name in _SDPA_ARGUMENTS]


def decode_settings(
    function: Any, module: Any, q: Tensor, keys: Tensor, values: Tensor, mask: Tensor, options: Any
) -> tuple[Tensor | None, float, float] | None:
    """The sinks, scale and soft cap with which our op equals `function`, found by running both."""
    tensors = {name for name, value in options.items() if isinstance(value, Tensor)}
    if tensors - {*POSITIONS, "s_aux"} or options.get("dropout"):
        return None
    scale = float(options.get("scaling") or q.shape[-1] ** -0.5)
    generator, tokens = torch.Generator(q.device).manual_seed(0), 12

    def noise(like: Tensor, length: int) -> Tensor:
        shape = 2, like.shape[1], length, like.shape[3]
        return torch.randn(shape, generator=generator, device=q.device)

    # Small scores in one sequence show sinks, and large ones in the other show a cap.
    spreads = q.new_tensor([1, options.get("softcap") or 4], dtype=torch.float32)
    q = noise(q, 1) * spreads.view(2, 1, 1, 1) / (scale * q.shape[-1] ** 0.5)
    keys, values = noise(keys, tokens), noise(values, tokens)
    visible = (torch.arange(2 * tokens, device=q.device) % 5 > 0).view(2, 1, 1, tokens)
    if mask.dtype != torch.bool:
        visible = torch.where(visible, noise(q[:, :1], tokens)[..., :1].mT, torch.finfo().min)
    try:
        theirs = function(module, q, keys, values, visible, **options)[0][:, 0]
    except (RuntimeError, ValueError, TypeError):  # it needs more than these arguments
        return None
    given = options.get("s_aux"), options.get("softcap") or 0.0
    last = torch.tensor([tokens - 1])
    for sinks, cap in itertools.product((given[0], None), (float(given[1]), 0.0)):
        context = Context(keys, values, last, visible[:, 0, 0], last, sinks, tokens, scale, cap)
        ours = reference(q[:, :, 0], *context)
        if ours.shape == theirs.shape and (ours - theirs).norm() < 5e-3 * ours.norm():
            return sinks, scale, cap
    return None
