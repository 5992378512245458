"""int8: 256 even levels."""

from typing import ClassVar

import torch
from torch import Tensor

from quantkit import compat
from quantkit.schemes.integer import Integer
from quantkit.schemes.layout_cpu import ROW_MULTIPLE, CpuLayout
from quantkit.schemes.scheme import PER_CHANNEL


class _SignedRows(CpuLayout):
    """Row-major levels, with one scale for each row."""

    def block_rows(self) -> int:
        return ROW_MULTIPLE

    def group_width(self, padded_k: int, group_size: int) -> int:
        return padded_k

    def pack(self, codes: Tensor) -> Tensor:
        return codes ^ 128

    def unpack(self, data: Tensor) -> Tensor:
        return data.view(-1, data.shape[2]).view(torch.uint8) ^ 128

    def gather(self, data: Tensor, rows: Tensor) -> Tensor:
        return data.view(-1, data.shape[2])[rows].view(torch.uint8) ^ 128

    def dequantize(self, data: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
        return data.view(-1, data.shape[2]).float().mul_(scales[0, :, None]).t()

    def table(self, scales: Tensor, zeros: Tensor | None) -> Tensor:
        return scales[0].bfloat16()

    def matmul(self, x: Tensor, rows: Tensor, table: Tensor) -> Tensor:
        return compat.int8_matmul(x, rows.view(torch.int8), table)


class Int8(Integer):
    format, bits, span = "int8", 8, 255
    default_group_size = PER_CHANNEL
    scale_factors = 1.0, 0.97, 0.985, 1.015, 1.03
    policy, cpu = "Int8", _SignedRows()
    held_by = "compressed-tensors", "paddle"
    ggml_types: ClassVar = {False: "Q8_0"}

    def why_no_cpu_kernel(self) -> str | None:
        return None if self == Int8(PER_CHANNEL) else super().why_no_cpu_kernel()
