"""Run a causal language model with one block's weights in memory at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, chain
from pathlib import Path
from typing import Any, NamedTuple, Self

import psutil  # type: ignore[import-untyped]
import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import GenerationConfig

from quantkit.checkpoint.sources.source import Source
from quantkit.checkpoint.tensor_file import read_json
from quantkit.compat import cpu_multiplies_bfloat16
from quantkit.errors import QuantkitError, warn_once
from quantkit.models.architecture import model_class
from quantkit.models.compat import read_config, set_experts_implementation
from quantkit.models.key_mapping import Route, Shapes, find_routes
from quantkit.models.roles import roles_in
from quantkit.running import patching
from quantkit.running.forward import Inputs, Output, random_gradient
from quantkit.running.patching import Form, StopForward, entered, first_tensor, replaced

_PROBE_TOKENS = 16


class UnfitError(QuantkitError):
    """The model cannot be run in this way."""


class Call(NamedTuple):
    """What a block is given beside its hidden states, which go under `name` if not first."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    name: str | None

    @classmethod
    def of(cls, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, "Call"]:
        if args:
            return args[0], cls(args[1:], kwargs, None)
        name = "hidden_states" if "hidden_states" in kwargs else next(iter(kwargs))
        return kwargs[name], cls((), {k: v for k, v in kwargs.items() if k != name}, name)


@dataclass(frozen=True)
class Batch:
    """The model's inputs, and its call to each block that they reach.

    A block's hidden states come from the block before it, unless `restarts` has them.
    """

    inputs: Inputs
    calls: dict[int, Call] = field(default_factory=dict)
    restarts: dict[int, Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, inputs: Inputs | Tensor) -> "Batch":
        return cls({"input_ids": inputs} if isinstance(inputs, Tensor) else inputs)


Visit = Callable[[int, Tensor, Batch], Tensor]


