"""A quantized weight: packed codes, scales and zero points, as plain tensors."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from quantkit.errors import QuantkitError
from quantkit.schemes import Scheme
from quantkit.sizes import ceil_div

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


class QuantizedWeight:
    """An [N, K] matrix, or [E, N, K] experts, whose values `scheme.decode` gives.

    `qweight` is int8 in the scheme's stored layout, `scales` is [..., N, G], and `zeros` is uint8
    of the same shape, or None where every zero point is the scheme's midpoint. mxfp4's and
    nvfp4's scales are bytes, and nvfp4 has float32 `tensor_scales` [..., N, 1] too.

    `order` is None, except in weights imported with an activation order. There, stored column j is
    input order[j], and only `codes` and `stored_columns` show the columns as they are stored.
    """

    def __init__(
        self,
        qweight: Tensor,
        scales: Tensor,
        zeros: Tensor | None,
        shape: Sequence[int],
        scheme: Scheme,
        order: Tensor | None = None,
        tensor_scales: Tensor | None = None,
    ) -> None:
        if len(shape) not in (2, 3) or min(shape) < 1:
            raise QuantkitError(f"a weight is [N, K] or [E, N, K] and not empty, not {list(shape)}")
        for what, part, is_needed in (
            ("zero points", zeros, scheme.zero_point),
            ("tensor scales", tensor_scales, scheme.has_tensor_scale),
        ):
            if (part is not None) != is_needed:
                raise QuantkitError(f"{scheme.name} {'needs' if is_needed else 'has no'} {what}")
        self.qweight, self.scales, self.zeros, self.order = qweight, scales, zeros, order
        self.shape, self.scheme, self.tensor_scales = torch.Size(shape), scheme, tensor_scales
        groups = (*shape[:-1], scheme.groups(shape[-1]))
        self._check("qweight", qweight, scheme.packed_shape(shape), (torch.int8,))
        self._check("scales", scales, groups, scheme.scale_dtypes)
        if zeros is not None:
            self._check("zeros", zeros, groups, (torch.uint8,))
        if order is not None:
            self._check("order", order, (shape[-1],), (torch.int32,))
        if tensor_scales is not None:
            self._check("tensor_scales", tensor_scales, (*shape[:-1], 1), (torch.float32,))

    def _check(
        self, name: str, tensor: Tensor, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...]
    ) -> None:
        if tensor.shape != shape or tensor.dtype not in dtypes or tensor.device != self.device:
            raise QuantkitError(
                f"{name} of a {list(self.shape)} {self.scheme.name} weight must be {list(shape)} "
                f"{' or '.join(map(str, dtypes))} on {self.device}, "
                f"not {list(tensor.shape)} {tensor.dtype} on {tensor.device}"
            )

    def __repr__(self) -> str:
        return (
            f"QuantizedWeight({list(self.shape)}, {self.scheme.name}, {self.dtype}, {self.device})"
        )

    @property
    def device(self) -> torch.device:
        return self.scales.device

    @property
    def dtype(self) -> torch.dtype:
        """The scales' dtype, or bfloat16 where they are bytes. `dequantize` gives it by default."""
        return torch.bfloat16 if self.scheme.scale_fields else self.scales.dtype

    @classmethod
    def from_codes(
        cls,
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor | None,
        scheme: Scheme,
        order: Tensor | None = None,
        tensor_scales: Tensor | None = None,
    ) -> "QuantizedWeight":
        """Pack unsigned uint8 codes [..., N, K]. The other tensors are as they are stored."""
        zeros, tensor_scales = (t if t is None else t.contiguous() for t in (zeros, tensor_scales))
        qweight, scales = scheme.pack(codes), scales.contiguous()
        return cls(qweight, scales, zeros, codes.shape, scheme, order, tensor_scales)

    @classmethod
    def from_rounded(
        cls, codes: Tensor, scales: Tensor, zeros: Tensor | None, scheme: Scheme
    ) -> "QuantizedWeight":
        """Likewise from the scales' values, which methods work on."""
        scales, tensor_scales = scheme.store_scales(scales)
        return cls.from_codes(codes, scales, zeros, Scheme.parse(scheme.name), None, tensor_scales)

    def map_parts(self, change: Callable[[Tensor], Tensor]) -> "QuantizedWeight":
        """The same weight, on the tensors that `change` makes of this one's."""
        zeros, order, tensor_scales = (
            t if t is None else change(t) for t in (self.zeros, self.order, self.tensor_scales)
        )
        qweight, scales = change(self.qweight), change(self.scales)
        return QuantizedWeight(
            qweight, scales, zeros, self.shape, self.scheme, order, tensor_scales
        )

    def _select(self, qweight: Tensor, channels: Callable[[Tensor], Tensor]) -> "QuantizedWeight":
        """With these codes, and what `channels` takes of each tensor with a row per channel."""
        zeros, tensor_scales = (
            t if t is None else channels(t) for t in (self.zeros, self.tensor_scales)
        )
        shape = (*(scales := channels(self.scales)).shape[:-1], self.shape[-1])
        return QuantizedWeight(
            qweight, scales, zeros, shape, self.scheme, self.order, tensor_scales
        )

    def scale_values(self) -> Tensor:
        """What each group's levels are multiplied by, as floats [..., N, G]."""
        return self.scheme.scale_values(self.scales, self.tensor_scales)

    def codes(self) -> Tensor:
        """The unsigned codes, uint8 [..., N, K]."""
        return self.scheme.unpack(self.qweight.detach(), self.shape)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The dense weight, in plain torch. `ops.dequantize` gives the same bits from a kernel."""
        return self.by_input(self.stored_columns(dtype or self.dtype))

    def stored_columns(self, dtype: torch.dtype) -> Tensor:
        """Likewise, but not yet in the order of the inputs."""
        return self.scheme.decode(self.codes(), self.scale_values(), self.zeros, dtype)

    def by_input(self, stored: Tensor) -> Tensor:
        """Put the last axis, which runs over the stored columns, in the order of the inputs."""
        return stored if self.order is None else stored.index_select(-1, self.order.argsort())

    def lookup(self, ids: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Rows `ids` of the dense weight, as an embedding gives them."""
        flat, k, r = ids.flatten(), self.shape[-1], self.scheme.channels_per_line
        scales = self.scales.index_select(0, flat)  # refuses ids outside the table
        zeros, tensor_scales = (
            t if t is None else t[flat] for t in (self.zeros, self.tensor_scales)
        )
        scales = self.scheme.scale_values(scales, tensor_scales)
        lines = self.scheme.unpack(self.qweight.detach()[flat // r], (len(flat) * r, k))
        codes = lines[torch.arange(len(flat), device=self.device) * r + flat % r]
        stored = self.scheme.decode(codes, scales, zeros, dtype or self.dtype)
        return self.by_input(stored).view(*ids.shape, k)

    def to(self, device: torch.device | str | int) -> "QuantizedWeight":
        """The same weight on another device. Its dtypes never change."""
        return self.map_parts(lambda part: part.detach().to(torch.device(device)))

    def expert(self, index: int) -> "QuantizedWeight":
        """A view of one matrix of an [E, N, K] weight."""
        return self._select(self.qweight.detach()[index], lambda part: part[index])

    def rows(self, start: int, stop: int) -> "QuantizedWeight":
        """A view of a range of output channels, which starts on a line."""
        r = self.scheme.channels_per_line
        if start % r:
            raise QuantkitError(f"a range of rows must start at a multiple of {r}, not {start}")
        qweight = self.qweight[..., start // r : ceil_div(stop, r), :, :]
        return self._select(qweight, lambda part: part[..., start:stop, :])

    @classmethod
    def cat(cls, parts: Sequence["QuantizedWeight"]) -> "QuantizedWeight":
        """Join weights of one scheme, dtype, K and order along N."""
        scheme, k, order = parts[0].scheme, parts[0].shape[-1], parts[0].order
        if not all(part.joins(parts[0]) for part in parts):
            raise QuantkitError(f"cannot join weights of different kinds: {list(parts)}")
        scales = torch.cat([part.scales for part in parts], -2)
        zeros, tensor_scales = (
            torch.cat(some, -2) if (some := [t for t in each if t is not None]) else None
            for each in zip(*((part.zeros, part.tensor_scales) for part in parts), strict=True)
        )
        if any(part.shape[-2] % scheme.channels_per_line for part in parts[:-1]):
            codes = torch.cat([part.codes() for part in parts], -2)
            return cls.from_codes(codes, scales, zeros, scheme, order, tensor_scales)
        qweight = torch.cat([part.qweight for part in parts], -3)
        return cls(qweight, scales, zeros, (*scales.shape[:-1], k), scheme, order, tensor_scales)

    def joins(self, other: "QuantizedWeight") -> bool:
        kinds = {(w.scheme, w.dtype, w.device, w.shape[-1]) for w in (self, other)}
        if len(kinds) > 1 or self.order is None or other.order is None:
            return len(kinds) == 1 and self.order is other.order
        return torch.equal(self.order, other.order)

    def to_paddle(self, arch: int = 80) -> tuple[Tensor, Tensor]:
        """Paddle's int8 [N * bits / 8, K] bytes and its [N] or [G, N] scales."""
        from quantkit.formats import paddle

        return paddle.write(self, arch)

    @classmethod
    def from_paddle(
        cls,
        qweight: Tensor,
        scale: Tensor,
        bits: int = 4,
        group_size: int | None = None,
        arch: int = 80,
    ) -> "QuantizedWeight":
        """Read what Paddle's `weight_quantize` returned for these options."""
        from quantkit.formats import paddle

        return paddle.read(qweight, scale, Scheme.of(bits, group_size), arch)


def rows_per_piece(k: int, device: torch.device) -> int:
    """Rows to work on at once: whole lines of any layout, and few enough for a CPU's cache."""
    elements = 1 << 20 if device.type == "cpu" else 1 << 25
    return max(1, elements // k // 64) * 64
