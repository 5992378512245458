"""Make a model's own calls fast: whoever asks it for one more token gets a replayed CUDA graph.

`generate`, pipelines and hand-written loops all call the model so. None of them is changed, and so
every setting, streamer and stopping criterion works as it does on the dense model.
"""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import FrameType
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel

from quantkit import compat
from quantkit.decoding.decoder import Decoder, decline, run_own_code
from quantkit.decoding.step import Call
from quantkit.fusion.functions import fusing_functions
from quantkit.fusion.guard import is_library_object
from quantkit.fusion.modules import RowModules
from quantkit.fusion.tape import leaves
from quantkit.models import compat as hf_compat
from quantkit.nn.layers import PackedLinear
from quantkit.ops.linear.cuda import compile_for
from quantkit.runtime.gpu import has_kernels

_LARGE = 1 << 18  # weights in a matrix whose product on a CPU outlasts the Python around it
_FEWEST_TO_FUSE = 512  # tokens in a call; below this, Python limits the speed even when fused


def install(module: nn.Module) -> None:
    """Turn the fast path on for each outermost transformers model in it, packed or dense."""
    if isinstance(module, PreTrainedModel):
        _path_of(module).is_on = True
    else:
        for child in module.children():
            install(child)


@contextmanager
def enabled(module: nn.Module) -> Iterator["_Thread"]:
    """Turn the fast path on for this thread, which must not change the model meanwhile."""
    thread = _path_of(next(m for m in module.modules() if isinstance(m, PreTrainedModel))).thread
    thread.is_trusted, thread.replayed = True, False
    try:
        yield thread
    finally:
        thread.is_trusted = False


def _path_of(model: nn.Module, is_on: bool = False) -> "FastPath":
    if "_quantkit" not in vars(model):
        vars(model)["_quantkit"] = path = FastPath(model, is_on)
        compat.route_calls(model, path)
    return cast(FastPath, vars(model)["_quantkit"])


def is_fast(x: Tensor) -> bool:
    """Whether there are kernels to fuse with."""
    return has_kernels(x)


def gains_by_replay(model: nn.Module) -> bool:
    """On a CPU. A model with only small layers takes a few milliseconds for a token either way."""
    layers = (m for m in model.modules() if isinstance(m, PackedLinear))
    return any(layer.logical_shape.numel() >= _LARGE for layer in layers)


class _Thread(threading.local):
    is_trusted = False
    replayed = False  # in its last call
    loop: "weakref.ref[Any] | None" = None  # alive while this thread's `generate` runs
    loop_has_no_user_code = False


class FastPath:
    """`model(...)` calls this."""

    def __init__(self, model: nn.Module, is_on: bool) -> None:
        self.is_on, self.thread = is_on, _Thread()
        self._model, self._lock = weakref.ref(model), threading.RLock()
        self.decoder, self.modules, self._is_first_call = Decoder(self._lock), RowModules(), True

    def __reduce__(self) -> tuple[Any, ...]:
        return _path_of, (self._model(), self.is_on)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = cast(nn.Module, self._model())
        is_traced = torch.compiler.is_compiling() or compat.is_tracer_active()
        if is_traced or not (self.is_on or self.thread.is_trusted):
            return compat.MODULE_CALL(model, *args, **kwargs)
        x = next(leaves(Tensor, (args, tuple(kwargs.values()))), None)
        if x is None or (x.is_cuda and torch.cuda.is_current_stream_capturing()):
            return compat.MODULE_CALL(model, *args, **kwargs)
        call, fuses = Call.of(args, kwargs), is_fast(x)
        if not (fuses or (call and x.is_cpu and self.is_on and gains_by_replay(model))):
            self.thread.replayed, self.thread.loop = False, None
            return compat.MODULE_CALL(model, *args, **kwargs)
        if torch.is_grad_enabled() or model.training or compat.is_any_autocast_enabled():
            if call:
                decline("gradients, training or autocast are on")
            return compat.MODULE_CALL(model, *args, **kwargs)
        with self._lock:
            if self._is_first_call and x.is_cuda:
                self._is_first_call = False
                self._compile_matmuls(model, x)
            if call:
                is_unchanged = self.thread.is_trusted or self._is_in_library_loop(
                    compat.caller_of_module()
                )
                output, self.thread.replayed = self.decoder(model, call, is_unchanged, fuses)
                return output
            self.thread.replayed, self.thread.loop = False, None
            is_long = x.ndim > 1 and x.shape[:2].numel() >= _FEWEST_TO_FUSE
            with self._fusing(model, x) if is_long else nullcontext():
                output = run_own_code(model, dict(enumerate(args)) | kwargs)
        is_generating = self.thread.is_trusted or hf_compat.is_sampling_loop(
            compat.caller_of_module()
        )
        if is_generating and not any(
            isinstance(part, Cache) for part in compat.tree_flatten(output)[0]
        ):
            decline("it keeps no cache of a kind that transformers defines")
        return output

    @contextmanager
    def _fusing(self, model: nn.Module, x: Tensor) -> Iterator[None]:
        modules = list(model.modules())
        with (
            self.modules.fusing(modules),
            fusing_functions(map(type, modules), (len(x), x.shape[1])),
        ):
            yield

    def _is_in_library_loop(self, caller: FrameType) -> bool:
        """Whether only the libraries' code has run in this thread since the model's last step.

        Looking at every module takes longer than a small model's step, and is needless then.
        """
        if not hf_compat.is_sampling_loop(caller):
            return False
        if self.thread.loop and self.thread.loop() is not None:
            return self.thread.loop_has_no_user_code
        criteria, callbacks = hf_compat.callbacks_of(caller)
        self.thread.loop = weakref.ref(criteria)
        self.thread.loop_has_no_user_code = all(map(is_library_object, callbacks))
        return False

    def _compile_matmuls(self, model: nn.Module, x: Tensor) -> None:
        """Those of the first prompt and of the steps after it, side by side."""
        weights = {
            (m.logical_shape, m.scheme): m for m in model.modules() if isinstance(m, PackedLinear)
        }
        counts = x.shape[:2].numel(), len(x)
        compile_for([(m.packed(), m.dense_dtype) for m in weights.values()], counts, x.get_device())