class BlockModel:
    """The model's weights stay on the meta device, but for the parts that it is `holding`.

    `read` gives a checkpoint's tensor by name. `purpose` says, in errors, what needs the model.
    """

    folder: Path | None = None  # of the tokenizer

    def __init__(
        self,
        config: Mapping[str, Any],
        shapes: Shapes,
        read: Callable[[str], Tensor],
        device: torch.device,
        purpose: str,
        trusted: Path | None = None,
    ) -> None:
        self.read, self.device, self.purpose, self.trusted = read, device, purpose, trusted
        cls = known_class(config, trusted, purpose)
        settings = read_config(cls, config)
        set_experts_implementation(settings, "eager")  # a product per expert, which can be watched
        with init_empty_weights(include_buffers=False):
            self.model = cls(settings).eval().requires_grad_(False)
        self.roles = roles_in(self.model)
        routes = find_routes(self.model, self.roles, shapes)
        self.routes = {target: route for route in routes for target in route.targets}
        self._filled_by = {self.roles[key].tie or key: key for key in self.routes}
        self._use_blocks(self._find_blocks())
        for module in self.model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device))
        self._forms: list[Form] = []

    @classmethod
    def of(
        cls, source: Source, device: torch.device, purpose: str, trusted: Path | None = None
    ) -> Self:
        shapes = {name: tensor.spec.shape for name, tensor in source.tensors.items()}
        model = cls(
            source.config, shapes, lambda n: source.tensors[n].whole(), device, purpose, trusted
        )
        model.folder = source.path
        path = source.path / "generation_config.json"
        if model.model.config.is_encoder_decoder and path.exists():  # it says how a decoder starts
            model.model.generation_config = GenerationConfig(**read_json(path))  # type: ignore[no-untyped-call]
        return model

    def _find_blocks(self) -> list[str]:
        if not is_causal(self.model):
            raise self.refusal("is no causal language model")
        inside = {m for m in self.model.get_decoder().modules() if isinstance(m, nn.ModuleList)}
        lists = {name: m for name, m in self.model.named_modules() if m in inside}
        if not any(map(len, lists.values())):
            raise self.refusal("has no list of blocks")
        path = max(lists, key=lambda name: sum(p.numel() for p in lists[name].parameters()))
        return [f"{path}.{index}" for index in range(len(lists[path]))]

    def _use_blocks(self, paths: Sequence[str]) -> None:
        """A block that is a single layer is held with the outer keys too: its owner may read it."""
        self.blocks: list[nn.Module] = [self.model.get_submodule(path) for path in paths]
        self.prefixes = [f"{path}." for path in paths]
        inner = tuple(p for p, b in zip(self.prefixes, self.blocks, strict=True) if [*b.children()])
        self.outer_keys = [key for key in self.roles if not key.startswith(inner)]

    def refusal(self, reason: str) -> UnfitError:
        return UnfitError(
            f"{self.purpose} does not apply to {type(self.model).__name__}, which {reason}"
        )

    @contextmanager
    def running_on(self, what: str) -> Iterator[None]:
        """Turn the errors of the model's own code into a refusal."""
        try:
            yield
        except (TypeError, ValueError, AttributeError, IndexError) as error:
            if isinstance(error, QuantkitError):
                raise
            raise self.refusal(f"does not run on {what} ({error})") from None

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

        def held(index: int, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with self.holding(self.keys(index), dtype):
                return run(*args, **kwargs)

        def forward(*args: Any, **kwargs: Any) -> Any:
            if torch.is_grad_enabled():  # or autograd would keep the weights
                return checkpoint(partial(held, **kwargs), *args, use_reentrant=False)
            return held(*args, **kwargs)

        return entered(
            replaced(self.blocks[i], partial(forward, i, self.blocks[i].forward)) for i in blocks
        )

    @contextmanager
    def whole(self, dtype: torch.dtype = torch.float32) -> Iterator[None]:
        """Let the whole model run, holding as many of its blocks as fit."""
        resident, count = self._blocks_that_fit(dtype), len(self.blocks)
        if resident < count:
            warn_once(
                f"only {resident} of {count} blocks fit in memory, so each pass through the model "
                "reads the others again, which is slow; a language model needs no such pass with "
                "--calibration FILE"
            )
        held = chain(self.outer_keys, *map(self.keys, range(resident)))
        with self.holding(held, dtype), self.streaming(range(resident, count), dtype):
            yield

    def _blocks_that_fit(self, dtype: torch.dtype) -> int:
        """In two thirds of the free memory. The rest is for activations and the KV cache."""
        on_gpu = self.device.type == "cuda"
        free = (
            torch.cuda.mem_get_info(self.device)[0] if on_gpu else psutil.virtual_memory().available
        )
        total = sum(parameter.numel() for parameter in self.model.parameters())
        sizes = [
            sum(parameter.numel() for parameter in block.parameters()) for block in self.blocks
        ]
        room = free * 2 // 3 // dtype.itemsize - (total - sum(sizes))
        return sum(size <= room for size in accumulate(sizes))

    @torch.no_grad()
    def probe(self, visit: Visit | None = None) -> None:
        """Prove on a few tokens that block by block gives what the whole model gives.

        This comes before any other run. `visit` may stand in for `run`, to look at each block.
        """
        ids = torch.arange(_PROBE_TOKENS, device=self.device)[None] * 7 % self.vocabulary
        self._forms.clear()

        def note(module: nn.Module, args: Any, output: Any) -> None:
            self._forms.append(patching.form_of(output))

        hooks = entered(block.register_forward_hook(note) for block in self.blocks)
        streaming = self.streaming(range(len(self.blocks)), torch.float32)
        with self.holding(self.outer_keys), streaming, hooks, self.running_on("text alone"):
            expected = self.model(input_ids=ids, use_cache=False).logits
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
    def embed(self, windows: Iterable[Inputs | Tensor]) -> tuple[list[Batch], list[Tensor]]:
        """Each batch of [windows, tokens], and its hidden states before the first block."""
        batches = list(map(Batch.of, windows))
        with self.holding(self.outer_keys):
            states = [self._skip_blocks(batch, None) for batch in batches]
            self.check_finite(self.outer_keys, *states)
        return batches, states

    def run(self, index: int, hidden: Tensor, batch: Batch) -> Tensor:
        """One block, which must be held. Some blocks write to their input, so they get a copy."""
        args, kwargs, name = batch.calls[index]
        if name:
            return first_tensor(self.blocks[index](**{name: hidden.clone()}, **kwargs))
        return first_tensor(self.blocks[index](hidden.clone(), *args, **kwargs))

    def logits(self, hidden: Tensor, ids: Tensor) -> Tensor:
        """From the last block's output. The outer keys must be held."""
        return self._skip_blocks(Batch.of(ids), hidden)

    def output_gradients(
        self, batches: Sequence[Batch], states: Sequence[Tensor], seeds: Sequence[int]
    ) -> list[dict[int, Tensor]]:
        """For each batch, a random gradient at the last block's output, which `states` holds."""
        found = []
        with self.holding(self.outer_keys), torch.enable_grad():
            for batch, hidden, seed in zip(batches, states, seeds, strict=True):
                with autocast(self.device):
                    logits = self.logits(hidden.requires_grad_(), batch.inputs["input_ids"])
                _, gradient = random_gradient(Output(logits, None), seed)
                self.check_finite(self.outer_keys, gradient[..., 0])
                found.append(
                    {len(self.blocks) - 1: torch.autograd.grad(logits, hidden, gradient)[0]}
                )
        return found

    def _skip_blocks(self, batch: Batch, last: Tensor | None) -> Tensor:
        """Note each block's arguments. Give their input, or the logits if they had made `last`."""

        def stand_in(form: Form, *args: Any, **kwargs: Any) -> Any:
            hidden, batch.calls[len(batch.calls)] = Call.of(args, kwargs)
            if len(batch.calls) == len(self.blocks):
                if last is None:
                    raise StopForward(hidden)
                hidden = last
            return patching.in_form_of(form, hidden)

        pairs = zip(self.blocks, self._forms, strict=True)
        with entered(replaced(block, partial(stand_in, form)) for block, form in pairs):
            try:
                ids = batch.inputs["input_ids"].to(self.device)
                return first_tensor(self.model(input_ids=ids, use_cache=False).logits)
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


def known_class(config: Mapping[str, Any], trusted: Path | None, purpose: str) -> Any:
    if (cls := model_class(config, trusted)) is None:
        raise QuantkitError(
            f"{purpose} runs the model, and this source names no class that transformers ships; "
            + ("pass --trust-remote-code" if "auto_map" in config else "leave that option out")
        )
    return cls


def is_causal(model: Any) -> bool:
    return bool(model.can_generate() and not model.config.is_encoder_decoder)


def reaching(batches: Sequence[Batch], index: int) -> list[int]:
    """The numbers of the batches that run this block."""
    return [number for number, batch in enumerate(batches) if index in batch.calls]
