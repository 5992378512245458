"""The layers that vLLM and SGLang run as one matmul, and that therefore need one scheme."""

from collections.abc import Iterable

# The joined layer's name there, and the names of its parts in a checkpoint.
JOINED = (
    ("qkv_proj", ("q_proj", "k_proj", "v_proj")),
    ("qkv_proj", ("query", "key", "value")),
    ("gate_up_proj", ("gate_proj", "up_proj")),
    ("gate_up_proj", ("w1", "w3")),
    ("fused_qkv_a_proj", ("q_a_proj", "kv_a_proj_with_mqa")),
    ("in_proj_qkvz", ("in_proj_qkv", "in_proj_z")),
    ("in_proj_ba", ("in_proj_b", "in_proj_a")),
)


def joined_name(key: str) -> str:
    """The key that a layer's weight has once it is joined. Other keys stay as they are."""
    parent, dot, leaf = key.removesuffix(".weight").rpartition(".")
    for joined, parts in JOINED:
        if leaf in parts and key.endswith(".weight"):
            return f"{parent}{dot}{joined}.weight"
    return key


def joined_sets(keys: Iterable[str]) -> dict[str, list[str]]:
    sets: dict[str, list[str]] = {}
    for key in keys:
        sets.setdefault(joined_name(key), []).append(key)
    return sets
