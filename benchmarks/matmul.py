"""Time `ops.linear` beside cuBLAS and the quantized peers. docs/performance.md has the method."""

import argparse
import collections
import functools
import importlib.util
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import quantkit
from benchmarks import peers
from benchmarks.plot import draw
from benchmarks.timing import copies_to_rotate, describe_machine, race, relative_error
from quantkit.ops.linear import cuda
from quantkit.schemes import Scheme

# (N, K) of the Q/K/V, output, gate/up and down projections of Llama 3.
MODELS = {
    "1B": [(3072, 2048), (2048, 2048), (16384, 2048), (2048, 8192)],
    "8B": [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)],
    "70B": [(10240, 8192), (8192, 8192), (57344, 8192), (8192, 28672)],
}
ERROR_LIMITS = {"quantkit": 0.003, "a peer": 0.05}  # rounding x to fp8 alone gives 0.027


def measure_ceilings():
    """Bytes read and operations done in a microsecond, by the best that torch has."""
    data = torch.randn(1 << 30, device="cuda")
    a, b = torch.randn(2, 8192, 8192, device="cuda", dtype=torch.bfloat16)
    read, multiply = race({"": [data.sum]})[""], race({"": [lambda: a @ b.t()]}, rounds=3)[""]
    return data.nbytes / read, 2 * 8192**3 / multiply


def random_weight(n, k, scheme):
    source = torch.randn(n, k, device="cuda", dtype=torch.bfloat16) * 0.02
    return quantkit.quantize(source, scheme=scheme.name)


def stored_bytes(n, k, scheme):
    scales = n * scheme.groups(k) * scheme.scale_dtype(torch.bfloat16).itemsize
    return n * k * scheme.bits // 8 + scales


def compile_ours(models, schemes, batches):
    shapes = [shape for model in models for shape in MODELS[model]]
    weights = ((random_weight(*shape, s), torch.bfloat16) for shape in shapes for s in schemes)
    cuda.compile_for(weights, batches, torch.cuda.current_device())


def compile_into_disk_cache(contender, shape, scheme, m):
    if make_copy := contender(random_weight(*shape, scheme)):
        for run in make_copy()(m).values():
            run(torch.zeros(m, shape[1], device="cuda", dtype=torch.bfloat16))
    torch.cuda.empty_cache()


def compile_all(models, lineups, batches):
    """A peer's kernel takes seconds to compile, and there are hundreds, so use every core."""
    # CUDA does not survive a fork, and a mere import can start it.
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        jobs = {
            pool.submit(compile_into_disk_cache, lineup[name], shape, scheme, m): (name, scheme)
            for m in batches
            for name in ("humming", "gemlite", "quantkit")
            for scheme, lineup in lineups.items()
            for model in models
            for shape in MODELS[model]
            if name in lineup
        }
        for job, (name, scheme) in jobs.items():
            if name in peers.PEERS and job.exception() and lineups[scheme].pop(name, None):
                print(f"{name} is left out of {scheme.name}: {job.exception()!r}", flush=True)


def time_layer(n, k, scheme, batches, contenders, compute):
    """{M: {contender: (microseconds, relative error)}}, each with its fastest variant."""
    w = random_weight(n, k, scheme)
    exact = w.dequantize(torch.float32)
    copies = {}
    for name, contender in contenders.items():
        if make_copy := contender(w):
            count = copies_to_rotate(2 * n * k if name == "cublas" else w.qweight.nbytes)
            copies[name] = [make_copy() for _ in range(count)]

    results = {}
    for m in batches:
        x = torch.randn(m, k, device="cuda", dtype=torch.bfloat16)
        expected, calls, errors = x.float() @ exact.t(), {}, {}
        for name, held in copies.items():
            # Past M = 1000 no contender waits for memory, and a few copies keep the turns short.
            variants = [copy(m) for copy in (held if m <= 1000 else held[:4])]
            for variant, run in variants[0].items():
                error = errors[name, variant] = relative_error(run(x), expected)
                if error <= ERROR_LIMITS[name if name == "quantkit" and not compute else "a peer"]:
                    calls[name, variant] = [functools.partial(v[variant], x) for v in variants]
                elif name in peers.PEERS:
                    print(f"{name} is left out, wrong by {error:.3f} at M, N, K = {m}, {n}, {k}")
                else:
                    raise SystemExit(f"{name} is wrong by {error:.4f} at M, N, K = {m}, {n}, {k}")
        slowest_first = sorted(race(calls).items(), key=lambda item: -item[1])
        results[m] = {key[0]: (time, errors[key]) for key, time in slowest_first}
    return results


