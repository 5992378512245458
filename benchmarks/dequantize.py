"""The bandwidth of `ops.dequantize`, as a share of a device copy's."""

import functools

import torch

import quantkit
from benchmarks.matmul import MODELS
from benchmarks.timing import copies_to_rotate, describe_machine, race
from quantkit import ops
from quantkit.schemes import Scheme


def main():
    print(describe_machine())
    source, target = torch.randn(2, 1 << 28, device="cuda")
    # In a graph `copy_` becomes a copy node, which is a fifth slower than this kernel.
    copy_rate = 2 * source.nbytes / race({"": [lambda: torch.neg(source, out=target)]})[""]
    print(f"a 1 GiB copy moves {copy_rate / 1e3:.0f} GB/s, read and written")
    for bits in Scheme.widths():
        for dtype in (torch.bfloat16, torch.float16, torch.float32):
            moved = time = 0
            for n, k in MODELS["8B"]:
                dense = torch.randn(n, k, device="cuda", dtype=dtype)
                count = copies_to_rotate(n * k * bits // 8)
                weights = [quantkit.quantize(dense, bits) for _ in range(count)]
                w, outputs = weights[0], []
                if not torch.equal(ops.dequantize(w), w.dequantize()):
                    raise SystemExit("the kernel differs from the reference")

                def run(w, outputs=outputs):
                    outputs.append(ops.dequantize(w))  # kept, so that each call has new memory

                time += race({"": [functools.partial(run, w) for w in weights]})[""]
                moved += w.qweight.nbytes + w.scales.nbytes + dense.nbytes
            rate = moved / time
            print(f"int{bits} to {dtype}: {rate / 1e3:.0f} GB/s, {rate / copy_rate:.0%}")


if __name__ == "__main__":
    main()
