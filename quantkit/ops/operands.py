"""Check dense operands, and lay them out for kernels that move up to 16 bytes at a time."""

import math

from torch import Tensor

from quantkit.errors import QuantkitError
from quantkit.weight import FLOAT_DTYPES


def check_floats(name: str, x: Tensor) -> None:
    if not isinstance(x, Tensor) or not x.ndim or x.dtype not in FLOAT_DTYPES:
        raise QuantkitError(
            f"{name} must be a float16, bfloat16 or float32 tensor with an axis, not {describe(x)}"
        )


def check_beside(
    name: str, tensor: Tensor | None, x: Tensor, shape: tuple[int, ...], any_float: bool = False
) -> None:
    """`tensor` is None, or has this shape, x's device and, unless `any_float`, x's dtype."""
    dtypes = FLOAT_DTYPES if any_float else (x.dtype,)
    if tensor is not None and (
        not isinstance(tensor, Tensor)
        or tensor.shape != shape
        or tensor.dtype not in dtypes
        or tensor.device != x.device
    ):
        raise QuantkitError(
            f"{name} must be {list(shape)} {' or '.join(map(str, dtypes))} on {x.device}, "
            f"not {describe(tensor)}"
        )


def describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{list(value.shape)} {value.dtype} on {value.device}"
    return f"of type {type(value).__name__}"


def as_rows(x: Tensor, width: int) -> Tensor:
    """[rows, width] with contiguous rows: a view where one exists."""
    rows = x.reshape(-1, width)
    return rows if rows.stride(1) == 1 else rows.contiguous()


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def vector_length(width: int, item_bytes: int, *tensors: Tensor | None) -> int:
    """The most elements, up to 16 bytes, that divide `width` and every row's address."""
    length = math.gcd(width, 16 // item_bytes)
    for tensor in tensors:
        if tensor is not None:
            length = math.gcd(length, tensor.data_ptr() // tensor.itemsize, *tensor.stride()[:-1])
    return length
