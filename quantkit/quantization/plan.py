"""Decide what becomes of each tensor, from its role, dtype and shape alone."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from quantkit.checkpoint.manifest import Entry, Packing, can_pack, natural_order
from quantkit.checkpoint.tensor_file import TensorSpec, check_tensor_count
from quantkit.errors import QuantkitError
from quantkit.models.roles import Role
from quantkit.quantization.options import Recipe
from quantkit.schemes import Scheme

Specs = Mapping[str, TensorSpec]
Roles = Mapping[str, Role]

DENSE_BY_REQUEST = "kept dense by --set"
DENSE_TABLE = "packed only with --embeddings"
_WHY_DENSE = {
    "embedding": DENSE_TABLE,
    "head": DENSE_TABLE,
    "position table": "small, and added to every token",
    "router": "a small error would change which experts run",
}


def plan(specs: Specs, roles: Roles, recipe: Recipe) -> list[Entry]:
    """One entry per tensor, in an order that does not depend on how the source was sharded."""
    overridden = _match_overrides(specs, roles, recipe)
    by_role: dict[str, Scheme | None] = dict.fromkeys(("linear", "experts"), recipe.layer_scheme)
    by_role |= {"embedding": recipe.table_scheme, "head": recipe.table_scheme}
    entries = []
    for name in sorted(specs, key=natural_order):
        spec, role = specs[name], roles[name]
        obstacle = _obstacle(spec, role)
        if (role.tie or name) in overridden:
            scheme, why_dense = overridden[role.tie or name], DENSE_BY_REQUEST
            obstacle = obstacle if scheme else ""
        else:
            scheme = by_role.get(role.name)
            why_dense = _WHY_DENSE.get(role.name, "not the weight of a linear layer")
        if obstacle or scheme is None:
            entries.append(Entry(name, spec, role.name, why_dense=obstacle or why_dense))
            continue
        method = recipe.method_for(role.name, scheme)
        dtype = scheme.scale_dtype(recipe.scale_dtype or spec.dtype)
        packing = Packing(scheme, method, dtype, role.transposed)
        entries.append(entry := Entry(name, spec, role.name, packing))
        if taken := [name + suffix for suffix in entry.parts if suffix and name + suffix in specs]:
            raise QuantkitError(
                f"the source already has {taken[0]}, so it seems quantized; "
                f"use the original, or keep {name} dense with --set"
            )
    if not any(entry.packing for entry in entries):
        reasons = sorted({f"{entry.role}: {entry.why_dense}" for entry in entries})
        raise QuantkitError(f"no tensor would be packed ({'; '.join(reasons)})")
    check_tensor_count(sum(len(entry.parts) for entry in entries), "the output")
    check_ties(entries, roles)
    return entries


def check_ties(entries: Iterable[Entry], roles: Roles) -> None:
    """Refuse now a plan that could not be loaded later."""
    first: dict[str, Entry] = {}
    for entry in entries:
        other = first.setdefault(roles[entry.name].tie or entry.name, entry)
        if (entry.packing and entry.packing.scheme) != (other.packing and other.packing.scheme):
            raise QuantkitError(
                f"{other.name} and {entry.name} load as one weight, but would be stored "
                "differently; give both one scheme with --set"
            )


def pinned_names(specs: Specs, roles: Roles, recipe: Recipe) -> set[str]:
    """The tensors whose scheme `--set` chose."""
    overridden = _match_overrides(specs, roles, recipe)
    return {name for name in specs if (roles[name].tie or name) in overridden}


def _obstacle(spec: TensorSpec, role: Role) -> str:
    return role.obstacle or ("" if can_pack(spec) else "not a 16- or 32-bit float matrix")


def _match_overrides(specs: Specs, roles: Roles, recipe: Recipe) -> dict[str, Scheme | None]:
    """Schemes by tie, so that tied tensors stay alike. A later pattern wins."""
    chosen: dict[str, Scheme | None] = {}
    for pattern, scheme in recipe.override_schemes.items():
        names = [n for n in specs if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.weight")]
        if not names:
            raise QuantkitError(
                f"the pattern {pattern!r} matches no tensor; their names look like {max(specs)!r}"
            )
        free = [name for name in names if not _obstacle(specs[name], roles[name])]
        if scheme and not free:
            raise QuantkitError(
                f"the pattern {pattern!r} matches nothing that can be packed "
                f"({names[0]}: {_obstacle(specs[names[0]], roles[names[0]])}); remove it"
            )
        chosen |= {roles[name].tie or name: scheme for name in (free if scheme else names)}
    return chosen
