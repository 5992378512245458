"""The layouts that torch's own CPU kernels read. They exist only in memory, never in a checkpoint.

Each is held as [blocks, channels in a block, bytes in a row, 1, 1]. No stored weight has that rank,
so a tensor always says which layout it is in, also to another CPU.
"""

from abc import ABC, abstractmethod

from torch import Tensor

RANK = 5
ROW_MULTIPLE = K_MULTIPLE = 64  # N and K are padded to these


class CpuLayout(ABC):
    """One format's layout, `data`, and its kernel. Scales and zero points are [groups, N] here."""

    @abstractmethod
    def block_rows(self) -> int: ...

    @abstractmethod
    def group_width(self, padded_k: int, group_size: int) -> int:
        """A width that the kernel takes, and that divides the row and the scheme's groups."""

    @abstractmethod
    def pack(self, codes: Tensor) -> Tensor:
        """The bytes of padded codes."""

    @abstractmethod
    def unpack(self, data: Tensor) -> Tensor:
        """The codes, padding included."""

    @abstractmethod
    def gather(self, data: Tensor, rows: Tensor) -> Tensor:
        """The codes of any rows, with K still padded."""

    @abstractmethod
    def dequantize(self, data: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
        """[K, N], in float32."""

    @abstractmethod
    def table(self, scales: Tensor, zeros: Tensor | None) -> Tensor:
        """Float32 scales and uint8 zero points, as `matmul` takes them."""

    @abstractmethod
    def matmul(self, x: Tensor, rows: Tensor, table: Tensor) -> Tensor:
        """`rows` is `data` as uint8 [N, bytes in a row]."""
