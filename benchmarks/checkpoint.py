"""Memory and speed of `quantize` and `verify` on checkpoints of random weights.

    python -m benchmarks.checkpoint sizes     # 1 GB and 10 GB on the CPU; needs 14 GB of disk
    python -m benchmarks.checkpoint paddle    # absmax beside Paddle's weight_quantize
    python -m benchmarks.checkpoint gpu       # 2 GB, beside only reading and writing the bytes

Sources were just written, so they come from the page cache if they fit. Outputs are synced to disk.
"""

import argparse
import json
import multiprocessing
import os
import re
import resource
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import torch

import quantkit
from quantkit.checkpoint.tensor_file import TensorFileWriter, TensorSpec
from quantkit.checkpoint.workers import MAX_WORKERS

HIDDEN, INTERMEDIATE = 4096, 14336
BLOCK = {f"self_attn.{name}_proj": (HIDDEN, HIDDEN) for name in "qkvo"} | {
    "mlp.gate_proj": (INTERMEDIATE, HIDDEN),
    "mlp.up_proj": (INTERMEDIATE, HIDDEN),
    "mlp.down_proj": (HIDDEN, INTERMEDIATE),
    "input_layernorm": (HIDDEN,),
    "post_attention_layernorm": (HIDDEN,),
}


def write_source(folder, layers, vocabulary):
    """One shard of a Llama whose blocks have 487 MB. Returns its size."""
    shapes = {"model.embed_tokens.weight": (vocabulary, HIDDEN), "model.norm.weight": (HIDDEN,)}
    for layer in range(layers):
        shapes |= {f"model.layers.{layer}.{name}.weight": shape for name, shape in BLOCK.items()}
    folder.mkdir()
    config = dict(architectures=["LlamaForCausalLM"], model_type="llama", tie_word_embeddings=True)
    config |= dict(num_hidden_layers=layers, vocab_size=vocabulary, intermediate_size=INTERMEDIATE)
    (folder / "config.json").write_text(json.dumps(config))
    specs = [(name, TensorSpec(torch.bfloat16, shape)) for name, shape in shapes.items()]
    file = TensorFileWriter(folder / "model.safetensors", specs, {})
    noise = (0.02 * torch.randn(1 << 22)).bfloat16()
    for tensor in file.tensors.values():
        for start, count in tensor.spans():
            tensor.write(start, noise[start % 1009 :][:count])
    file.finish({})
    with file.path.open("rb") as written:
        os.fsync(written.fileno())  # or its write-back would be timed too
    return file.path.stat().st_size


def timed(function, *args, **kwargs):
    start = time.perf_counter()
    result = function(*args, **kwargs)
    return time.perf_counter() - start, result


def rate(megabytes, function, *args, **kwargs):
    """The result, and its speed in words. CPU time shows whether the cores were really free."""
    start = time.process_time()
    seconds, result = timed(function, *args, **kwargs)
    cpu = (time.process_time() - start) / (megabytes / 1e3)
    return result, f"{seconds:.1f} s, {megabytes / seconds:.0f} MB/s, {cpu:.1f} s of CPU per GB"


def quantize_and_verify(source, output, megabytes):
    """In a fresh process, so that its peak memory is this work's alone."""
    options = dict(method="rtn", embeddings=4, device="cpu")
    quantkit.quantize_checkpoint(source, output, dry_run=True, **options)  # start-up: the imports
    _, quantizing = rate(megabytes, quantkit.quantize_checkpoint, source, output, **options)
    report, verifying = rate(megabytes, quantkit.verify, output, source, device="cpu")
    assert report.ok, report.faults
    peak_kib = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    disk_bytes = 512 * resource.getrusage(resource.RUSAGE_SELF).ru_inblock
    return quantizing, verifying, f"{int(peak_kib) / 2**20:.2f} GiB", f"{disk_bytes / 1e9:.1f} GB"


def sizes(folder):
    print("\n| Source | `rtn` | `verify --against` | Peak resident memory | Read from disk |")
    print("|---|---|---|---|---|")
    for layers, vocabulary in ((2, 4096), (17, 245_760)):  # the second table has 2 GB
        source, output = folder / "source", folder / "output"
        megabytes = write_source(source, layers, vocabulary) / 1e6
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            cells = process.submit(quantize_and_verify, source, output, megabytes).result()
        print(f"| {megabytes / 1e3:.1f} GB | {' | '.join(cells)} |", flush=True)
        shutil.rmtree(source)
        shutil.rmtree(output)


def paddle(_):
    from paddle import to_tensor
    from paddle.nn.quant import weight_quantize

    weight = (0.02 * torch.randn(HIDDEN, INTERMEDIATE)).half()
    theirs_in = to_tensor(weight.t().contiguous().numpy())
    for bits, group in ((4, 128), (8, -1)):
        turns = [timed(quantkit.quantize, weight, bits, group, "absmax") for _ in range(2)]
        algorithm = f"weight_only_int{bits}"
        peer = [timed(weight_quantize, theirs_in, algorithm, 80, group) for _ in range(2)]
        for ours, theirs in zip(turns[0][1].to_paddle(), peer[0][1], strict=True):
            assert ours.numpy().tobytes() == theirs.numpy().tobytes()
        ours, theirs = (min(seconds for seconds, _ in runs) for runs in (turns, peer))
        print(f"int{bits}: {ours:.2f} s, Paddle {theirs:.2f} s, {theirs / ours:.1f}x, equal bytes")


def copy_only(source, target, nbytes, threads):
    """Read all of the source and write `nbytes`, with no work in between."""
    size, step = source.stat().st_size, 1 << 24
    ratio, starts = nbytes / size, range(0, size, step)

    def copy(thread):
        buffer = memoryview(bytearray(step))
        for start in starts[thread::threads]:
            count = os.preadv(reader.fileno(), [buffer], start)
            os.pwrite(writer.fileno(), buffer[: int(count * ratio)], int(start * ratio))

    with source.open("rb") as reader, target.open("wb") as writer:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(copy, range(threads)))
        os.fsync(writer.fileno())


def gpu(folder, device="cuda"):
    source, output, copy = folder / "source", folder / "output", folder / "copy"
    size = write_source(source, 4, 4096)
    options = dict(method="rtn", embeddings=4, device=device)
    nbytes = quantkit.quantize_checkpoint(source, output, dry_run=True, **options).stored_bytes
    runs = {"quantize": [], 1: [], MAX_WORKERS: []}
    for _ in range(2):  # the first turn includes CUDA's start-up
        runs["quantize"].append(timed(quantkit.quantize_checkpoint, source, output, **options)[0])
        shutil.rmtree(output)
        for threads in (1, MAX_WORKERS):
            runs[threads].append(
                timed(copy_only, source / "model.safetensors", copy, nbytes, threads)[0]
            )
            copy.unlink()
    ours = min(runs.pop("quantize"))
    print(f"{size / 1e9:.1f} GB on {device}: {ours:.2f} s ({size / 1e6 / ours:.0f} MB/s)")
    for threads, seconds in runs.items():
        best = min(seconds)
        print(f"only reading and writing, {threads} threads: {best:.2f} s; ratio {ours / best:.2f}")


def main():
    modes = {mode.__name__: mode for mode in (sizes, paddle, gpu)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=modes)
    mode = modes[parser.parse_args().mode]
    print(f"{torch.get_num_threads()} threads, load average {os.getloadavg()[0]:.1f}")
    with tempfile.TemporaryDirectory() as folder:
        mode(Path(folder))


if __name__ == "__main__":
    main()
