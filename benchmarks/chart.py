"""The chart in docs/performance.md."""

from pathlib import Path

from matplotlib.figure import Figure

TARGET = Path(__file__).parent.parent / "docs" / "requests.png"


def draw(speedups):
    """`speedups[workload][peer]` is the peer's time over ours."""
    peers = list(next(iter(speedups.values())))
    figure = Figure(figsize=(9, 1.2 + 0.75 * len(speedups)), layout="constrained")
    axes, height = figure.subplots(), 0.85 / len(peers)
    for index, peer in enumerate(peers):
        places = [row + (index - (len(peers) - 1) / 2) * height for row in range(len(speedups))]
        bars = axes.barh(places, [ratios[peer] for ratios in speedups.values()], height, label=peer)
        axes.bar_label(bars, fmt="%.1fx", padding=2, fontsize=8)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(speedups)), list(speedups))
    axes.invert_yaxis()
    axes.set_xlabel("The peer's time over bytegate's, on SmolLM2-135M")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(peers), frameon=False)
    figure.savefig(TARGET, dpi=90)
