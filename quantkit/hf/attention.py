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

from quantkit import compat as torch_compat
from quantkit.hf import compat
from quantkit.ops.decode_attention import Context, reference

# It gets the model's own function, and then that function's arguments.
Handler = Callable[..., Any]
_POSITIONS = "position_ids", "cache_position"  # models pass them on, for other kinds of attention
_FEWEST_FOR_FLASH = 256  # queries that repay looking at the mask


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
                self._used_cudnn = torch.backends.cuda.cudnn_sdp_enabled()  # type: ignore[no-untyped-call]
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
                    torch.backends.cuda.enable_cudnn_sdp(self._used_cudnn)

    def _get_interface(self, *args: Any, **kwargs: Any) -> Any:
        interface = compat.ALL_ATTENTION_FUNCTIONS
        function = type(interface).get_interface(interface, *args, **kwargs)
        handler = getattr(self._local, "handler", None)
        return partial(handler, function) if handler else function


attention_through = _Interception()


def decode_settings(
    function: Any, module: Any, q: Tensor, keys: Tensor, values: Tensor, mask: Tensor, options: Any
) -> tuple[Tensor | None, float, float] | None:
    """The sinks, scale and soft cap with which our op equals `function`, found by running both."""
    tensors = {name for name, value in options.items() if isinstance(value, Tensor)}
    if tensors - {*_POSITIONS, "s_aux"} or options.get("dropout"):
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


class FlashWhereMaskIsBand:
    """A handler for one call of a model. torch's fastest attention takes a window, but no mask."""

    def __init__(self) -> None:
        self._windows: dict[int, tuple[Tensor, int | None]] = {}

    def __call__(self, function: Any, *args: Any, **options: Any) -> Any:
        if function is not compat.sdpa_attention_forward or len(args) != 5:
            return function(*args, **options)
        _, q, k, v, mask = args
        tensors = {name for name, value in options.items() if isinstance(value, Tensor)}
        is_plain = tensors <= {*_POSITIONS} and not (
            options.get("dropout") or options.get("softcap")
        )
        fits = q.itemsize == 2 and q.shape[-1] == v.shape[-1] <= 256 and q.shape[-1] % 8 == 0
        if not (is_plain and fits and q.is_cuda and q.shape[2] >= _FEWEST_FOR_FLASH):
            return function(*args, **options)
        if (
            mask is None
            or mask.shape[-2:] != (q.shape[2], k.shape[2])
            or not (window := self._window(mask))
        ):
            return function(*args, **options)
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return torch_compat.flash_attention(q, k, v, options.get("scaling"), window), None

    def _window(self, mask: Tensor) -> int | None:
        if id(mask) not in self._windows:
            self._windows[id(mask)] = mask, band_width(mask)
        return self._windows[id(mask)][1]


def band_width(mask: Tensor) -> int | None:
    """W, if each query sees itself and the W - 1 tokens before it, and the last query is last."""
    if mask.dtype != torch.bool:
        return None
    queries, tokens = mask.shape[-2:]
    width = int(mask[..., -1, :].sum(-1).max())
    columns = torch.arange(tokens, device=mask.device)
    wrong = mask.new_zeros(())
    for part, own in zip(
        torch.split(mask, 1024, -2), torch.split(columns[tokens - queries :], 1024), strict=True
    ):
        wrong |= (part != ((columns <= own[:, None]) & (columns > own[:, None] - width))).any()
    return None if wrong else width
