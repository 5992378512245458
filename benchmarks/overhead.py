"""What `ops.linear` costs the host: an eager call beside `F.linear`, and a first call."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch
import torch.nn.functional as F

import quantkit
from benchmarks.timing import describe_machine
from quantkit import ops

FIRST_CALLS = """
import time, torch, quantkit
from quantkit import ops
w = quantkit.quantize(torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16))
for m in (1, 16, 64, 4096):
    x = torch.randn(m, 4096, device="cuda", dtype=torch.bfloat16)
    start = time.perf_counter()
    ops.linear(x, w)
    torch.cuda.synchronize()
    print(f"M={m} {time.perf_counter() - start:.3f} s", end="  ")
"""


def host_microseconds(function, *arguments, calls=300):
    """Too few calls to fill the launch queue, so the host never waits for the GPU."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        function(*arguments)
    return (time.perf_counter() - start) / calls * 1e6


def main():
    print(describe_machine())
    dense = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16)
    w = quantkit.quantize(dense)
    for m in (1, 16, 256):
        x = torch.randn(m, 4096, device="cuda", dtype=torch.bfloat16)
        pairs = [
            (host_microseconds(ops.linear, x, w), host_microseconds(F.linear, x, dense))
            for _ in range(15)
        ]
        ours, theirs = map(statistics.median, zip(*pairs, strict=True))
        print(f"M={m}: {ours:.1f} us a call, {ours / theirs:.2f}x F.linear's {theirs:.1f}")
    with tempfile.TemporaryDirectory() as cache:
        for label in ("first process", "second process"):
            command, environment = (
                [sys.executable, "-c", FIRST_CALLS],
                os.environ | {"QUANTKIT_CACHE": cache},
            )
            print(f"{label}: {subprocess.check_output(command, env=environment, text=True)}")


if __name__ == "__main__":
    main()
