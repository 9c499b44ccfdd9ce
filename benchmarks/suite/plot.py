"""Draws speed against memory, for mem-opt and its peers, from the results file of bench.py."""

import argparse
import io
import sys
from pathlib import Path

import matplotlib as mpl
import results
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from targets import FIXED, WORKLOADS
from verdicts import Outcome, outcome

PANELS = [WORKLOADS[name][0] for name in ("gpt2-xl", "llama-3b")]
PEERS = {
    "resident": "eager",
    "compiled": "torch.compile",
    "checkpointed": "checkpointing",
    "zero2-offload": "ZeRO-Offload",
    "zero3-offload": "ZeRO-3 offload",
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


def draw(axes: Axes, outcomes: list[Outcome]) -> None:
    rows = [found.ours for found in outcomes if found.ours["mode"] != "paged"]
    ours = sorted((row["driver_gib"], 1 / row["step_s"]) for row in rows)
    peers = {run.system: row for found in outcomes for run in found.target.peers if (row := found.of(run))}
    theirs = {PEERS[name]: (row["reserved_gib"], 1 / row["step_s"]) for name, row in peers.items()}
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
        rows = results.load(options.results)
        outcomes = [outcome(target, rows) for target in FIXED.values() if target.title in PANELS]
        if not (outcomes := [found for found in outcomes if found.ours]):
            sys.exit(f"error: {options.results} has no result to draw; run the group `fixed` first")
        with mpl.rc_context(STYLE):
            figure = Figure(figsize=(10, 3.8), layout="constrained")
            for axes, title in zip(figure.subplots(1, 2), PANELS, strict=True):
                axes.set(title=title, ylabel="Training steps per second")
                draw(axes, [found for found in outcomes if found.target.title == title])
            image, kind = io.BytesIO(), "png" if options.output.suffix == ".png" else "svg"
            figure.savefig(image, format=kind, transparent=True, metadata={"Date": None, "Creator": None})
        draft = options.output.with_name(f"{options.output.name}.part")
        draft.write_bytes(image.getvalue())
        draft.replace(options.output)
    except OSError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
