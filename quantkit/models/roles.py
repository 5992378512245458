"""What each tensor is for, learnt from the module that owns it or, failing that, from its name."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from quantkit.models import compat
from quantkit.models.probing import weight_uses

_ROUTER = re.compile(r"(^|\.)((router|gate)(\.\w+)?|shared_expert_gate)\.weight$")
_HEAD = re.compile(r"(^|\.)(lm_head|output|embed_out|classifier|score|qa_outputs)\.weight$")
_POSITIONS = re.compile(r"(pos|wpe|relative|rel_|token_type)\w*\.weight$")
_EMBEDDING = re.compile(r"(emb\w*|wte|shared)\.weight$")

EMBEDDING_ROLES = ("embedding", "head")


@dataclass(frozen=True)
class Role:
    """`obstacle` says why no packed layer could stand in; it is empty if one can.

    Tensors with the same non-empty `tie` are one weight, and must be treated alike. A layer is
    `read_directly` if code other than a plain forward computes with its `.weight`.
    """

    name: str
    obstacle: str = ""
    transposed: bool = False
    tie: str = ""
    read_directly: bool = False


def roles_in(model: nn.Module) -> dict[str, Role]:
    """The role of every key of the model's state dict."""
    modules = dict(model.named_modules(remove_duplicate=False))
    transformers = [m for m in modules.values() if isinstance(m, PreTrainedModel)]
    heads = [m.get_output_embeddings() for m in transformers]  # type: ignore[no-untyped-call]
    keep_in_fp32 = compat.always_float32(model)
    declared_ties = getattr(model, "all_tied_weights_keys", {})
    state = model.state_dict(keep_vars=True)
    adapters = tuple(
        f"{path}.{name}.".lstrip(".")
        for path, module in modules.items()
        for name in getattr(module, "adapter_layer_names", ())  # PEFT's wrappers list them
    )
    uses = _uses_of_weights(modules)
    saved_apart = tuple(  # as sentence-transformers' projections are, in files of plain tensors
        f"{path}."
        for path, module in modules.items()
        if path and hasattr(model, "save") and hasattr(module, "save") and hasattr(module, "load")
        if not any(isinstance(inner, PreTrainedModel) for inner in module.modules())
    )

    first_key: dict[int, str] = {}
    ties: dict[str, dict[str, Role]] = {}
    for key, tensor in state.items():
        path, _, leaf = key.rpartition(".")
        module = modules.get(path, model)
        if _is_expert_stack(module, leaf):
            role = Role("experts", transposed=_multiplies_from_the_right(module))
        elif leaf != "weight" or not isinstance(module, nn.Linear | Conv1D | nn.Embedding):
            role = _role_of_other(f"{type(module).__name__}.{key}", getattr(tensor, "shape", ()))
        else:
            is_head = module in heads or (key.count(".") == 1 and bool(_HEAD.search(key)))
            steps = path.split(".")
            around = (uses[".".join(steps[:n])].get(steps[-1], ()) for n in range(len(steps)))
            role = _role_of_layer(key, module, is_head, set().union(*around))
        if key.startswith(adapters):
            role = Role("adapter", "it belongs to an adapter, which stays trainable")
        if not role.obstacle and key.startswith(saved_apart):
            role = replace(role, obstacle="its module saves itself, and only dense weights")
        if not role.obstacle and any(re.search(name, key) for name in keep_in_fp32):
            role = replace(role, obstacle="the model keeps it in float32")
        # On the meta device nothing is shared yet. Elsewhere, what is shared is what counts.
        on_meta = getattr(tensor, "is_meta", False)
        owner = state.get(declared_ties.get(key, key), tensor) if on_meta else tensor
        ties.setdefault(first_key.setdefault(id(owner), key), {})[key] = role
    return {key: role for tie, group in ties.items() for key, role in _tie(tie, group).items()}


def _role_of_layer(key: str, module: nn.Module, is_head: bool, uses: set[str]) -> Role:
    obstacle = ""
    if "changed" in uses:
        obstacle = "the model changes its .weight as it runs"
    elif uses and isinstance(module, nn.Embedding):
        obstacle = "the model reads its .weight directly"
    if isinstance(module, nn.Embedding):
        name = "position table" if _POSITIONS.search(key) else "embedding"
    else:
        is_router = _ROUTER.search(key) or re.search("Router|Gate", type(module).__name__)
        name = "head" if is_head else "router" if is_router else "linear"
    if isinstance(module, nn.Linear) and _only_reads_its_weight(module):
        uses = {*uses, "read"}
    elif type(module) not in (nn.Linear, Conv1D, nn.Embedding) and not _wraps_a_lookup(module):
        obstacle = f"{type(module).__name__} is a layer of its own kind"
    if "forward" in vars(module) or getattr(module, "max_norm", None) is not None:
        obstacle = "its layer has a changed forward"
    return Role(name, obstacle, transposed=isinstance(module, Conv1D), read_directly=bool(uses))


