"""Give a prompt's attention to the fastest of torch's kernels that computes the same."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from quantkit import compat as torch_compat
from quantkit.decoding.attention_hook import POSITIONS, sdpa_arguments
from quantkit.models import compat
from quantkit.runtime.gpu import describe

_FEWEST_FOR_FLASH = 256  # queries that repay looking at the mask
_FEWEST_FOR_CUDNN = 2048  # queries that repay its plan within some twenty prompts


class PromptAttention:
    """A handler for one call of a model."""

    def __init__(self) -> None:
        self._windows: dict[int, tuple[Tensor, int | None]] = {}

    def __call__(self, function: Any, *args: Any, **options: Any) -> Any:
        if function is not compat.sdpa_attention_forward or len(args) != 5:
            return function(*args, **options)
        _, q, k, v, mask = args
        if not (q.is_cuda and q.itemsize == 2):
            return function(*args, **options)
        fits = q.shape[-1] == v.shape[-1] <= 256 and q.shape[-1] % 8 == 0
        tensors = {name for name, value in options.items() if isinstance(value, Tensor)}
        if (
            not (fits and q.shape[2] >= _FEWEST_FOR_FLASH)
            or tensors - {*POSITIONS}
            or options.get("dropout")
            or options.get("softcap")
            or mask is None
            or mask.shape[-2:] != (q.shape[2], k.shape[2])
            or not (window := self._window(mask))
        ):
            with _KernelChoice(pads_for_cudnn=fits and _suits_cudnn(q)):
                return function(*args, **options)
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))  # flash takes a window, but no mask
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


def _suits_cudnn(q: Tensor) -> bool:
    """On Hopper it is twice as fast as flash attention."""
    is_on = torch.backends.cuda.cudnn_sdp_enabled() and torch.backends.cudnn.is_available()  # type: ignore[no-untyped-call]
    fits = q.shape[2] >= _FEWEST_FOR_CUDNN and q.shape[3] <= 128
    return is_on and fits and describe(q.get_device()).capability == 90


class _KernelChoice(TorchFunctionMode):
    """cuDNN plans 60 ms for each new length. So it gets only long causal prompts, in few lengths.

    Padding them is harmless, since no causal query looks at a later key.
    """

    def __init__(self, pads_for_cudnn: bool) -> None:
        super().__init__()
        self._pads_for_cudnn = pads_for_cudnn

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch_compat.SDPA:
            return func(*args, **kwargs or {})
        q, k, v, mask, dropout, is_causal, scale = sdpa_arguments(args, kwargs)
        is_plain = is_causal and mask is None and not dropout
        if self._pads_for_cudnn and is_plain and (length := q.shape[2]) == k.shape[2]:
            q, k, v = (_padded(x, padded_length(length)) for x in (q, k, v))
            return torch_compat.cudnn_causal_attention(q, k, v, scale)[:, :, :length]
        return without_cudnn(*args, **kwargs or {})


def without_cudnn(*args: Any, **kwargs: Any) -> Tensor:
    """torch's attention, in the kernel that it would take with its cuDNN switch off."""
    q, k, v, mask, dropout, is_causal, scale = sdpa_arguments(args, kwargs)
    if q.is_cuda and not dropout and q.ndim == 4 and q.shape[-1] % 8 == 0:
        cuda, is_causal = torch.backends.cuda, bool(is_causal)
        call = cuda.SDPAParams(q, k, v, mask, 0.0, is_causal, kwargs.get("enable_gqa", False))
        if torch_compat.takes_cudnn(*args, **kwargs):
            if cuda.can_use_flash_attention(call):
                return torch_compat.sdpa_in_flash(q, k, v, is_causal, scale)
            if cuda.can_use_efficient_attention(call):
                bias = None if mask is None else as_bias(mask, q, k.shape[2])
                return torch_compat.sdpa_in_efficient(q, k, v, bias, is_causal, scale)
    return torch_compat.SDPA(*args, **kwargs)


def as_bias(mask: Tensor, q: Tensor, keys: int) -> Tensor:
    """A mask as the memory-efficient kernel takes it: added to the scores, in aligned rows."""
    if mask.dtype == torch.bool:
        mask = q.new_zeros(mask.shape).masked_fill(~mask, -torch.inf)
    padded = F.pad(mask.expand(*mask.shape[:-1], keys), (0, 16 - keys % 16))
    return padded[..., :keys].expand(*q.shape[:3], keys)


def padded_length(length: int) -> int:
    """One of four for each doubling."""
    return length + -length % (1 << length.bit_length() - 3)


def _padded(x: Tensor, length: int) -> Tensor:
    """[B, heads, length, D], in the aligned rows that cuDNN needs."""
    is_aligned = x.stride(3) == 1 and not any(n % 8 for n in (x.storage_offset(), *x.stride()[:3]))
    if is_aligned and x.shape[2] == length:
        return x
    padded = x.new_empty(len(x), length, x.shape[1], x.shape[3]).transpose(1, 2)
    padded[:, :, : x.shape[2]], padded[:, :, x.shape[2] :] = x, 0
    return padded
