"""A quantized weight: packed codes, scales and zero points, as plain tensors."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from quantkit.errors import QuantkitError
from quantkit.schemes import Scheme
from quantkit.sizes import ceil_div

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


class QuantizedWeight:
    """An [N, K] matrix, or [E, N, K] experts, whose values `scheme.decode` gives.

    `qweight` is int8 in the scheme's stored layout, `scales` is [..., N, G], and `zeros` is uint8
    of the same shape, or None where every zero point is the scheme's midpoint.

    `order` is None, except in weights imported with an activation order. There, stored column j is
    input order[j], and only `codes` and `code_pieces` show the columns as they are stored.
    """

    def __init__(
        self,
        qweight: Tensor,
        scales: Tensor,
        zeros: Tensor | None,
        shape: Sequence[int],
        scheme: Scheme,
        order: Tensor | None = None,
    ) -> None:
        if len(shape) not in (2, 3) or min(shape) < 1:
            raise QuantkitError(f"a weight is [N, K] or [E, N, K] and not empty, not {list(shape)}")
        if (zeros is not None) != scheme.zero_point:
            raise QuantkitError(
                f"{scheme.name} {'needs' if scheme.zero_point else 'has no'} zero points"
            )
        self.qweight, self.scales, self.zeros, self.order = qweight, scales, zeros, order
        self.shape, self.scheme = torch.Size(shape), scheme
        groups = (*shape[:-1], scheme.groups(shape[-1]))
        self._check("qweight", qweight, scheme.packed_shape(shape), (torch.int8,))
        self._check("scales", scales, groups, scheme.scale_dtypes)
        if zeros is not None:
            self._check("zeros", zeros, groups, (torch.uint8,))
        if order is not None:
            self._check("order", order, (shape[-1],), (torch.int32,))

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
        """The scales' dtype, which `dequantize` gives by default."""
        return self.scales.dtype

    @classmethod
    def from_codes(
        cls,
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor | None,
        scheme: Scheme,
        order: Tensor | None = None,
    ) -> "QuantizedWeight":
        """Pack unsigned uint8 codes [..., N, K]."""
        zeros = None if zeros is None else zeros.contiguous()
        return cls(scheme.pack(codes), scales.contiguous(), zeros, codes.shape, scheme, order)

    def codes(self) -> Tensor:
        """The unsigned codes, uint8 [..., N, K]."""
        return self.scheme.unpack(self.qweight.detach(), self.shape)

    def code_pieces(self) -> Iterator[tuple[slice, Tensor]]:
        """The rows of an [N, K] weight and their codes, a cache's worth at a time."""
        n, k = self.shape
        for start in range(0, n, step := rows_per_piece(k, self.device)):
            yield slice(start, start + step), self.rows(start, start + step).codes()

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The dense weight, in plain torch. `ops.dequantize` gives the same bits from a kernel."""
        stored = self.scheme.decode(self.codes(), self.scales, self.zeros, dtype or self.dtype)
        return self.by_input(stored)

    def by_input(self, stored: Tensor) -> Tensor:
        """Put the last axis, which runs over the stored columns, in the order of the inputs."""
        return stored if self.order is None else stored.index_select(-1, self.order.argsort())

    def lookup(self, ids: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Rows `ids` of the dense weight, as an embedding gives them."""
        flat, k, r = ids.flatten(), self.shape[-1], self.scheme.channels_per_line
        scales = self.scales.index_select(0, flat)  # refuses ids outside the table
        zeros = None if self.zeros is None else self.zeros[flat]
        lines = self.scheme.unpack(self.qweight.detach()[flat // r], (len(flat) * r, k))
        codes = lines[torch.arange(len(flat), device=self.device) * r + flat % r]
        stored = self.scheme.decode(codes, scales, zeros, dtype or self.dtype)
        return self.by_input(stored).view(*ids.shape, k)

    def to(self, device: torch.device | str | int) -> "QuantizedWeight":
        """The same weight on another device. Its dtypes never change."""
        device = torch.device(device)
        zeros = None if self.zeros is None else self.zeros.to(device)
        qweight, scales = self.qweight.detach().to(device), self.scales.to(device)
        order = None if self.order is None else self.order.to(device)
        return QuantizedWeight(qweight, scales, zeros, self.shape, self.scheme, order)

    def expert(self, index: int) -> "QuantizedWeight":
        """A view of one matrix of an [E, N, K] weight."""
        zeros = None if self.zeros is None else self.zeros[index]
        qweight, scales = self.qweight.detach()[index], self.scales[index]
        return QuantizedWeight(qweight, scales, zeros, self.shape[1:], self.scheme, self.order)

    def rows(self, start: int, stop: int) -> "QuantizedWeight":
        """A view of a range of output channels, which starts on a line."""
        r = self.scheme.channels_per_line
        if start % r:
            raise QuantkitError(f"a range of rows must start at a multiple of {r}, not {start}")
        scales = self.scales[..., start:stop, :]
        zeros = None if self.zeros is None else self.zeros[..., start:stop, :]
        qweight = self.qweight[..., start // r : ceil_div(stop, r), :, :]
        shape = (*scales.shape[:-1], self.shape[-1])
        return QuantizedWeight(qweight, scales, zeros, shape, self.scheme, self.order)

    @classmethod
    def cat(cls, parts: Sequence["QuantizedWeight"]) -> "QuantizedWeight":
        """Join weights of one scheme, dtype, K and order along N."""
        scheme, k, order = parts[0].scheme, parts[0].shape[-1], parts[0].order
        if not all(part.joins(parts[0]) for part in parts):
            raise QuantkitError(f"cannot join weights of different kinds: {list(parts)}")
        scales = torch.cat([part.scales for part in parts], -2)
        all_zeros = [part.zeros for part in parts if part.zeros is not None]
        zeros = torch.cat(all_zeros, -2) if all_zeros else None
        if any(part.shape[-2] % scheme.channels_per_line for part in parts[:-1]):
            codes = torch.cat([part.codes() for part in parts], -2)
            return cls.from_codes(codes, scales, zeros, scheme, order)
        qweight = torch.cat([part.qweight for part in parts], -3)
        return cls(qweight, scales, zeros, (*scales.shape[:-1], k), scheme, order)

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