def _wraps_a_lookup(module: nn.Module) -> bool:
    """Whether an embedding of its own kind, such as a scaled one, only looks its ids' rows up."""
    if not isinstance(module, nn.Embedding):
        return False
    ids = torch.zeros(1, 2, dtype=torch.int64, device=module.weight.device)
    try:
        with torch.no_grad(), _UsesOf(module.weight) as uses:
            module.forward(ids)
    except Exception:  # it takes something else than ids, and may fail in any way
        return False
    return bool(uses.found == [(F.embedding, id(ids))])


class _UsesOf(TorchFunctionMode):
    """Each function that computes with a tensor, and the identity of its first argument."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__()
        self._tensor = tensor
        self.found: list[tuple[Any, int]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor) and any(argument is self._tensor for argument in args):
            self.found.append((func, id(args[0])))
        return result


def _only_reads_its_weight(layer: nn.Linear) -> bool:
    """Whether one of transformers' own kinds of Linear can run its forward on a packed weight."""
    uses = type(layer).__module__.startswith("transformers.") and weight_uses(layer).get("weight")
    return bool(uses and "changed" not in uses)


def _is_expert_stack(module: nn.Module, leaf: str) -> bool:
    shape = getattr(module._parameters.get(leaf), "shape", ())
    is_named = "expert" in type(module).__name__.lower() and not re.search("bias|norm", leaf)
    return is_named and len(shape) == 3 and min(shape[1:]) > 1


def _multiplies_from_the_right(experts: nn.Module) -> bool:
    """Whether the matrices are [K, N]. Where they were guessed wrong, results stay right."""
    if hasattr(experts, "is_transposed"):
        return bool(experts.is_transposed)
    return not any("transposed" in uses for uses in weight_uses(experts).values())


def _role_of_other(description: str, shape: Sequence[int]) -> Role:
    description = description.lower()
    if "norm" in description:
        return Role("norm", "not a matrix")
    if len(shape) < 2 or description.endswith("bias"):
        return Role("bias" if description.endswith("bias") else "vector", "not a matrix")
    if "router" in description or _ROUTER.search(description):
        return Role("router", "no packed layer can replace its module")
    if "expert" in description:
        return Role("experts", "its module does not hold it as a stack of matrices")
    return Role("other", "not the weight of a linear layer")


def _tie(tie: str, group: dict[str, Role]) -> dict[str, Role]:
    """One obstacle blocks the whole group, and a Linear tied to an embedding is a head."""
    roles = group.values()
    obstacle = next((role.obstacle for role in roles if role.obstacle), "")
    if not obstacle and len({role.transposed for role in roles}) > 1:
        obstacle = "tied to a layer that reads it transposed"
    if not obstacle and len(group) > 1 and any(role.read_directly for role in roles):
        obstacle = "tied, and the model reads its .weight directly"
    has_embedding = any(role.name in EMBEDDING_ROLES for role in roles)
    return {
        key: replace(
            role,
            name="head" if has_embedding and role.name == "linear" else role.name,
            obstacle=obstacle,
            tie=tie,
        )
        for key, role in group.items()
    }


def _uses_of_weights(modules: dict[str, nn.Module]) -> dict[str, dict[str, set[str]]]:
    """For each module's path, what it does with the weights inside it, by their layers' names.

    Like modules run once. A use counts for every layer of that name, as a run may miss some.
    """
    known: dict[object, dict[str, set[str]]] = {}
    by_path = {}
    for path, module in modules.items():
        if (kind := (type(module), *module._modules)) not in known:
            known[kind] = {}
            # PEFT's wrappers change a weight only to merge, which packed layers refuse.
            is_probed = module._modules and not hasattr(module, "adapter_layer_names")
            for key, uses in weight_uses(module).items() if is_probed else ():
                if key.endswith(".weight"):
                    known[kind].setdefault(key.split(".")[-2], set()).update(uses)
        by_path[path] = known[kind]
    return by_path


def guess_role(key: str, shape: Sequence[int]) -> Role:
    """For a checkpoint whose model class is unknown. Matrices are taken to be [N, K]."""
    if len(shape) < 2:
        return _role_of_other(key, shape)
    if len(shape) == 3 and "expert" in key and min(shape[1:]) > 1 and "bias" not in key:
        return Role("experts")
    if len(shape) > 2 or not (key.endswith("weight") or "." not in key):
        return Role("other")
    for name, pattern in (
        ("router", _ROUTER),
        ("position table", _POSITIONS),
        ("head", _HEAD),
        ("embedding", _EMBEDDING),
    ):
        if pattern.search(key):
            return Role(name)
    return Role("linear")
