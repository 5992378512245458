"""Read the device and dtype that a caller names."""

import psutil  # type: ignore[import-untyped]
import torch

from quantkit.errors import QuantkitError
from quantkit.weight import FLOAT_DTYPES


def choose_device(device: torch.device | str | None) -> torch.device:
    """None is the GPU if there is one. A GPU that was asked for is never swapped for the CPU."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device(device)
    except RuntimeError:
        chosen = None
    if chosen is None or chosen.type not in ("cpu", "cuda"):
        raise QuantkitError(f"the device must be cpu, cuda or cuda:N, not {device!r}")
    if chosen.type == "cuda" and (chosen.index or 0) >= torch.cuda.device_count():
        raise QuantkitError(
            f"{chosen} was asked for, but torch finds {torch.cuda.device_count()} CUDA devices; "
            "use the device cpu, or install a CUDA build of torch"
        )
    return chosen


def choose_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    if dtype is None:
        return None
    for known in FLOAT_DTYPES:
        if dtype in (known, dtype_name(known)):
            return known
    raise QuantkitError(f"the dtype must be float16, bfloat16 or float32, not {dtype!r}")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def free_bytes(device: torch.device) -> int:
    is_gpu = device.type == "cuda"
    return int(torch.cuda.mem_get_info(device)[0] if is_gpu else psutil.virtual_memory().available)
