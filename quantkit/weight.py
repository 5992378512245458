"""A quantized weight: packed codes, scales and zero points, as plain tensors."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from quantkit.errors import QuantkitError
from quantkit.schemes import Scheme, layout_cpu
from quantkit.sizes import ceil_div

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


class QuantizedWeight:
    """An [N, K] matrix, or [E, N, K] experts, whose values `scheme.decode` gives.

    `qweight` is int8 in the scheme's stored layout, `scales` is [..., N, G], and `zeros` is uint8
    of the same shape, or None where every zero point is the scheme's midpoint.

    `order` is None, except in weights imported with an activation order. There, stored column j is
    input order[j], and only `codes` and `code_pieces` show the columns as they are stored.

    The codes live in `storage`. On a CPU they may take the scheme's `cpu` layout in place of the
    stored one, so that there is no second copy. A plain tensor changes layout at its first matmul.
    A Parameter, which others can see, changes only when its layer asks. A `borrowed` weight, such
    as a view of a larger one, never changes.
    """

    def __init__(
        self,
        qweight: Tensor,
        scales: Tensor,
        zeros: Tensor | None,
        shape: Sequence[int],
        scheme: Scheme,
        order: Tensor | None = None,
        *,
        borrowed: bool = False,
    ) -> None:
        if len(shape) not in (2, 3) or min(shape) < 1:
            raise QuantkitError(f"a weight is [N, K] or [E, N, K] and not empty, not {list(shape)}")
        if (zeros is not None) != scheme.zero_point:
            raise QuantkitError(
                f"{scheme.name} {'needs' if scheme.zero_point else 'has no'} zero points"
            )
        self.storage, self.scales, self.zeros, self.order = qweight, scales, zeros, order
        self.shape, self.scheme, self._borrowed = torch.Size(shape), scheme, borrowed
        groups = (*shape[:-1], scheme.groups(shape[-1]))
        packed_shape = self.stored_shape = scheme.packed_shape(shape)
        if qweight.ndim == layout_cpu.RANK:
            packed_shape = _cpu_shape(shape, scheme, qweight.shape[1])
        self._check("qweight", qweight, packed_shape, (torch.int8,))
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
    def qweight(self) -> Tensor:
        if self.storage.ndim != layout_cpu.RANK:
            return self.storage
        stored = self._repacked(self.scheme.pack).view(self.stored_shape)
        if self._is_private:
            self.storage = stored
        return stored

    @property
    def _is_private(self) -> bool:
        return not (self._borrowed or isinstance(self.storage, torch.nn.Parameter))

    def for_cpu_kernels(self) -> Tensor | None:
        """The codes as torch's CPU kernels read them, if they are so or may be made so."""
        if self._is_private:
            self.lay_out_for_device()
        data = self.storage  # a snapshot, since another thread may restore the stored layout
        return data if self._suits_this_cpu(data) else None

    def lay_out_for_device(self) -> None:
        if not self.storage.is_cpu or self.scheme.why_no_cpu_kernel():
            self.restore_layout()
        elif not self._suits_this_cpu(self.storage):
            self._replace_storage(self._repacked(self._pack_for_cpu))

    def restore_layout(self) -> None:
        if self.storage.ndim == layout_cpu.RANK:
            self._replace_storage(self.qweight)

    def _suits_this_cpu(self, data: Tensor) -> bool:
        return data.ndim == layout_cpu.RANK and data.shape[1] == self.scheme.cpu.block_rows()

    def _pack_for_cpu(self, codes: Tensor) -> Tensor:
        (n, k), scheme = codes.shape, self.scheme
        padding = 0, -k % layout_cpu.K_MULTIPLE, 0, -n % layout_cpu.ROW_MULTIPLE
        data = scheme.cpu.pack(F.pad(codes, padding, value=scheme.midpoint)).contiguous()
        return data.view(torch.int8).view(_cpu_shape((n, k), scheme, scheme.cpu.block_rows()))

    def _repacked(self, pack: Callable[[Tensor], Tensor]) -> Tensor:
        matrices = map(self.expert, range(self.shape[0])) if len(self.shape) == 3 else [self]
        with torch.inference_mode(self.storage.is_inference()):
            return torch.cat([pack(codes) for w in matrices for _, codes in w.code_pieces()])

    def _replace_storage(self, data: Tensor) -> None:
        if isinstance(self.storage, torch.nn.Parameter):
            self.storage.data = data  # tied layers share the Parameter, and must go on sharing it
        else:
            self.storage = data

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
        return _unpack(self.storage.detach(), self.shape, self.scheme)

    def code_pieces(self) -> Iterator[tuple[slice, Tensor]]:
        """The rows of an [N, K] weight and their codes, a cache's worth at a time."""
        (n, k), data = self.shape, self.storage.detach()
        step = rows_per_piece(k, self.device)
        r = data.shape[1] if data.ndim == layout_cpu.RANK else self.scheme.channels_per_line
        for start, piece in zip(range(0, n, step), torch.split(data, step // r), strict=True):
            yield slice(start, start + step), _unpack(piece, (min(step, n - start), k), self.scheme)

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
        data = self.storage.detach()
        if data.ndim == layout_cpu.RANK:
            codes = self.scheme.cpu.gather(data, flat)[:, :k]
        else:
            lines = self.scheme.unpack(data[flat // r], (len(flat) * r, k))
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
        data, scales = self.storage.detach(), self.scales[index]
        if data.ndim == layout_cpu.RANK:  # the matrices lie one after the other
            data = torch.unflatten(data, 0, (self.shape[0], -1))
        return QuantizedWeight(
            data[index], scales, zeros, self.shape[1:], self.scheme, self.order, borrowed=True
        )

    def rows(self, start: int, stop: int) -> "QuantizedWeight":
        """A view of a range of output channels, which starts on a line."""
        r = self.scheme.channels_per_line
        if start % r:
            raise QuantkitError(f"a range of rows must start at a multiple of {r}, not {start}")
        scales = self.scales[..., start:stop, :]
        zeros = None if self.zeros is None else self.zeros[..., start:stop, :]
        qweight = self.qweight[..., start // r : ceil_div(stop, r), :, :]
        shape = (*scales.shape[:-1], self.shape[-1])
        return QuantizedWeight(
            qweight, scales, zeros, shape, self.scheme, self.order, borrowed=True
        )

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
    """Rows to work on at once: whole blocks of any layout, few enough for a CPU's cache."""
    elements = 1 << 20 if device.type == "cpu" else 1 << 25
    return max(1, elements // k // layout_cpu.ROW_MULTIPLE) * layout_cpu.ROW_MULTIPLE


def _unpack(data: Tensor, shape: Sequence[int], scheme: Scheme) -> Tensor:
    if data.ndim == layout_cpu.RANK:
        codes = torch.unflatten(scheme.cpu.unpack(data), 0, (*shape[:-2], -1))
        return codes[..., : shape[-2], : shape[-1]]
    return scheme.unpack(data, shape)


def _cpu_shape(shape: Sequence[int], scheme: Scheme, block: int) -> tuple[int, ...]:
    *experts, n, k = shape
    n, k = n + -n % layout_cpu.ROW_MULTIPLE, k + -k % layout_cpu.K_MULTIPLE
    return math.prod(experts) * (n // block), block, k * scheme.bits // 8, 1, 1
