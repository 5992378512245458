"""Run any model with one block's weights in memory at a time.

A real forward pass records what each block is given. That takes encoders, encoder-decoders, towers,
and decoders whose blocks pass on more than hidden states. A block's other arguments, such as an
encoder's output, stay those of the original model. causal.py has a shortcut for plain decoders.
"""

import copy
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, chain
from typing import Any, NamedTuple, Self

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import GenerationConfig

from quantkit.checkpoint.tensor_file import read_json
from quantkit.compat import cpu_multiplies_bfloat16
from quantkit.devices import free_bytes
from quantkit.errors import QuantkitError, warn_once
from quantkit.models.compat import initialize, may_be_missing, set_experts_implementation
from quantkit.models.key_mapping import Route
from quantkit.running.forward import Inputs, Output, random_gradient, run_model
from quantkit.running.patching import entered, first_tensor, replaced
from quantkit.running.weights import Weights


class UnfitError(QuantkitError):
    """The model cannot be run in this way."""


class BlockArguments(NamedTuple):
    """What a block is given beside its hidden states, which go under `name` if not first."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    name: str | None

    @classmethod
    def of(cls, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, "BlockArguments"]:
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
    calls: dict[int, BlockArguments] = field(default_factory=dict)
    restarts: dict[int, Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, inputs: Inputs | Tensor) -> "Batch":
        return cls({"input_ids": inputs} if isinstance(inputs, Tensor) else inputs)


Visit = Callable[[int, Tensor, Batch], Tensor]
Watch = Callable[[], AbstractContextManager[object]]  # entered while the outer keys are held


class BlockRunner:
    """The model's weights stay on the meta device, but for the parts that it is `holding`.

    Its blocks are the members of its outermost lists, and each linear layer outside those. To run
    them one by one, `survey` must come first.
    """

    def __init__(self, weights: Weights, device: torch.device) -> None:
        self.weights, self.device, skeleton = weights, device, weights.skeleton
        # The skeleton's buffers have no values, and other runners may share it.
        settings = copy.deepcopy(skeleton.model.config)
        set_experts_implementation(settings, "eager")  # a product per expert, which can be watched
        with init_empty_weights(include_buffers=False):
            self.model: Any = type(skeleton.model)(settings)
        self.model.train(False).requires_grad_(False)
        for module in self.model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device))
        if settings.is_encoder_decoder:  # its generation config says how the decoder starts
            self.read_generation_config()
        self.roles, routes = skeleton.roles, skeleton.routes(weights.shapes)
        self.routes = {target: route for route in routes for target in route.targets}
        self._filled_by = {self.roles[key].tie or key: key for key in self.routes}
        self._use_blocks(self._find_blocks())
        self._compute_optional_weights()

    def read_generation_config(self) -> None:
        if path := self.weights.side_files.get("generation_config.json"):
            self.model.generation_config = GenerationConfig(**read_json(path))  # type: ignore[no-untyped-call]

    def _compute_optional_weights(self) -> None:
        """Those that a checkpoint may leave out, such as sines, get the class's values."""
        absent = (key for key, role in self.roles.items() if role.tie not in self._filled_by)
        for key in absent:
            if any(re.search(pattern, key) for pattern in may_be_missing(self.model)):
                owner = self.model.get_submodule(key.rpartition(".")[0])
                initialize(self.model, owner.to_empty(device=self.device, recurse=False))

    def _find_blocks(self) -> list[str]:
        layers = [k for k, role in self.roles.items() if role.name in ("linear", "experts")]
        paths: dict[str, None] = {}
        for key in layers:
            steps = key.split(".")[:-1]
            lineage = [".".join(steps[:n]) for n in range(len(steps) + 1)]
            is_list = [isinstance(self.model.get_submodule(p), nn.ModuleList) for p in lineage]
            members = (p for n, p in enumerate(lineage[1:]) if is_list[n] and not is_list[n + 1])
            paths[next(members, lineage[-1])] = None
        return list(paths)

    def _use_blocks(self, paths: Sequence[str]) -> None:
        """A block that is a single layer is held with the outer keys too: its owner may read it."""
        self.blocks: list[nn.Module] = [self.model.get_submodule(path) for path in paths]
        self.prefixes = [f"{path}." for path in paths]
        inner = tuple(p for p, b in zip(self.prefixes, self.blocks, strict=True) if [*b.children()])
        self.outer_keys = [key for key in self.roles if not key.startswith(inner)]

    def refusal(self, reason: str) -> UnfitError:
        return UnfitError(
            f"{self.weights.purpose} does not apply to {type(self.model).__name__}, which {reason}"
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
        return self.weights.vocabulary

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
                    if isinstance(absent, nn.Parameter) and absent.is_meta:
                        raise QuantkitError(
                            f"{self.weights.purpose} needs {key}; use a complete source"
                        )
                    continue
                if tied not in loaded:
                    # Under bfloat16 autocast, a CPU refuses to join float16 tensors.
                    with torch.autocast(self.device.type, enabled=False):
                        loaded |= self._load(self.routes[tied], dtype)
                value = nn.Parameter(loaded[tied], False) if is_parameter else loaded[tied]
                stack.callback(setattr, owner, leaf, absent)
                setattr(owner, leaf, value)
            yield

    def _load(self, route: Route, dtype: torch.dtype) -> dict[str, Tensor]:
        def read(name: str) -> Tensor:
            tensor = self.weights.read(name).to(self.device)
            return tensor.to(dtype) if tensor.is_floating_point() else tensor

        target = route.targets[0]
        if route.converter is None:
            tensor = read(next(iter(route.sources)))
            is_alike = route.transposed == self.roles[target].transposed
            return {target: tensor if is_alike else tensor.mT.contiguous()}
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
                "reads the others again, which is slow"
            )
        held = chain(self.outer_keys, *map(self.keys, range(resident)))
        with self.holding(held, dtype), self.streaming(range(resident, count), dtype):
            yield

    def _blocks_that_fit(self, dtype: torch.dtype) -> int:
        """In two thirds of the free memory. The rest is for activations and the KV cache."""
        total = sum(parameter.numel() for parameter in self.model.parameters())
        sizes = [
            sum(parameter.numel() for parameter in block.parameters()) for block in self.blocks
        ]
        room = free_bytes(self.device) * 2 // 3 // dtype.itemsize - (total - sum(sizes))
        return sum(size <= room for size in accumulate(sizes))

    def check_finite(self, held: Sequence[str], *results: Tensor) -> None:
        if all(result.sum().isfinite() or result.isfinite().all() for result in results):
            return
        state = self.model.state_dict()
        for key in held:
            if key in self.routes and not state[key].isfinite().all():
                name = next(iter(self.routes[key].sources))
                raise QuantkitError(f"{name} holds NaN or Inf; repair the source")
        raise QuantkitError(f"the model computes NaN or Inf by {held[0]}; repair the source")

    def run(self, index: int, hidden: Tensor, batch: Batch) -> Tensor:
        """One block, which must be held. Some blocks write to their input, so they get a copy."""
        args, kwargs, name = batch.calls[index]
        if name:
            return first_tensor(self.blocks[index](**{name: hidden.clone()}, **kwargs))
        return first_tensor(self.blocks[index](hidden.clone(), *args, **kwargs))

    def advance(
        self, index: int, states: Sequence[Tensor], batches: Sequence[Batch]
    ) -> list[Tensor]:
        """Each batch's hidden states after one more block, which is held meanwhile."""
        states = list(states)
        with self.holding(self.keys(index)), torch.no_grad():
            for number in reaching(batches, index):
                states[number] = self.run(index, states[number], batches[number])
            self.check_finite(self.keys(index), *states)
        return states

    def survey(self, inputs: Inputs) -> int:
        """Keep the blocks that the inputs run exactly once, in running order.

        Returns how many tokens the first of them gets.
        """
        runs: list[int] = []

        def note(index: int, _: nn.Module, args: Any, kwargs: Any) -> None:
            hidden = BlockArguments.of(args, kwargs)[0]
            runs.extend([index] * (1 if hidden.is_floating_point() and hidden.ndim > 1 else 2))

        with torch.no_grad(), self.whole(), self._before_each_block(note):
            self._forward(inputs)
        paths = [self.prefixes[index][:-1] for index, count in Counter(runs).items() if count == 1]
        if not paths:
            raise self.refusal("runs none of its blocks exactly once")
        self._use_blocks(paths)
        (self._sample,), _ = self.embed([inputs])
        return self._sample.restarts[0].shape[:-1].numel()

    def _before_each_block(self, hook: Callable[..., Any]) -> AbstractContextManager[Any]:
        return entered(
            block.register_forward_pre_hook(partial(hook, index), with_kwargs=True)
            for index, block in enumerate(self.blocks)
        )

    def _after_each_block(self, hook: Callable[..., Any]) -> AbstractContextManager[Any]:
        pairs = enumerate(self.blocks)
        return entered(block.register_forward_hook(partial(hook, index)) for index, block in pairs)

    def _forward(self, inputs: Inputs) -> Any:
        with self.running_on(", ".join(inputs)):
            return run_model(self.model, {k: v.to(self.device) for k, v in inputs.items()})

    @torch.no_grad()
    def embed(self, windows: Iterable[Inputs | Tensor]) -> tuple[list[Batch], list[Tensor]]:
        """Each batch with its calls to the blocks, and its hidden states before the first."""
        batches = list(map(Batch.of, windows))
        last: dict[int, Tensor] = {}

        def note_input(index: int, _: nn.Module, args: Any, kwargs: Any) -> None:
            hidden, batch.calls[index] = BlockArguments.of(args, kwargs)
            before = last.pop(index - 1, None)
            if before is None or not torch.equal(before, hidden):
                self.check_finite(self.outer_keys, hidden)
                batch.restarts[index] = hidden.clone()

        def note_output(index: int, _: nn.Module, args: Any, output: Any) -> None:
            self.check_finite(self.keys(index), first_tensor(output))
            last[index] = first_tensor(output).clone()

        with self.whole(), self._before_each_block(note_input), self._after_each_block(note_output):
            for batch in batches:
                self._forward(batch.inputs)
                last.clear()
        return batches, [torch.empty(0)] * len(batches)

    @torch.no_grad()
    def probe(self, visit: Visit | None = None) -> None:
        """Run the surveyed inputs. `visit` may stand in for `run`, to look at each block."""
        hidden = torch.empty(0)
        for index in range(len(self.blocks)):
            with self.holding(self.keys(index)):
                hidden = self._sample.restarts.get(index, hidden)
                hidden = (visit or self.run)(index, hidden, self._sample)

    def output_gradients(
        self, batches: Sequence[Batch], states: Sequence[Tensor], seeds: Sequence[int], watch: Watch
    ) -> list[dict[int, Tensor]]:
        """For each batch, a random gradient at each block's output: the model may read any."""
        found: list[dict[int, Tensor]] = []

        def attach(index: int, _: nn.Module, args: Any, output: Any) -> None:
            tensor = first_tensor(output).requires_grad_()
            tensor.register_hook(lambda gradient: found[-1].update({index: gradient.cpu()}))  # type: ignore[no-untyped-call]

        with self.whole(), self._after_each_block(attach), torch.enable_grad(), watch():
            for batch, seed in zip(batches, seeds, strict=True):
                found.append({})
                output, gradient = random_gradient(self._forward(batch.inputs), seed)
                output.backward(gradient)  # type: ignore[no-untyped-call]
        return found

    def backpropagate_to_inputs(
        self, batches: Sequence[Batch], gradients: Sequence[Tensor | None], watch: Watch
    ) -> None:
        """From the first block's input to the embeddings. `output_gradients` went that far."""

    def outputs(self, inputs: Sequence[Inputs]) -> Iterator[Output]:
        """What the model makes of each batch."""
        with self.whole():
            yield from map(self._forward, inputs)

    def twin(self, read: Callable[[str], Tensor]) -> Self:
        """The same model with other weights, which can be held at the same time."""
        other = type(self)(replace(self.weights, read=read), self.device)
        other._use_blocks([prefix[:-1] for prefix in self.prefixes])
        return other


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


def reaching(batches: Sequence[Batch], index: int) -> list[int]:
    """The numbers of the batches that run this block."""
    return [number for number, batch in enumerate(batches) if index in batch.calls]
