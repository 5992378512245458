"""Merge a LoRA into a source: find the tensors that it changes, and the files that it brings."""

import math
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quantkit.checkpoint.files import with_setting
from quantkit.checkpoint.side_files import is_of_tokenizer
from quantkit.checkpoint.sources.hub import Origin
from quantkit.checkpoint.sources.source import Source
from quantkit.checkpoint.tensor_file import StoredTensor, read_json
from quantkit.display import some_of
from quantkit.errors import QuantkitError
from quantkit.models.adapter import Adapter
from quantkit.models.key_mapping import Match, Route
from quantkit.models.merged import Factors, MergedTensor, RetrainedRows
from quantkit.models.skeleton import Skeleton
from quantkit.weight import FLOAT_DTYPES


def merge_adapter(
    source: Source, skeleton: Skeleton | None, folder: Path
) -> tuple[Source, Skeleton | None]:
    """The skeleton changes where the adapter undoes a tie or grows the vocabulary."""
    merge = _Merge(source, skeleton, adapter := Adapter(folder))
    side_files, taken = with_tokenizer_of(folder, source.side_files)
    notes = [f"The adapter in {folder} was merged into {len(merge.changed)} tensors."]
    notes += [f"The adapter's own tokenizer files were taken: {some_of(taken)}."] * bool(taken)
    merged = replace(
        source,
        config=merge.config,
        tensors=merge.tensors,
        side_files=side_files,
        weight_files=source.weight_files | adapter.files,
        notes=[*source.notes, *notes],
        is_merged=True,
    )
    return merged, merge.skeleton


def with_tokenizer_of(folder: Path, base: dict[str, Path]) -> tuple[dict[str, Path], list[str]]:
    """Trainers save beside an adapter the tokenizer and the template that it was tuned with."""
    beside = Origin(folder).side_files().items()
    own = {n: path for n, path in beside if is_of_tokenizer(n) or n == "generation_config.json"}
    own = {name: path for name, path in own.items() if not path.samefile(base.get(name, folder))}
    # A file of the base that the trainer no longer wrote could override the new ones.
    stale = {"special_tokens_map.json", "added_tokens.json"} if "tokenizer.json" in own else set()
    settings = read_json(own["tokenizer_config.json"]) if "tokenizer_config.json" in own else {}
    if "chat_template" in settings or any(name.startswith("chat_template.") for name in own):
        stale |= {name for name in base if name.startswith("chat_template.")}
    return {name: path for name, path in base.items() if name not in stale} | own, sorted(own)


