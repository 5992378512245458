"""KL against bits per weight: our schemes and budgets, beside llama.cpp's types.

    python -m benchmarks.bits valid.txt test.txt WORK --plot docs/bits.png

llama.cpp's programs and its converter must be installed. Its importance matrix is made from the
first text. Our budgets use the built-in text, and beside a rival also that first one. Every model
is scored in float32 by the same code, on the second text. Bits count the whole file or folder.
WORK keeps the finished rows.
"""

import argparse
import json
import subprocess
import sys
from collections import defaultdict
from functools import cache
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import quantkit
from quantkit.formats.gguf_export import find_converter

RIVALS = "Q4_K_M", "Q5_K_M", "Q6_K"  # a budget gets the size of each
TYPES = *RIVALS, "IQ3_XXS", "Q4_0", "Q8_0"
SCHEMES = "int3-g64", "int4-g64", "mxfp4", "nl4-g64", "nvfp4", "int5-g64", "int6-g64", "int8-pc"
BITS = 3.6, 4.5, 5.4  # further budgets
WINDOWS, LENGTH = 16, 512
SERIES = {  # a label, a style and a colour
    "llama.cpp": ("llama.cpp, with an importance matrix", "s", "#00798c"),
    "rtn": ("one scheme of ours, by rtn", "o", "#8d96a3"),
    "budget": ("--target-size", "o-", "#d1495b"),
    "same-text": ("the same, on the matrix's text", "x", "#d1495b"),
}


@torch.no_grad()
def log_probs(model, windows):
    for ids in windows:
        yield model(ids[None], use_cache=False).logits[0, :-1].log_softmax(-1)


class Bench:
    def __init__(self, args):
        self.args, self.work, self.file = args, args.work, args.work / "rows.json"
        self.work.mkdir(exist_ok=True)
        self.rows = json.loads(self.file.read_text()) if self.file.exists() else {}
        text = args.test.read_text("utf-8")
        ids = AutoTokenizer.from_pretrained(args.model)(text, add_special_tokens=False).input_ids
        self.windows = torch.tensor(ids[: WINDOWS * LENGTH]).view(WINDOWS, LENGTH)
        self.model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        self.weights = self.model.num_parameters()
        self.reference = cache(lambda: list(log_probs(self.model, self.windows)))

    def add(self, series, name, make, *arguments):
        if f"{series} {name}" not in self.rows:
            size, model = make(*arguments)
            pairs = zip(self.reference(), log_probs(model, self.windows), strict=True)
            kl = sum((p.exp() * (p - q)).sum(-1).mean().item() for p, q in pairs) / WINDOWS
            self.rows[f"{series} {name}"] = size, kl
            self.file.write_text(json.dumps(self.rows))
        size, kl = self.rows[f"{series} {name}"]
        print(
            f"{series} {name}: {size:,} bytes, {8 * size / self.weights:.2f} bits, KL {kl:.4f}",
            flush=True,
        )
        return size, kl

    def theirs(self, kind):
        dense, matrix, file = (self.work / f"{name}.gguf" for name in ("dense", "imatrix", kind))
        if not matrix.exists():
            self.model.save_pretrained(folder := self.work / "original")
            AutoTokenizer.from_pretrained(self.args.model).save_pretrained(folder)
            run(
                sys.executable, find_converter(None), folder, "--outfile", dense, "--outtype", "f32"
            )
            options = "--chunks", 32, "--no-ppl", "--threads", torch.get_num_threads()
            run("llama-imatrix", "-m", dense, "-f", self.args.valid, "-o", matrix, *options)
        run("llama-quantize", "--imatrix", matrix, dense, file, kind, torch.get_num_threads())
        options = dict(gguf_file=file.name, dtype=torch.float32)
        return file.stat().st_size, AutoModelForCausalLM.from_pretrained(self.work, **options)

    def ours(self, options):
        folder = self.work / "ours"
        quantkit.quantize_checkpoint(self.args.model, folder, overwrite=True, **options)
        size = sum(path.stat().st_size for path in folder.iterdir())
        state = dict(self.model.state_dict())
        for key, weight in quantkit.load_weights(folder).items():
            state[key] = weight if torch.is_tensor(weight) else weight.dequantize(torch.float32)
        if self.model.config.tie_word_embeddings:
            del state["lm_head.weight"]
        options = dict(config=self.model.config, state_dict=state, dtype=torch.float32)
        return size, type(self.model).from_pretrained(None, **options)


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, errors="replace")
    if done.returncode:
        sys.exit(done.stderr[-2000:])


def draw(rows, weights, title, path):
    from matplotlib.figure import Figure

    figure, points = Figure(figsize=(7, 4.4), layout="constrained"), defaultdict(list)
    axes = figure.subplots()
    for key, (size, kl) in rows.items():
        series, name = key.split(" ", 1)
        points[series].append(point := (8 * size / weights, kl))
        if series in ("llama.cpp", "rtn"):
            style = dict(textcoords="offset points", size=7, color=SERIES[series][2])
            side, shift = ("right", -4) if series == "rtn" and name != "nvfp4" else ("left", 5)
            axes.annotate(name, point, (shift, -2), ha=side, **style)
    for series, (label, style, colour) in SERIES.items():
        bits, kls = zip(*sorted(points[series]), strict=True)
        axes.plot(bits, kls, style, color=colour, label=label, ms=4)
    axes.set(xlabel="bits per weight, for the whole file", ylabel="KL", yscale="log", title=title)
    axes.margins(0.09, 0.05)
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=130)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("valid", "test", "work"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--plot", metavar="FILE.png")
    bench = Bench(args := parser.parse_args())
    for kind in TYPES:
        size, theirs = bench.add("llama.cpp", kind, bench.theirs, kind)
        if kind in RIVALS:
            for series, text in (("budget", None), ("same-text", args.valid)):
                options = dict(target_size=size, calibration=text)
                _, ours = bench.add(series, f"as {kind}", bench.ours, options)
                print(f"  that is {ours / theirs:.2f} of {kind}'s KL")
    for bits in BITS:
        options = dict(target_size=int(bits * bench.weights / 8))
        bench.add("budget", f"of {bits} bits", bench.ours, options)
    for name in SCHEMES:
        bench.add("rtn", name, bench.ours, dict(scheme=name, embeddings=name, method="rtn"))
    if args.plot:
        draw(bench.rows, bench.weights, args.model.rpartition("/")[2], args.plot)


if __name__ == "__main__":
    main()
