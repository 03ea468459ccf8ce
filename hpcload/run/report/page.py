"""Lay out the report. All that comes from the logs is escaped."""

import datetime
import math
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from pathlib import Path

import numpy as np

from hpcload.run.report import charts
from hpcload.run.report.history import Attempt, History, read_history
from hpcload.run.report.verdict import verdicts
from hpcload.run.telemetry.timing import KINDS

_RANKS_LISTED = 8
_CURVES_DRAWN = 60
_ROWS = 50
_SKIPS_LISTED = 1000
_LABELS = {"data": "waiting for data", "exchange": "exchanging", "waiting": "waiting for ranks"}
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c1c1c; background: white;
       max-width: 60rem; margin: 1.5rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.5rem; margin: 0 } h2 { font-size: 1.15rem; margin: 1.6rem 0 .4rem }
.note { color: #555; margin: .2rem 0 } .key { margin-right: 1.2rem; white-space: nowrap }
.verdict { border-left: 4px solid #0072b2; background: #eef5fa; padding: .6rem 1rem;
           margin: .8rem 0; font-size: 1.1rem }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(19rem, 1fr)); gap: 1rem }
figure { margin: 0 } figcaption b { margin-right: .5rem } svg { width: 100%; height: auto }
.table { overflow-x: auto } table { border-collapse: collapse; width: 100% }
th, td { text-align: left; padding: .2rem .6rem; border-bottom: 1px solid #ddd;
         font-variant-numeric: tabular-nums; overflow-wrap: normal }
"""


def _table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = ["<tr>" + "".join(f"<th>{head}</th>" for head in heads) + "</tr>"]
    for row in rows:
        cells = "".join(f"<td>{escape(str(cell))}</td>" for cell in row)
        lines.append(f"<tr>{cells}</tr>")
    return f'<div class="table"><table>{"".join(lines)}</table></div>'


def _number(value: float) -> str:
    if 1000 <= abs(value) < 1e12:
        return f"{value:,.0f}"
    return f"{value:.4g}"


def _time_section(job: Attempt) -> Iterator[str]:
    labels = [_LABELS.get(kind, kind) for kind in KINDS]
    yield "<h2>Where the time goes</h2><p class=note>"
    for colour, label in zip(charts.COLOURS.values(), labels, strict=True):
        yield f'<span class=key><span style="color: {colour}">&#9632;</span> {label}</span> '
    yield f"</p>{charts.split(job)}"
    busiest = np.argsort(-(job.spent("computing") + job.spent("data")))[:_RANKS_LISTED]
    shares = (job.seconds / job.seconds.sum(0)).T
    rows = [(rank, job.hosts[rank], *(f"{s:.1%}" for s in shares[rank])) for rank in busiest]
    if len(job.hosts) > _RANKS_LISTED:
        yield f"<p class=note>The {_RANKS_LISTED} busiest of {len(job.hosts):,} ranks:</p>"
        rows.append(("all", "median", *(f"{s:.1%}" for s in np.median(shares, 0))))
    yield _table(["rank", "host", *labels], rows)


def _curves_section(history: History) -> Iterator[str]:
    restarts = [job.first_step for job in history.jobs[1:]][-_ROWS:]
    series = list(history.curves.items())[:_CURVES_DRAWN]
    rates = sorted(rate for job in history.jobs for rate in job.rates)
    if rates:
        steps, by_step, by_sample = map(list, zip(*rates, strict=True))
        if any(by_sample):
            series.append(("samples a second", (steps, by_sample)))
        else:
            series.append(("steps a second", (steps, by_step)))
    yield "<h2>Metrics and throughput</h2><div class=charts>"
    for name, (steps, values) in series:
        not_finite = sum(not math.isfinite(value) for value in values)
        note = f"last {_number(values[-1])}"
        if not_finite:
            note += f"; {not_finite:,} not finite"
        yield f"<figure><figcaption><b>{escape(name)}</b> <span class=note>{note}</span>"
        yield f"</figcaption>{charts.curve(steps, values, restarts)}</figure>"
    yield "</div>"
    more = len(history.curves) - _CURVES_DRAWN
    if more > 0:
        yield f"<p class=note>{more:,} more metrics are in metrics.jsonl.</p>"


def _jobs_section(history: History) -> Iterator[str]:
    rows = []
    for number, job in enumerate(history.jobs, 1):
        began = datetime.datetime.fromtimestamp(job.began, datetime.UTC)
        outcome = job.outcome
        if not outcome and job is history.jobs[-1]:
            outcome = "running, or killed"
        elif not outcome:
            outcome = "killed"
        steps = f"{job.first_step:,} to {job.last_step:,}"
        size = len(job.hosts), len(set(job.hosts))
        rows.append((number, f"{began:%Y-%m-%d %H:%M:%S}", *size, steps, outcome))
    yield "<h2>Starts and restarts</h2>"
    yield _table(["job", "began (UTC)", "ranks", "hosts", "steps", "ended by"], rows[-_ROWS:])
    restarts = [
        (number, f"{job.first_step:,}", cause, lost)
        for number, job in enumerate(history.jobs, 1)
        for cause, lost in job.restarts
    ]
    if restarts:
        yield f"<p class=note>Restarts by hpcload launch: {len(restarts):,}. With the steps done "
        yield f"again, they have lost {sum(each[-1] for each in restarts):,.1f} s.</p>"
        listed = [(*each[:-1], f"{each[-1]:,.1f} s") for each in restarts[-_ROWS:]]
        yield _table(["before job", "back to step", "cause", "time lost"], listed)
    if history.changes:
        keys = "number", "step", "name", "value", "source"
        yield "<h2>Hyperparameter changes</h2>"
        changes = [[change[key] for key in keys] for change in history.changes[-_ROWS:]]
        yield _table(["version", *keys[1:]], changes)
    if history.sources:
        yield "<h2>Changes to a mixture</h2>"
        yield _table(["step", "loader", "change", "sources"], history.sources[-_ROWS:])


def _skipped_section(history: History) -> Iterator[str]:
    count = len(history.skipped)
    if not count:
        return
    yield f"<h2>Bad samples left out: {count:,}</h2>"
    yield _table(["step", "source", "sample", "file", "cause"], history.skipped[:_SKIPS_LISTED])
    if count > _SKIPS_LISTED:
        yield f"<p class=note>{count - _SKIPS_LISTED:,} more are in events.jsonl.</p>"


def write_report(directory: Path, output: Path) -> list[str]:
    """Write the page, and return its verdicts."""
    history = read_history(directory)
    title = escape(directory.resolve().name)
    job = history.timed
    findings = verdicts(job)
    parts = [
        '<!doctype html><html lang=en><meta charset=utf-8><meta name=viewport content="width='
        f'device-width"><title>{title}</title><style>{_STYLE}</style><h1>{title}</h1>'
    ]
    if job is not None:
        parts.append(
            f"<p class=note>Job {history.jobs.index(job) + 1}: {job.steps:,} steps in "
            f"{job.seconds.sum(0).mean():,.1f} s on {len(job.hosts):,} ranks</p>"
        )
    parts += [f"<p class=verdict>{escape(line)}</p>" for line in findings]
    if job is not None:
        parts += _time_section(job)
    parts += _curves_section(history)
    parts += _jobs_section(history)
    parts += _skipped_section(history)
    parts.append("</html>")
    output.write_text("\n".join(parts), "utf-8", "backslashreplace")
    return findings
