"""Draw the contenders' times."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

COLOURS = {"hpcload": "#0072b2", "limit": "#009e73"}


def draw(figures: list[dict[str, Any]], path: Path) -> None:
    """Write one panel for each figure that has times behind it."""
    if not (timed := [each for each in figures if each["seconds"]]):
        return
    heights = [len(each["seconds"]) + 2.5 for each in timed]
    page = Figure((8, 0.25 * sum(heights)), layout="constrained")
    panels = page.subplots(len(timed), squeeze=False, height_ratios=heights)
    for axes, each in zip(panels.flat, timed, strict=True):
        names, seconds = zip(*each["seconds"].items(), strict=True)
        colours = [COLOURS.get(name.split()[0].rstrip(",:"), "#999999") for name in names]
        bars = axes.barh(names, seconds, color=colours)
        axes.bar_label(bars, [duration(time) for time in seconds], padding=3)
        axes.set(xticks=[], xlim=(0, 1.2 * max(seconds)))
        axes.set_title(each["work"], loc="left", fontsize=10, fontweight="bold")
        axes.invert_yaxis()
        axes.spines[:].set_visible(False)
    page.savefig(path, dpi=110)


def duration(seconds: float) -> str:
    """Spell a time with three digits."""
    unit, scale = ("s", 1) if seconds >= 0.9995 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{seconds * scale:.3g} {unit}"
