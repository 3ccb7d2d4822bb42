"""Draws how long Tachylite and PyTorch take with the data on a GPU."""

import statistics
from pathlib import Path

from benchmarks.harness.results import Comparison, figure

SETTING = "gpu f16, data on device"

COLOURS = ("#d1495b", "#00798c", "#edae49")


def draw(comparisons: list[Comparison], file: Path) -> None:
    """A panel for each batch size, with a group of bars for each model, scaled to its longest."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    times: dict[int, dict[str, dict[str, float]]] = {}
    for comparison in comparisons:
        if comparison.setting == SETTING and comparison.ratio() is not None:
            engines = times.setdefault(comparison.batch, {}).setdefault(comparison.model, {})
            engines["Tachylite"] = statistics.median(comparison.ours.medians())
            engines[comparison.peer] = statistics.median(comparison.theirs.medians())
    groups = (engines for models in times.values() for engines in models.values())
    names = list(dict.fromkeys(name for engines in groups for name in engines))

    drawing = Figure(figsize=(9, 4), layout="constrained")
    bars = {}
    for position, (batch, models) in enumerate(times.items(), 1):
        panel = drawing.add_subplot(1, len(times), position)
        for row, engines in enumerate(models.values()):
            for name, time in engines.items():
                rank, length = names.index(name), time / max(engines.values())
                drawn = panel.barh(row + rank / 4, length, 1 / 4, color=COLOURS[rank])
                bars[name] = drawn.patches[0]
                panel.bar_label(drawn, [figure(time)], padding=3, fontsize=8)
        panel.set_yticks([row + (len(names) - 1) / 8 for row in range(len(models))], list(models))
        panel.set(title=f"milliseconds at batch {batch}", xticks=[])
        panel.invert_yaxis()
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    drawing.legend(bars.values(), bars, loc="outside lower center", ncols=3, frameon=False)
    # The same figures give the same file, and its text stays text.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        drawing.savefig(file, metadata={"Date": None})