def time_model(model, scheme, batches, contenders, ceilings, compute):
    """One row for each M: the times of the four layers, summed."""
    layers = {
        shape: time_layer(*shape, scheme, batches, contenders, compute) for shape in MODELS[model]
    }
    for m in batches:
        times, leads = collections.Counter(), []
        for (n, k), layer in layers.items():
            own = {name: time for name, (time, _) in layer[m].items()}
            times.update(own)
            stored = stored_bytes(n, k, scheme)
            times["ceiling"] += max(stored / ceilings[0], 2 * m * n * k / ceilings[1])
            if rivals := [time for name, time in own.items() if name in peers.PEERS]:
                times["best peer"] += min(rivals)
                leads.append(min(rivals) / own["quantkit"])
        for name in peers.PEERS:
            if any(name not in layer[m] for layer in layers.values()):
                del times[name]  # a sum over fewer layers would flatter it
        yield {
            "model": model,
            "scheme": scheme.name,
            "m": m,
            "microseconds": dict(times),
            "bytes": sum(stored_bytes(n, k, scheme) for n, k in layers),
            "least lead": min(leads, default=None),
            "error": max(layer[m]["quantkit"][1] for layer in layers.values()),
            "layers": {f"{n}x{k}": layer[m] for (n, k), layer in layers.items()},
        }


def read_rate(row):
    return row["bytes"] / row["microseconds"]["quantkit"]


def format_row(row, earlier):
    times = row["microseconds"]
    names = [
        name for name in ("quantkit", "dequantized", "best peer", *peers.PEERS) if name in times
    ]
    ratios = ", ".join(f"{name} {times['cublas'] / times[name]:.2f}x" for name in names)
    lead = f", least lead on a layer {row['least lead']:.2f}x" if row["least lead"] else ""
    int4 = "int4-g128", row["model"], row["m"]
    rates = [read_rate(r) for r in earlier if (r["scheme"], r["model"], r["m"]) == int4]
    lead += f"; {read_rate(row) / rates[0]:.0%} of int4's bytes/s" if rates else ""
    return (
        f"{row['model']} {row['scheme']} M={row['m']}: {times['quantkit']:.1f} us "
        f"(cuBLAS {times['cublas']:.1f}), {times['ceiling'] / times['quantkit']:.0%} of ceiling, "
        f"error {row['error']:.4f}; {ratios}{lead}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="M = 1 and 16, beside torch alone")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["8B"])
    parser.add_argument(
        "--schemes", nargs="+", type=Scheme.parse, default=[Scheme.of(4), Scheme.of(8)]
    )
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 16, 64, 256, 4096])
    parser.add_argument("--peers", nargs="*", choices=peers.PEERS, default=list(peers.PEERS))
    parser.add_argument("--compute", choices=["fp8"], help="int4, beside Humming with fp8 too")
    parser.add_argument("--as-sm-89", action="store_true", help="with Ada's tiles, as a stand-in")
    parser.add_argument("--json", type=Path, help="write every layer's figures here")
    parser.add_argument("--plot", type=Path, help="draw the first model's ratios here")
    args = parser.parse_args()
    if args.as_sm_89:
        ada = cuda.describe(0)._replace(capability=89, shared_bytes=99 << 10)
        cuda.describe = lambda index: ada
    if args.quick:
        args.batches, args.peers = [1, 16], ["tinygemm"]
    if args.compute:
        args.schemes = [scheme for scheme in args.schemes if scheme.has_fp8_kernel]
        args.peers = [name for name in args.peers if name == "humming"]
    for name in sorted({"humming", "gemlite"} & set(args.peers)):
        if not importlib.util.find_spec(name):
            print(f"{name} is left out: install the `bench` extra")
            args.peers.remove(name)

    lineups = {}
    for scheme in args.schemes:
        # The peers are set up for the two default schemes.
        rivals = args.peers if scheme in (Scheme.of(4), Scheme.of(8)) else []
        lineups[scheme] = {"cublas": peers.cublas, "quantkit": peers.quantkit}
        lineups[scheme] |= {name: peers.PEERS[name] for name in rivals}
        lineups[scheme] |= {"dequantized": peers.dequantized} if args.as_sm_89 else {}
        for name in ("quantkit", *rivals) if args.compute else ():
            lineups[scheme][name] = functools.partial(lineups[scheme][name], compute=args.compute)
    if {"humming", "gemlite"} & set(args.peers):
        compile_all(args.models, lineups, args.batches)
    compile_ours(args.models, args.schemes, args.batches)
    ceilings = measure_ceilings()
    print(f"{describe_machine()}: {ceilings[0] / 1e3:.0f} GB/s, {ceilings[1] / 1e6:.0f} TFLOP/s")
    rows = []
    for model in args.models:
        for scheme, contenders in lineups.items():
            for row in time_model(model, scheme, args.batches, contenders, ceilings, args.compute):
                print(format_row(row, rows), flush=True)
                rows.append(row)
            if args.json:
                args.json.write_text(json.dumps(rows))
    if args.plot:
        draw([row for row in rows if row["model"] == args.models[0]], describe_machine(), args.plot)


if __name__ == "__main__":
    main()
