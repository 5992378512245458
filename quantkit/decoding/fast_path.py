"""Make a model's own calls fast: whoever asks it for one more token gets a replayed CUDA graph.

`generate`, pipelines and hand-written loops all call the model so. Plain greedy search and sampling
also get a loop that does not make the GPU wait.
"""

import copy
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import Cache, GenerationMixin, PreTrainedModel

from quantkit import compat
from quantkit.decoding.call import LONG, Call, Plan, call_module
from quantkit.decoding.decoder import Decoder, context_length, decline, run_own_code
from quantkit.decoding.loop import Loop, Progress, has_only_data, suits_the_loop
from quantkit.errors import QuantkitError
from quantkit.fusion.modules import RowModules
from quantkit.fusion.tape import leaves
from quantkit.models.compat import generates_plainly
from quantkit.nn.layers import PackedLinear
from quantkit.ops.linear.cuda import compile_for
from quantkit.runtime.gpu import has_kernels
from quantkit.weak import WeakMethod

_LARGE = 1 << 18  # weights in a matrix whose product on a CPU outlasts the Python around it


def install(module: nn.Module) -> None:
    """Turn the fast path on for each outermost transformers model in it, packed or dense."""
    if isinstance(module, PreTrainedModel):
        _path_of(module).is_on = True
        if isinstance(module, GenerationMixin) and "generate" not in vars(module):
            vars(module)["generate"] = WeakMethod(_generate, module)
    else:
        for child in module.children():
            install(child)


@contextmanager
def enabled(module: nn.Module, is_new_reply: bool = True) -> Iterator[Progress]:
    """Turn the fast path on for a reply in this thread."""
    path = _path_of(next(m for m in module.modules() if isinstance(m, PreTrainedModel)))
    progress, was_generating = path.thread, path.thread.is_generating
    progress.is_generating, progress.replayed = True, False
    if is_new_reply:
        path.decoder.distrust()
    try:
        yield progress
    finally:
        progress.is_generating, progress.is_unchanged = was_generating, False


def _generate(model: Any, *args: Any, **kwargs: Any) -> Any:
    """`model.generate`. All that we do not know goes to transformers as it is."""
    given = args[1] if len(args) > 1 else kwargs.get("generation_config")
    path = _path_of(model, is_on=True)
    if not path.is_on or torch.compiler.is_compiling():
        return type(model).generate(model, *args, **kwargs)
    settings = copy.copy(model.generation_config)
    for changes in (vars(given) if given else {}, kwargs):
        vars(settings).update({k: v for k, v in changes.items() if v is not None})
    # An assistant's many short calls make up one reply.
    with enabled(model, is_new_reply=not settings.is_assistant) as progress:
        inputs = next(leaves(Tensor, (args, tuple(kwargs.values()))), None)
        if inputs is not None and is_fast(inputs):
            is_unseen = not (settings.return_dict_in_generate or settings.compile_config)
            if settings.cache_implementation == "static" and is_unseen:
                # Ours has what a static cache is asked for, fixed addresses, and needs no compiler.
                kwargs["cache_implementation"] = "dynamic"
            if len(args) <= 2 and has_only_data(kwargs):
                # Without a callback, only transformers runs between two steps.
                progress.is_unchanged = kwargs.get("streamer") is None and generates_plainly(model)
                if suits_the_loop(model, settings):
                    kwargs["custom_generate"] = Loop(progress, True, kwargs.pop("streamer", None))
        return type(model).generate(model, *args, **kwargs)


def _path_of(model: nn.Module, is_on: bool = False) -> "FastPath":
    path = vars(model).get("_quantkit")
    if path is None or not compat.is_routed(model):  # a shallow copy has the original's
        vars(model)["_quantkit"] = path = FastPath(model, path.is_on if path else is_on)
        compat.route_calls(model, path)
    return cast(FastPath, path)


def is_fast(x: Tensor) -> bool:
    """Whether there are kernels to fuse with."""
    return has_kernels(x)


def gains_by_replay(model: nn.Module) -> bool:
    """On a CPU. A model with only small layers takes a few milliseconds for a token either way."""
    layers = (m for m in model.modules() if isinstance(m, PackedLinear))
    return any(layer.logical_shape.numel() >= _LARGE for layer in layers)


