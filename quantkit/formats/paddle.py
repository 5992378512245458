"""Exchange one weight with Paddle's `weight_quantize`. Only for arch 70 is its layout not ours."""

from collections.abc import Sequence

import torch
from torch import Tensor

from quantkit.errors import QuantkitError
from quantkit.formats.foreign import pack_words, unpack_words
from quantkit.schemes import PER_CHANNEL, Scheme
from quantkit.weight import QuantizedWeight

_ARCHS = (70, 75, 80, 86, 89, 90, 100)


def write(w: QuantizedWeight, arch: int) -> tuple[Tensor, Tensor]:
    _check_holds(w.shape, w.scheme, arch)
    if w.order is not None:
        raise QuantkitError("Paddle cannot hold a weight with an activation order")
    if arch == 70:  # K-major, with each R x 2 run of channels transposed
        codes = w.codes().t().reshape(-1, w.scheme.channels_per_line, 2).mT.flatten()
        data = pack_words(codes, w.scheme.bits).view(torch.int8)
    else:
        data = w.qweight
    scale = w.scales[:, 0] if w.scheme.group_size == PER_CHANNEL else w.scales.t()
    return data.reshape(-1, w.shape[1]), scale.contiguous()


def read(qweight: Tensor, scale: Tensor, scheme: Scheme, arch: int) -> QuantizedWeight:
    if qweight.ndim != 2 or qweight.dtype != torch.int8:
        raise QuantkitError(
            f"Paddle's qweight is 2-D int8, not {list(qweight.shape)} {qweight.dtype}"
        )
    n, k = shape = (qweight.shape[0] * 8 // scheme.bits, qweight.shape[1])
    _check_holds(shape, scheme, arch)
    expected = (n,) if scheme.group_size == PER_CHANNEL else (scheme.groups(k), n)
    if scale.shape != expected:
        raise QuantkitError(
            f"{scheme.name} bytes of shape {list(qweight.shape)} need scales {list(expected)}, "
            f"not {list(scale.shape)}; check bits and group_size"
        )
    scales = scale.reshape(-1, n).t().contiguous()
    if arch == 70:
        runs = unpack_words(qweight, scheme.bits).reshape(-1, 2, scheme.channels_per_line)
        return QuantizedWeight.from_codes(runs.mT.reshape(k, n).t(), scales, None, scheme)
    return QuantizedWeight(qweight.reshape(scheme.packed_shape(shape)), scales, None, shape, scheme)


def _check_holds(shape: Sequence[int], scheme: Scheme, arch: int) -> None:
    if arch not in _ARCHS:
        raise QuantkitError(f"Paddle's arch is one of {_ARCHS}, not {arch!r}")
    if "paddle" not in scheme.held_by or scheme.zero_point or scheme.group_size == 32:
        raise QuantkitError(
            f"Paddle has int4 and int8, with no zero points and no groups of 32, not {scheme.name}"
        )
    if len(shape) != 2 or shape[0] % 16 or shape[1] % 64:
        raise QuantkitError(
            f"Paddle needs [N, K] with N a multiple of 16 and K of 64, not {list(shape)}"
        )
