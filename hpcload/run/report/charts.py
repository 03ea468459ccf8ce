"""The report's charts, as inline SVG. No text of the user's goes through the plotting library."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from hpcload.extras import require
from hpcload.run.report.history import Attempt
from hpcload.run.telemetry.timing import KINDS

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = dict(zip(KINDS, ("#e69f00", "#0072b2", "#009e73", "#bbbbbb", "#cc79a7"), strict=True))
_POINTS = 400
_BARS = 32  # ranks; more are drawn as bands


def _axes(width: float, height: float) -> Any:
    figure = require("matplotlib.figure", "report").Figure((width, height), layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=9)
    axes.xaxis.get_major_locator().set_params(integer=True)
    return axes


def _svg(axes: Any) -> str:
    text = io.StringIO()
    axes.figure.savefig(
        text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
    )
    return text.getvalue()[text.getvalue().index("<svg") :]


def curve(steps: Sequence[int], values: Sequence[float], restarts: Sequence[int]) -> str:
    """Draw values by step. A long series becomes the mean and the range of each stretch."""
    axes = _axes(4.4, 2.3)
    points = np.array([steps, values], float)
    points = points[:, np.isfinite(points[1])]
    count = min(points.shape[1], _POINTS)
    if count:
        stretches = np.array_split(points, count, axis=1)
        x, y = np.array([stretch.mean(1) for stretch in stretches]).T
        low, high = np.array([(stretch[1].min(), stretch[1].max()) for stretch in stretches]).T
        axes.fill_between(x, low, high, color=COLOURS["computing"], alpha=0.2, linewidth=0)
        axes.plot(x, y, color=COLOURS["computing"], linewidth=1.2, marker="." * (count < 40))
    for step in restarts:
        axes.axvline(step, color="#888888", linestyle=":", linewidth=1)
    axes.set_xlabel("step", fontsize=9)
    return _svg(axes)


def split(job: Attempt) -> str:
    """Draw each rank's shares of the time, stacked."""
    axes = _axes(9.2, 2.4)
    ranks = len(job.hosts)
    tops = 100 * np.cumsum(job.seconds, 0) / job.seconds.sum(0)
    for kind, top, bottom in zip(KINDS, tops, [np.zeros(ranks), *tops], strict=False):
        if ranks <= _BARS:
            axes.bar(range(ranks), top - bottom, bottom=bottom, color=COLOURS[kind])
        else:
            edges = np.arange(ranks + 1) - 0.5
            axes.stairs(top, edges, baseline=bottom, fill=True, color=COLOURS[kind], linewidth=0)
    if ranks <= _BARS:
        axes.set_xticks(range(ranks))
    axes.set(xlim=(-0.6, ranks - 0.4), ylim=(0, 100))
    axes.set_xlabel("rank", fontsize=9)
    axes.set_ylabel("% of the time", fontsize=9)
    return _svg(axes)
