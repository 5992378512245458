"""Every private name of torch that quantkit uses. tests/test_compat.py notices if one goes.

The rest of the code also reads the registries that nn.Module documents for its subclasses, such as
`_parameters`, and overrides the methods that it offers them, such as `_apply`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._weights_only_unpickler import Unpickler as WeightsOnlyUnpickler
from torch.utils._pytree import tree_map_only

__all__ = ["WeightsOnlyUnpickler", "tree_map_only"]

MODULE_CALL = nn.Module._call_impl
without_subclass_functions = torch._C.DisableTorchFunctionSubclass
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
cpu_multiplies_bfloat16 = torch.cpu._is_avx512_bf16_supported
pack_int4_for_cpu = torch._convert_weight_to_int4pack_for_cpu
int4_matmul_on_cpu = torch._weight_int4pack_mm_for_cpu
int8_matmul = torch._weight_int8pack_mm


def parameter_without_data(cls: Any, shape: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """An instance of a tensor subclass, which passes for a frozen nn.Parameter."""
    tensor: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
    tensor._is_param = True
    return tensor


def raw_stream_getter() -> Callable[[int], int]:
    """A device's current stream, for a tenth of the public call's time. CUDA builds only."""
    return torch._C._cuda_getCurrentRawStream


def is_tracer_active() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._get_tracing_state() is not None


def version_of(tensor: Tensor) -> int:
    """It grows with each change in place. Inference tensors count none."""
    return 0 if tensor.is_inference() else tensor._version


def schema_of(op: Any) -> Any:
    return op._schema
