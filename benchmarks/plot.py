"""Draw the rows of the matmul benchmark."""

COLOURS = {"quantkit": "#d1495b", "best peer": "#00798c"}


def draw(rows, machine, path):
    from matplotlib.figure import Figure

    schemes = list(dict.fromkeys(row["scheme"] for row in rows))
    figure = Figure(figsize=(4.6 * len(schemes), 3.6), layout="constrained")
    panels = figure.subplots(1, len(schemes), sharey=True, squeeze=False)[0]
    for scheme, axes in zip(schemes, panels, strict=True):
        times = {row["m"]: row["microseconds"] for row in rows if row["scheme"] == scheme}
        for name, colour in COLOURS.items():
            if ratios := {m: t["cublas"] / t[name] for m, t in times.items() if name in t}:
                axes.plot(list(ratios), list(ratios.values()), "o-", color=colour, label=name)
        axes.axhline(1, color="black", linewidth=0.8, label="cuBLAS bf16")
        axes.set_xscale("log")
        axes.set_xticks(list(times), list(map(str, times)))
        axes.minorticks_off()
        axes.set(title=scheme, xlabel="tokens (M)")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set(ylabel="speed-up over cuBLAS bf16", ylim=(0, None))
    panels[0].legend(frameon=False)
    figure.suptitle(
        f"The four projections of a Llama 3 {rows[0]['model']} layer: {machine}", size=10
    )
    figure.savefig(path, dpi=130)
