"""Every private name of torch that quantkit uses. tests/test_compat.py notices if one goes.

The rest of the code also reads the registries that nn.Module documents for its subclasses, such as
`_parameters`, and overrides the methods that it offers them, such as `_apply`.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._weights_only_unpickler import Unpickler as WeightsOnlyUnpickler
from torch.nn.attention import SDPBackend
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from quantkit.weak import WeakMethod

__all__ = [
    "TorchDispatchMode",
    "WeightsOnlyUnpickler",
    "tree_flatten",
    "tree_map_only",
    "tree_unflatten",
]

READ_SCALAR = torch.ops.aten._local_scalar_dense.default
RMS_NORM = torch.ops.aten._fused_rms_norm.default
SOFTMAX = torch.ops.aten._softmax.default
# Those of a module's attributes that a call without gradients never looks at.
IDLE_REGISTRIES = {
    name
    for name in vars(nn.Module())
    if any(s in name for s in ("state_dict", "backward", "hooks_"))
} | {"_non_persistent_buffers_set", "_compiled_call_impl"}
without_dispatch_modes = _disable_current_modes
SDPA: Callable[..., Tensor] = torch._C._nn.scaled_dot_product_attention  # whatever a user patches
MODULE_CALL: Callable[..., Any] = nn.Module._call_impl
without_subclass_functions = torch._C.DisableTorchFunctionSubclass
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
cpu_multiplies_bfloat16 = torch.cpu._is_avx512_bf16_supported


def parameter_without_data(cls: Any, shape: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """An instance of a tensor subclass, which passes for a frozen nn.Parameter."""
    with torch._C.DisableTorchFunction():  # a dry run would answer with a placeholder
        tensor: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
    tensor._is_param = True
    return tensor


def set_own_thread_count(count: int) -> None:
    """For the calling thread alone. `torch.set_num_threads` also sets that of all later threads."""
    torch.get_num_threads()  # a thread's first call would reset the count
    ctypes.CDLL(torch._C.__file__).omp_set_num_threads(count)


def raw_stream_getter() -> Callable[[int], int]:
    """A device's current stream, for a tenth of the public call's time. CUDA builds only."""
    return torch._C._cuda_getCurrentRawStream


def leave_out_of_fsdp1(parameter: Tensor) -> None:
    """It can flatten only floats of one dtype. Each rank then keeps this parameter whole."""
    vars(parameter)["_fsdp_flattened"] = True


def is_tracer_active() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._get_tracing_state() is not None


def is_routed(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None


def set_route(module: nn.Module, function: Callable[..., Any] | None) -> None:
    """`module(...)` then calls `function`, as after `module.compile()`. Copies forget it."""
    if function is None:
        del vars(module)["_compiled_call_impl"]
    else:
        vars(module)["_compiled_call_impl"] = function


def route_calls(module: nn.Module, function: Callable[..., Any]) -> None:
    """`set_route` for good. DataParallel's replicas would keep it, and call the original."""
    set_route(module, function)
    vars(module)["_replicate_for_data_parallel"] = WeakMethod(_unrouted_replica, module)


def _unrouted_replica(module: Any) -> Any:
    replica = type(module)._replicate_for_data_parallel(module)
    set_route(replica, None)
    vars(replica).pop("generate", None)
    return replica


def global_forward_hooks() -> list[dict[int, Any]]:
    return [nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks]


def forward_hooks(module: nn.Module) -> list[Any]:
    """All that run in a call of the module or of one inside it."""
    own = (hooks for m in module.modules() for hooks in (m._forward_hooks, m._forward_pre_hooks))
    return [hook for hooks in (*global_forward_hooks(), *own) for hook in hooks.values()]


def flash_attention(q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int) -> Tensor:
    """Causal within a window, on [B, S, heads, D]. The last query belongs to the last key."""
    sizes, band = (q.shape[1], k.shape[1]), {"window_size_left": window - 1, "window_size_right": 0}
    forward = torch.ops.aten._flash_attention_forward
    y: Tensor = forward(q, k, v, None, None, *sizes, 0.0, True, False, scale=scale, **band)[0]
    return y


def cudnn_causal_attention(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
    """On [B, heads, S, D]. The public call would heed a switch that all threads share."""
    forward = torch.ops.aten._scaled_dot_product_cudnn_attention
    y: Tensor = forward(q, k, v, None, False, 0.0, True, scale=scale)[0]
    return y


def takes_cudnn(*args: Any, **kwargs: Any) -> bool:
    """Whether torch's attention would give a call with these arguments to cuDNN."""
    with without_dispatch_modes():
        return bool(torch._fused_sdp_choice(*args, **kwargs) == SDPBackend.CUDNN_ATTENTION.value)


def sdpa_in_flash(q: Tensor, k: Tensor, v: Tensor, is_causal: bool, scale: float | None) -> Tensor:
    return torch._scaled_dot_product_flash_attention(q, k, v, 0.0, is_causal, scale=scale)[0]


def sdpa_in_efficient(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, is_causal: bool, scale: float | None
) -> Tensor:
    forward = torch._scaled_dot_product_efficient_attention
    return forward(q, k, v, bias, False, 0.0, is_causal, scale=scale)[0]


def is_composite(op: Any) -> bool:
    return bool(op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd))


def schema_of(op: Any) -> Any:
    return op._schema