class _Merge:
    """Making one does the merge. The adapter's names become the model's targets, and those keys."""

    def __init__(self, source: Source, skeleton: Skeleton | None, adapter: Adapter) -> None:
        self.source, self.skeleton, self.adapter = source, skeleton, adapter
        self.config, self.tensors, self.changed = source.config, dict(source.tensors), set[str]()
        self._find_routes()
        replaced = {self._target(key): tensor for key, tensor in adapter.replaced.items()}
        factors = {
            self._adapted(module): (module, parts) for module, parts in adapter.factors.items()
        }
        tokens = {self._target(f"{module}.weight"): module for module in adapter.tokens}
        self._untie([*replaced, *factors])
        for target, tensor in replaced.items():
            self._replace(target, tensor)
        for target, (module, parts) in factors.items():
            self._add_product(target, module, parts)
        for target, module in tokens.items():
            self._retrain_rows(target, module)
        if self.config != source.config and self.skeleton:
            self.skeleton = Skeleton.of_class(type(self.skeleton.model), self.config)

    def _find_routes(self) -> None:
        """A key that the class does not know, or joins to others, is a target of its own too."""
        by_input = bool(self.adapter.settings.get("fan_in_fan_out")) and not self.skeleton
        shapes = {key: tensor.spec.shape for key, tensor in self.tensors.items()}
        self.routes = {k: Route({k: Match(k, None, "")}, [k], by_input) for k in shapes}
        for route in self.skeleton.routes(shapes) if self.skeleton else ():
            self.routes |= dict.fromkeys(route.targets, route)

    def _target(self, name: str) -> str:
        """The adapter may have been trained without the head, or on the text model alone."""
        if self.skeleton and name not in self.skeleton.shapes:
            name = self.skeleton.relocated([name]).get(name, name)
            name = name if name in self.routes else self.skeleton.targets([name]).get(name, name)
        if name not in self.routes and not (self.skeleton and name in self.skeleton.shapes):
            raise QuantkitError(
                f"the adapter in {self.adapter.folder} changes {name}, which {self.source.path} "
                "does not have; name the base model that it was trained on"
            )
        return name

    def _adapted(self, module: str) -> str:
        """PEFT wraps a module once for each parameter that it adapts, the first one innermost."""
        owner, depth = module.replace(".base_layer", ""), module.count(".base_layer")
        if self.skeleton and self.adapter.settings.get("target_parameters"):
            leaves = {key.rpartition(".")[2] for key in self.adapter.settings["target_parameters"]}
            names = (f"{owner}.{leaf}" for leaf in leaves)
            found = self.skeleton.relocated(filter(self.adapter.targets_parameter, names)).values()
            in_order = [target for target in self.skeleton.shapes if target in found]
            if depth < len(in_order):
                return in_order[-1 - depth]
        return self._target(f"{module}.weight")

    def _untie(self, targets: list[str]) -> None:
        """Untying the head undoes each of the model's ties, so each copy needs a tensor."""
        if not self.skeleton:
            return
        roles, ties = self.skeleton.roles, self.skeleton.ties(self.tensors)
        shared = {role.tie for key, role in roles.items() if role.tie != key}
        if tied := [
            target for target in targets if target in roles and roles[target].tie in shared
        ]:
            self.config = with_setting(self.config, "tie_word_embeddings", False)
            self.skeleton = Skeleton.of_class(type(self.skeleton.model), self.config)
            if self.skeleton.model.all_tied_weights_keys:
                self.adapter.refuse(f"it changes {tied[0]}, which is tied to another weight")
            self.tensors = {
                a: self.tensors[b] for a, b in ties.items() if b in self.tensors
            } | self.tensors
            self._find_routes()

    def _key(self, target: str) -> str:
        """Of a target that the source stores as it is."""
        route = self.routes.get(target)
        role = self.skeleton.roles.get(target) if self.skeleton else None
        if not route or route.converter or (role and route.transposed != role.transposed):
            self.adapter.refuse(f"it changes {target}, which the source does not store as such")
        return next(iter(route.sources))

    def _replace(self, target: str, tensor: StoredTensor) -> None:
        old, new = self.tensors[key := self._key(target)].spec.shape, tensor.spec.shape
        vocabulary = self._vocabulary()
        if old[:1] == (vocabulary,) and new[1:] == old[1:] and new != old:  # tokens were added
            self.config = with_setting(self.config, "vocab_size", new[0])
        else:
            self._check_fit(key, new)
        self._store(key, tensor)

    def _vocabulary(self) -> int | None:
        text = self.source.config.get("text_config") or {}
        size: int | None = text.get("vocab_size") or self.source.config.get("vocab_size")
        return size

    def _retrain_rows(self, target: str, module: str) -> None:
        """A tied head shares the new rows."""
        roles = self.skeleton.roles if self.skeleton else {}
        tied = [t for t in self.routes if t in roles and roles[t].tie == roles[target].tie]
        rows, ids = self.adapter.tokens[module], self.adapter.token_ids(module)
        for key in {self._key(each) for each in tied or [target]}:
            base = self.tensors[key]
            count, width = base.spec.shape
            if not isinstance(ids, list) or not all(token in range(count) for token in ids):
                self.adapter.refuse(f"its trainable tokens are not among the {count} of {key}")
            if rows.spec.shape != (len(ids), width):
                self.adapter.refuse(f"its rows for {key} do not fit its tokens", "save it again")
            self._store(key, RetrainedRows(base.spec, base.path, 0, base, tuple(ids), rows))

    def _add_product(self, target: str, module: str, parts: dict[str, StoredTensor]) -> None:
        is_table = parts.keys() == {"embedding_A", "embedding_B"}
        if not is_table and parts.keys() - {"magnitude_vector"} != {"A", "B"}:
            self.adapter.refuse(f"{module} has the parts {', '.join(sorted(parts))}")
        if target not in self.routes:
            self.adapter.refuse(f"it changes {target}, which the source lacks")
        route, magnitudes = self.routes[target], parts.get("magnitude_vector")
        role = self.skeleton.roles.get(target) if self.skeleton else None
        key, (a, b) = next(iter(route.sources)), (parts["embedding_" * is_table + n] for n in "AB")
        is_as_stored = not route.converter and (not role or role.transposed == route.transposed)
        shape = self.tensors[key].spec.shape
        shape = shape if is_as_stored or not self.skeleton else self.skeleton.shapes[target]
        is_float = self.tensors[key].spec.dtype in FLOAT_DTYPES
        if (
            not is_float
            or {len(a.spec.shape), len(b.spec.shape)} != {2}
            or len(shape) not in (2, 3)
        ):
            self.adapter.refuse(f"{module} is no linear layer")
        (n, ranks), k, count = b.spec.shape, a.spec.shape[1], math.prod(shape[:-2])
        by_input = is_table or (role.transposed if role else route.transposed)  # it is [K, N]
        if len(shape) == 3:
            by_input = self._stack_is_by_input(target) if n == k else shape[1] == k
        if shape[-2:] != ((k, n) if by_input else (n, k)):
            self._check_fit(key, (*shape[:-2], *((k, n) if by_input else (n, k))))
        is_whole = ranks and ranks == a.spec.shape[0] and not ranks % count
        if not is_whole or (magnitudes and magnitudes.spec.numel != n):
            self.adapter.refuse(f"the parts of {module} do not fit each other", "save it again")
        name = target if self.adapter.targets_parameter(target) else module
        scale, factors = (
            self.adapter.scale(name, ranks // count),
            partial(_read, a, b, count, by_input),
        )
        if is_as_stored:
            self._merge(key, factors, scale, magnitudes, by_input)
        elif magnitudes or route.obstacle or not (self.skeleton and role):
            self.adapter.refuse(f"it changes {target}, which the source does not store as such")
        else:
            shapes = {key: self.tensors[key].spec.shape for key in route.sources}
            find = partial(_places, self.skeleton, route, target, shapes)
            for key in route.sources:
                own = partial(
                    _share, factors, role.transposed, find, key, shapes[key], route.transposed
                )
                self._merge(key, own, scale, None, route.transposed)

    def _stack_is_by_input(self, target: str) -> bool:
        """For square matrices, whose shape does not tell."""
        if not (self.skeleton and self.adapter.heeds_transposition):
            self.adapter.refuse(f"it does not say which way round it took the square {target}")
        owner = self.skeleton.model.get_submodule(target.rpartition(".")[0])
        return bool(getattr(owner, "is_transposed", False))

    def _merge(self, key: str, factors: Factors, *how: Any) -> None:
        base = self.tensors[key]
        self._store(
            key, MergedTensor(base.spec, base.path, 0, base, partial(_recent, factors), *how)
        )

    def _store(self, key: str, tensor: StoredTensor) -> None:
        self.tensors[key] = tensor
        self.changed.add(key)

    def _check_fit(self, key: str, adapted: tuple[int, ...]) -> None:
        if (base := self.tensors[key].spec.shape) != adapted:
            raise QuantkitError(
                f"{key} is {list(base)}, but the adapter in {self.adapter.folder} is for "
                f"{list(adapted)}; name the base model that it was trained on"
            )


@lru_cache(4)
def _recent(work_out: Any) -> Any:
    """Tensors are read one after the other, and all of an adapter may not fit in memory."""
    return work_out()


def _read(a: StoredTensor, b: StoredTensor, count: int, by_input: bool) -> tuple[Tensor, Tensor]:
    """As the target lies. PEFT orders A's rows by matrix, and B's columns by rank."""
    right = a.whole().view(count, -1, a.spec.shape[1])
    left = b.whole().view(b.spec.shape[0], -1, count).permute(2, 0, 1)
    return (right.mT, left.mT) if by_input else (left, right)


def _places(
    skeleton: Skeleton, route: Route, target: str, shapes: dict[str, tuple[int, ...]]
) -> dict[str, Tensor]:
    """For each source, which of the target's channels each of its own becomes, or -1."""
    sizes = [math.prod(shape) // shape[-2 if route.transposed else -1] for shape in shapes.values()]
    channels = torch.arange(sum(sizes))
    if route.converter:
        channels = route.channels(skeleton.model, shapes)[target].flatten()
    places = torch.full((sum(sizes),), -1).scatter_(0, channels, torch.arange(len(channels)))
    return dict(zip(shapes, torch.split(places, sizes), strict=True))


def _share(
    factors: Factors,
    by_input: bool,
    find: Any,
    key: str,
    shape: tuple[int, ...],
    is_transposed: bool,
) -> tuple[Tensor, Tensor]:
    """One source's factors, out of those of a target that transformers stacks, joins or splits."""
    left, right = _recent(factors)
    left, right = (right.mT, left.mT) if by_input else (left, right)
    places = _recent(find)[key].view(math.prod(shape[:-2]), -1)
    matrices, rows = places.clamp(min=0) // left.shape[1], places % left.shape[1]
    if ((matrices != matrices.amax(1, keepdim=True)) & (places >= 0)).any():
        raise QuantkitError(
            f"{key} holds several experts in one matrix; merge the adapter with PEFT"
        )
    left, right = left[matrices, rows] * (places >= 0)[..., None], right[matrices.amax(1)]
    return (right.mT, left.mT) if is_transposed else (left, right)
