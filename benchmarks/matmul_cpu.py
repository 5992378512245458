"""Time `ops.linear` on the CPU beside bf16 `F.linear`, at N = 4096 and K = 14336."""

import functools
import statistics
import timeit

import torch
import torch.nn.functional as F

import quantkit
from benchmarks.timing import relative_error
from quantkit import ops
from quantkit.schemes import FORMATS


def main():
    print(f"{torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}")
    dense = torch.randn(4096, 14336, dtype=torch.bfloat16)
    for name in FORMATS:
        w = quantkit.quantize(dense, scheme=name)
        exact = w.dequantize(torch.float32)
        for m in (1, 4, 512):
            x = torch.randn(m, 14336, dtype=torch.bfloat16)
            error = relative_error(ops.linear(x, w), x.float() @ exact.t())
            calls = functools.partial(ops.linear, x, w), functools.partial(F.linear, x, dense)
            turns = [[timeit.timeit(call, number=1) for call in calls] for _ in range(21)]
            ours, theirs = map(statistics.median, zip(*turns, strict=True))
            print(f"{name} M={m}: {ours * 1e3:.1f} ms, {theirs / ours:.2f}x, error {error:.4f}")


if __name__ == "__main__":
    main()
