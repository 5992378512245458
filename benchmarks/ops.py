"""The bandwidth of the ops around the matmul, beside a plain scale, eager and compiled torch."""

import argparse
import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F

from benchmarks.timing import copies_to_rotate, describe_machine, race, relative_error
from quantkit import ops


class Case(NamedTuple):
    make: object  # a fresh tuple of inputs
    ours: object
    plain: object
    passes: int  # how often the first input's size is read or written, at the least


def random(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.float16)


def plain_add_norm(x, residual, weight, bias, p=0.0):
    r = residual + (F.dropout(x, p) if p else x)
    return F.layer_norm(r, r.shape[-1:], weight, bias), r


def plain_add_rms_norm(x, residual, weight):
    r = x + residual
    return F.rms_norm(r, r.shape[-1:], weight, 1e-6), r


def plain_rotary(x, cos, sin):
    """The tables are given, as in transformers; ours works its angles out."""
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def rotary_inputs():
    """32 heads of Q and 8 of K."""
    frequencies = 1e4 ** -(torch.arange(64, device="cuda").double() / 64)
    angles = torch.arange(4096, device="cuda")[:, None] * frequencies
    return random(2, 4096, 40, 128).transpose(1, 2), angles.cos().half(), angles.sin().half()


def rotary(x, cos, sin):
    ops.rotary(x[:, :32], x[:, 32:])
    return x


def embedding_inputs():
    """Each row of both tables is read once, so no cache serves it."""
    ids, at = torch.randperm(8192, device="cuda"), torch.arange(8192, device="cuda")
    return random(8192, 4096), random(8192, 4096), ids, at


def rows(tensors, vectors, width=1024):
    count = 16384 * 1024 // width
    return lambda: (*random(tensors, count, width), *random(vectors, width))


CASES = {
    "layer_norm": Case(
        rows(1, 2), ops.layer_norm, lambda x, w, b: F.layer_norm(x, (1024,), w, b), 2
    ),
    "rms_norm": Case(rows(1, 1), ops.rms_norm, lambda x, w: F.rms_norm(x, (1024,), w, 1e-6), 2),
    "residual + rms_norm, 4096 wide": Case(
        rows(2, 1, 4096), lambda x, r, w: ops.rms_norm(x, w, residual=r), plain_add_rms_norm, 4
    ),
    "residual + layer_norm": Case(rows(2, 2), ops.dropout_add_layer_norm, plain_add_norm, 4),
    "dropout + residual + layer_norm": Case(
        rows(2, 2),
        functools.partial(ops.dropout_add_layer_norm, p=0.1),
        functools.partial(plain_add_norm, p=0.1),
        4,
    ),
    "bias_gelu": Case(
        lambda: (random(65536, 4096), random(4096)),
        ops.bias_gelu,
        lambda x, bias: F.gelu(x + bias, approximate="tanh"),
        2,
    ),
    "gated": Case(
        lambda: random(4096, 28672).chunk(2, -1), ops.gated, lambda gate, up: F.silu(gate) * up, 3
    ),
    "rotary": Case(rotary_inputs, rotary, plain_rotary, 2),
    "ragged_embed": Case(
        embedding_inputs,
        lambda table, positions, ids, at: ops.ragged_embed(ids, table, positions),
        lambda table, positions, ids, at: F.embedding(ids, table) + F.embedding(at, positions),
        3,
    ),
}


def check(name, case):
    inputs = case.make()
    wide = [x.double() if x.is_floating_point() else x for x in inputs]
    if name.startswith("dropout"):
        *actual, mask = case.ours(*inputs, return_mask=True)
        expected = plain_add_norm(wide[0] * mask / 0.9, *wide[1:])
    else:
        expected, actual = case.plain(*wide), case.ours(*inputs)
    pairs = (
        zip(actual, expected, strict=True) if isinstance(expected, tuple) else [(actual, expected)]
    )
    if not (error := max(relative_error(*pair) for pair in pairs)) < 1e-3:
        raise SystemExit(f"{name} is wrong by {error}")


def rates(case, contenders):
    """GB/s of each contender, and of a plain scale that moves as many bytes."""
    size = case.make()[0].nbytes
    inputs = [case.make() for _ in range(copies_to_rotate(size * case.passes // 2))]
    flat = [random(size * case.passes // 4) for _ in inputs]
    outputs = []  # kept, so that each call writes new memory

    def calls(function, inputs):
        return [lambda x=x: outputs.append(function(*x)) for x in inputs]

    lists = {name: calls(function, inputs) for name, function in contenders.items()}
    times = race(lists | {"scale": calls(lambda x: x * 1.5, [(x,) for x in flat])})
    return {name: size * case.passes / time / 1e3 for name, time in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="leave torch.compile out")
    quick = parser.parse_args().quick
    print(describe_machine())
    for name, case in CASES.items():
        check(name, case)
        peers = {"eager": case.plain} | ({} if quick else {"compiled": torch.compile(case.plain)})
        found = rates(case, {"ours": case.ours, **peers})
        ours = found.pop("ours")
        ratios = ", ".join(f"{ours / rate:.2f}x {peer}" for peer, rate in found.items())
        print(f"{name}: {ours:.0f} GB/s, {ratios}", flush=True)


if __name__ == "__main__":
    main()
