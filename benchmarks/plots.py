"""Draw the contenders' times, or a speed-up against the size."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

COLOURS = {"hpcload": "#0072b2", "limit": "#009e73"}


def draw(figures: list[dict[str, Any]], processor: str, path: Path) -> None:
    """Write the figures that are points of curves, or else those that have times behind them."""
    if points := [each for each in figures if each["point"]]:
        page = _curves(points)
    elif timed := [each for each in figures if each["seconds"]]:
        page = _bars(timed)
    else:
        return
    page.supxlabel(processor, fontsize=8)
    page.savefig(path, dpi=110)


def _curves(points: list[dict[str, Any]]) -> Figure:
    panels: dict[str, dict[str, dict[str, float]]] = {}
    for each in points:
        panel, curve, size = each["point"]
        panels.setdefault(panel, {}).setdefault(curve, {})[size] = each["value"]
    page = Figure((4 * len(panels), 3.6), layout="constrained")
    lines: dict[str, Any] = {}
    for k, (title, curves) in enumerate(panels.items(), 1):
        axes = page.add_subplot(1, len(panels), k)
        for name, values in curves.items():
            colour = lines[name].get_color() if name in lines else f"C{len(lines)}"
            (lines[name],) = axes.plot(list(values), list(values.values()), ".-", color=colour)
        axes.axhline(1, color="#999999", linestyle=":")
        axes.set(ylabel=points[0]["unit"], ylim=(0, 1.1 * axes.get_ylim()[1]))
        axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axes.tick_params("x", rotation=45, labelsize=8)
    page.legend(lines.values(), lines, loc="outside upper center", ncols=len(lines), fontsize=8)
    return page


def _bars(timed: list[dict[str, Any]]) -> Figure:
    heights = [len(each["seconds"]) + 2.5 for each in timed]
    page = Figure((8, 0.25 * sum(heights) + 0.25), layout="constrained")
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
    return page


def duration(seconds: float) -> str:
    """Spell a time with three digits."""
    unit, scale = ("s", 1) if seconds >= 0.9995 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{seconds * scale:.3g} {unit}"
