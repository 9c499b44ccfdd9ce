"""Draws speed against memory, for mem-opt and its peers, from the results file of compare.py."""

import argparse
import io
import sys
from pathlib import Path

import matplotlib as mpl
import results
from matplotlib.axes import Axes
from matplotlib.figure import Figure

PANELS = {"gpt2-xl": "gpt2-xl, 8 × 1024 tokens", "llama-3b": "llama-3b, 4 × 2048 tokens"}  # noqa: RUF001
PEERS = {
    "resident": "eager",
    "compiled": "torch.compile",
    "checkpointed": "checkpointing",
    "zero2-offload": "ZeRO-Offload",
    "zero3-offload": "ZeRO-3 offload",
    "fsdp2-offload": "FSDP2 offload",
}
# The background is transparent, and each of these stands out from both white and black.
INK, OURS, THEIRS = "#768390", "#2f81f7", "#d2691e"
STYLE = {
    **dict.fromkeys(["text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"], INK),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 11,
    "svg.hashsalt": "mem-opt",
}


def draw(axes: Axes, rows: list[results.Row]) -> None:
    ours = sorted((row["driver_gib"], 1 / row["step_s"]) for row in rows if row["mode"] != "paged")
    peers = [peer for row in rows for peer in row["peers"] if peer["peer"] in PEERS]
    theirs = {PEERS[peer["peer"]]: (peer["reserved_gib"], 1 / peer["step_s"]) for peer in peers}
    points = [*ours, *theirs.values()]
    axes.set(xlim=(0, 85), ylim=(0, 1.15 * max((y for _, y in points), default=1)), xlabel="GPU memory (GiB)")
    axes.grid(color=INK, alpha=0.2)
    if ours:
        axes.plot(*zip(*ours, strict=True), "o-", color=OURS, linewidth=2.5)
        middle = ours[len(ours) // 2]
        axes.annotate(
            "mem-opt", middle, (0, 10), textcoords="offset points", color=OURS, ha="right", weight="bold"
        )
    gap, below = 0.06 * axes.get_ylim()[1], (-100.0, 0.0)
    for name, (x, y) in sorted(theirs.items(), key=lambda peer: peer[1][1]):
        below = x, max(y, below[1] + gap) if abs(x - below[0]) < 25 else y
        side = -1 if x > 55 else 1
        axes.plot(x, y, "s", color=THEIRS)
        axes.text(x + 2 * side, below[1], name, color=THEIRS, ha="left" if side > 0 else "right", va="center")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("output", type=Path, help="an .svg or a .png file")
    options = parser.parse_args()
    try:
        rows = [row for row in results.load(options.results).values() if "step_s" in row and row["clip"]]
        if not any(row["workload"] in PANELS for row in rows):
            sys.exit(
                f"error: {options.results} has no result for {' or '.join(PANELS)}; run their targets first"
            )
        with mpl.rc_context(STYLE):
            figure = Figure(figsize=(10, 3.8), layout="constrained")
            for axes, (workload, title) in zip(figure.subplots(1, 2), PANELS.items(), strict=True):
                axes.set(title=title, ylabel="Training steps per second")
                draw(axes, [row for row in rows if row["workload"] == workload])
            image, kind = io.BytesIO(), "png" if options.output.suffix == ".png" else "svg"
            figure.savefig(image, format=kind, transparent=True, metadata={"Date": None, "Creator": None})
        draft = options.output.with_name(f"{options.output.name}.part")
        draft.write_bytes(image.getvalue())
        draft.replace(options.output)
    except OSError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