class FastPath:
    """`model(...)` calls this."""

    def __init__(self, model: nn.Module, is_on: bool) -> None:
        self.is_on, self.thread = is_on, Progress()
        self._model, self._lock = weakref.ref(model), threading.RLock()
        self.decoder, self.modules = Decoder(), RowModules()
        self._compiled_counts: set[int] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return _path_of, (self._model(), self.is_on)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model, thread = cast(nn.Module, self._model()), self.thread
        is_traced = torch.compiler.is_compiling() or compat.is_tracer_active()
        if is_traced or not (self.is_on or thread.is_generating):
            return compat.MODULE_CALL(model, *args, **kwargs)
        x = next(leaves(Tensor, (args, tuple(kwargs.values()))), None)
        if x is None or (x.is_cuda and torch.cuda.is_current_stream_capturing()):
            return compat.MODULE_CALL(model, *args, **kwargs)
        ids = kwargs.get("input_ids", x if args and model.main_input_name == "input_ids" else None)
        arguments = dict(enumerate(args)) | kwargs
        if not thread.has_picked_the_ids and _is_outside(model, ids):
            # Some models replace such ids, which stand for images, before they look them up.
            with model.get_input_embeddings().register_forward_pre_hook(_check_ids):  # type: ignore[operator]
                return self._call(model, arguments, x, may_replay=False)
        return self._call(model, arguments, x, may_replay=True)

    def _call(
        self, model: nn.Module, arguments: dict[Any, Any], x: Tensor, may_replay: bool
    ) -> Any:
        thread, fuses = self.thread, is_fast(x)
        call = Call.of(arguments, is_encoder=fuses and not isinstance(model, GenerationMixin))
        plans = call.plans(fuses, partial(context_length, model)) if call and may_replay else []
        thread.replayed = False
        if plans and not (fuses or (x.is_cpu and self.is_on and gains_by_replay(model))):
            plans = []
        is_special = torch.is_grad_enabled() or model.training or compat.is_any_autocast_enabled()
        if call and (is_special or not plans or not (thread.is_generating or call.continues())):
            self.decoder.distrust(call.cache)
        if is_special or not (plans or fuses):
            if is_special and plans and plans[0].tokens == 1 and call and not call.is_encoding:
                decline("gradients, training or autocast are on")
            return call_module(model, arguments)
        with self._lock:
            if x.is_cuda and not (x.is_floating_point() and self._compiled_counts):
                self._compile_matmuls(model, x.shape[:2].numel(), plans, x.get_device())
            if call and plans:
                output, thread.replayed = self.decoder(
                    model, call, plans, fuses, thread.is_unchanged
                )
                return output
            is_long = x.ndim > 1 and x.shape[:2].numel() >= LONG
            with self.modules.fusing(model.modules()) if is_long else nullcontext():
                output = run_own_code(model, arguments)
        parts = compat.tree_flatten(output)[0] if thread.is_generating else None
        if parts and not any(isinstance(part, Cache) for part in parts):
            decline("it keeps no cache of a kind that transformers defines")
        return output

    def _compile_matmuls(self, model: nn.Module, count: int, plans: list[Plan], gpu: int) -> None:
        """Side by side, where the model's code would wait for one after another."""
        counts = {count, *(plan.batch * plan.tokens for plan in plans)} - self._compiled_counts
        if counts and not any(plan in self.decoder.steps for plan in plans):
            self._compiled_counts |= counts
            layers = (m for m in model.modules() if isinstance(m, PackedLinear))
            weights = {(m.logical_shape, m.scheme): m for m in layers}.values()
            compile_for([(m.packed(), m.dense_dtype) for m in weights], counts, gpu)


def _rows_of(table: nn.Module) -> int:
    return sum(m.num_embeddings for m in table.modules() if isinstance(m, nn.Embedding))


def _is_outside(model: Any, ids: Any) -> bool:
    """On a GPU, looking up such an id would end in an assertion that breaks the CUDA context."""
    if type(ids) is not Tensor or ids.is_floating_point() or not ids.numel() or ids.is_meta:
        return False
    try:
        table = model.get_input_embeddings()
    except NotImplementedError:
        return False
    return isinstance(table, nn.Module) and _first_outside(table, ids) is not None


def _first_outside(table: nn.Module, ids: Tensor) -> int | None:
    few = (ids if ids.numel() <= 64 else torch.stack(ids.aminmax())).flatten().tolist()
    rows = _rows_of(table)
    return next((token for token in few if rows and not 0 <= token < rows), None)


def _check_ids(table: nn.Module, args: tuple[Any, ...]) -> None:
    if args and (token := _first_outside(table, args[0])) is not None:
        raise QuantkitError(f"the input has the token {token}, but the model has {_rows_of(table)}")
