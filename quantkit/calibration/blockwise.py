"""Run a causal language model with one block's weights in memory at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn

from quantkit.calibration import patching
from quantkit.calibration.patching import Form, StopForward, entered, first_tensor, replaced
from quantkit.checkpoint.sources.source import Source
from quantkit.compat import cpu_multiplies_bfloat16
from quantkit.errors import QuantkitError
from quantkit.hf.architecture import model_class
from quantkit.hf.compat import read_config, set_experts_implementation
from quantkit.hf.key_mapping import Route, Shapes, find_routes
from quantkit.hf.roles import roles_in

_PROBE_TOKENS = 16


@dataclass(frozen=True)
class Batch:
    """Windows of tokens, and what the model passes to each block beside the hidden states."""

    ids: Tensor
    calls: list[tuple[tuple[Any, ...], dict[str, Any]]]


class BlockModel:
    """The model's weights stay on the meta device, but for the parts that it is `holding`.

    `read` gives a checkpoint's tensor by name. `purpose` says, in errors, what needs the model.
    """

    def __init__(
        self,
        config: Mapping[str, Any],
        shapes: Shapes,
        read: Callable[[str], Tensor],
        device: torch.device,
        purpose: str,
    ) -> None:
        self.read, self.device, self.purpose = read, device, purpose
        self.model = _build(config, purpose)
        self.roles = roles_in(self.model)
        routes = find_routes(self.model, self.roles, shapes)
        self.routes = {target: route for route in routes for target in route.targets}
        self._filled_by = {self.roles[key].tie or key: key for key in self.routes}
        inside = {m for m in self.model.get_decoder().modules() if isinstance(m, nn.ModuleList)}
        lists = {name: m for name, m in self.model.named_modules() if m in inside}
        if not any(map(len, lists.values())):
            raise self.refusal("has no list of blocks")
        path = max(lists, key=lambda name: sum(p.numel() for p in lists[name].parameters()))
        self.blocks = list(lists[path])
        self.prefixes = [f"{path}.{index}." for index in range(len(self.blocks))]
        self.outer_keys = [key for key in self.roles if not key.startswith(f"{path}.")]
        for module in self.model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device))
        self._forms: list[Form] = []

    @classmethod
    def of(cls, source: Source, device: torch.device, purpose: str) -> "BlockModel":
        shapes = {name: tensor.spec.shape for name, tensor in source.tensors.items()}
        return cls(source.config, shapes, lambda n: source.tensors[n].whole(), device, purpose)

    def refusal(self, reason: str) -> QuantkitError:
        return QuantkitError(
            f"{self.purpose} does not apply to {type(self.model).__name__}, which {reason}"
        )

    @property
    def vocabulary(self) -> int:
        return int(self.model.get_input_embeddings().weight.shape[0])

    def keys(self, block: int) -> list[str]:
        return [key for key in self.roles if key.startswith(self.prefixes[block])]

    @contextmanager
    def holding(self, keys: Iterable[str], dtype: torch.dtype = torch.float32) -> Iterator[None]:
        loaded: dict[str, Tensor] = {}
        with ExitStack() as stack:
            for key in keys:
                path, _, leaf = key.rpartition(".")
                owner = self.model.get_submodule(path)
                is_parameter = isinstance(absent := getattr(owner, leaf, None), nn.Parameter)
                tied = key if key in self.routes else self._filled_by.get(self.roles[key].tie)
                if tied is None:
                    if is_parameter:
                        raise QuantkitError(f"{self.purpose} needs {key}; use a complete source")
                    continue
                if tied not in loaded:
                    loaded |= self._load(self.routes[tied], dtype)
                value = nn.Parameter(loaded[tied], False) if is_parameter else loaded[tied]
                stack.callback(setattr, owner, leaf, absent)
                setattr(owner, leaf, value)
            yield

    def _load(self, route: Route, dtype: torch.dtype) -> dict[str, Tensor]:
        def read(name: str) -> Tensor:
            tensor = self.read(name).to(self.device)
            return tensor.to(dtype) if tensor.is_floating_point() else tensor

        target = route.targets[0]
        if route.converter is None:
            tensor = read(next(iter(route.sources)))
            turned = route.transposed != self.roles[target].transposed
            return {target: tensor.mT.contiguous() if turned else tensor}
        made = route.convert(self.model, read)
        for key in made:  # a rule that mixes channels does not declare all that it fills
            self.routes.setdefault(key, route)
        return {key: tensor.contiguous() for key, tensor in made.items()}

    def streaming(self, blocks: Iterable[int], dtype: torch.dtype) -> AbstractContextManager[Any]:
        """Let the whole model run, with these blocks read anew for each call."""

        def forward(index: int, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with self.holding(self.keys(index), dtype):
                return run(*args, **kwargs)

        return entered(
            replaced(self.blocks[i], partial(forward, i, self.blocks[i].forward)) for i in blocks
        )

    @torch.no_grad()
    def probe(self, visit: Callable[[int, Tensor, Batch], Tensor] | None = None) -> None:
        """Prove on a few tokens that block by block gives what the whole model gives.

        This comes before any other run. `visit` may stand in for `run`, to look at each block.
        """
        ids = torch.arange(_PROBE_TOKENS, device=self.device)[None] * 7 % self.vocabulary
        self._forms.clear()

        def note(module: nn.Module, args: Any, output: Any) -> None:
            self._forms.append(patching.form_of(output))

        hooks = entered(block.register_forward_hook(note) for block in self.blocks)
        streaming = self.streaming(range(len(self.blocks)), torch.float32)
        with self.holding(self.outer_keys), streaming, hooks:
            try:
                expected = self.model(input_ids=ids, use_cache=False).logits
            except (TypeError, ValueError, AttributeError) as error:
                if isinstance(error, QuantkitError):
                    raise
                raise self.refusal(f"does not run on text alone ({error})") from None
        if len(self._forms) != len(self.blocks):
            raise self.refusal("does not run each of its blocks once")
        (batch,), (hidden,) = self.embed([ids])
        for index in range(len(self.blocks)):
            with self.holding(self.keys(index)):
                hidden = (visit or self.run)(index, hidden, batch)
                self.check_finite(self.keys(index), hidden)
        with self.holding(self.outer_keys):
            self.check_finite(self.outer_keys, logits := self.logits(hidden, ids))
        if not (logits - expected).norm() <= 1e-3 * expected.norm():
            raise self.refusal("passes more than hidden states from block to block")

    def check_finite(self, held: Sequence[str], *results: Tensor) -> None:
        if all(result.isfinite().all() for result in results):
            return
        state = self.model.state_dict()
        for key in held:
            if key in self.routes and not state[key].isfinite().all():
                name = next(iter(self.routes[key].sources))
                raise QuantkitError(f"{name} holds NaN or Inf; repair the source")
        raise QuantkitError(f"the model computes NaN or Inf by {held[0]}; repair the source")

    @torch.no_grad()
    def embed(self, windows: Iterable[Tensor]) -> tuple[list[Batch], list[Tensor]]:
        """Each batch of [windows, tokens], and its hidden states before the first block."""
        batches = [Batch(ids.to(self.device), []) for ids in windows]
        with self.holding(self.outer_keys):
            states = [self._skip_blocks(batch, None) for batch in batches]
            self.check_finite(self.outer_keys, *states)
        return batches, states

    def run(self, index: int, hidden: Tensor, batch: Batch) -> Tensor:
        """One block, which must be held. Some blocks write to their input, so they get a copy."""
        args, kwargs = batch.calls[index]
        return first_tensor(self.blocks[index](hidden.clone(), *args, **kwargs))

    def logits(self, hidden: Tensor, ids: Tensor) -> Tensor:
        """From the last block's output. The outer keys must be held."""
        return self._skip_blocks(Batch(ids, []), hidden)

    def _skip_blocks(self, batch: Batch, last: Tensor | None) -> Tensor:
        """Note each block's arguments. Give their input, or the logits if they had made `last`."""

        def stand_in(form: Form, *args: Any, **kwargs: Any) -> Any:
            hidden = args[0] if args else kwargs.pop("hidden_states")
            batch.calls.append((args[1:], kwargs))
            if len(batch.calls) == len(self.blocks):
                if last is None:
                    raise StopForward(hidden)
                hidden = last
            return patching.in_form_of(form, hidden)

        pairs = zip(self.blocks, self._forms, strict=True)
        with entered(replaced(block, partial(stand_in, form)) for block, form in pairs):
            try:
                return first_tensor(self.model(input_ids=batch.ids, use_cache=False).logits)
            except StopForward as stop:
                return first_tensor(stop.args)


def fast_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware multiplies it. Calibration needs no more precision."""
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        native = cpu_multiplies_bfloat16()
    return torch.bfloat16 if native else torch.float32


def autocast(device: torch.device) -> torch.autocast:
    """Casts are not cached, because weights change between the passes."""
    enabled = fast_dtype(device) == torch.bfloat16
    return torch.autocast(device.type, torch.bfloat16, enabled, cache_enabled=False)


def _build(config: Mapping[str, Any], purpose: str) -> Any:
    cls: Any = model_class(config)
    settings = cls and read_config(cls, config)
    if not cls or not cls.can_generate() or settings.is_encoder_decoder:
        raise QuantkitError(
            f"{purpose} applies only to causal language models that transformers ships, and "
            f"{cls.__name__ if cls else 'this source'} is not one; leave that option out"
        )
    set_experts_implementation(settings, "eager")  # one product per expert, which can be watched
    with init_empty_weights(include_buffers=False):
        return cls(settings).eval().requires_grad_(False)
