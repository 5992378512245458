"""What each setting of calibration loses, against the time that it takes on a CPU.

    OMP_NUM_THREADS=1 python -m benchmarks.accuracy --plot docs/accuracy.png

The loss is the KL on the built-in text that calibration holds back. No test set has a say in it, so
the default's point can be chosen from it.
"""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import quantkit

SETTINGS = {
    "rtn": dict(method="rtn"),
    "1,024 tokens": dict(calibration_tokens=1024),
    "3,072": dict(calibration_tokens=3072),
    "auto": {},
}


def measure(model: str, output: Path, options: dict[str, object]) -> tuple[float, float]:
    """Seconds of CPU time, and the KL."""
    start = time.process_time()
    summary = quantkit.quantize_checkpoint(model, output, 4, 64, device="cpu", **options)
    seconds = time.process_time() - start
    quality = summary.quality or quantkit.verify(output, model, quality=True, device="cpu").quality
    return seconds, quality.kl


def draw(rows: dict[str, tuple[float, float]], title: str, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.6, 3.4), layout="constrained")
    axes = figure.subplots()
    axes.plot(*zip(*rows.values(), strict=True), "o-", color="#d1495b")
    for number, (name, point) in enumerate(rows.items()):
        axes.annotate(name, point, (-8, -14 if number % 2 else 7), textcoords="offset points")
    axes.set(xlabel="seconds on one core", ylabel="KL on held-back text", title=title)
    axes.margins(0.1)
    axes.set_ylim(bottom=0)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--plot", metavar="FILE.png")
    args, rows = parser.parse_args(), {}
    with TemporaryDirectory() as folder:
        for number, (name, options) in enumerate(SETTINGS.items()):
            rows[name] = seconds, kl = measure(args.model, Path(folder, str(number)), options)
            print(f"{name:>12}: {seconds:4.0f} s, KL {kl:.3f}", flush=True)
    if args.plot:
        draw(rows, f"{args.model.rpartition('/')[2]}, int4 in groups of 64", args.plot)


if __name__ == "__main__":
    main()
