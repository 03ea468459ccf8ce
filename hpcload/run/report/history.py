"""Read a run's event and metrics logs into the records that the report shows."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.errors import DataError
from hpcload.run.telemetry import logs
from hpcload.run.telemetry.timing import KINDS


@dataclass(eq=False)
class Attempt:
    """One launch of a run, which the report calls a job.

    `seconds` has a row for each of `KINDS` and a column for each rank.
    """

    began: float
    first_step: int
    last_step: int
    hosts: list[str]  # of each rank
    seconds: NDArray[np.float64]
    steps: int = 0  # that `seconds` covers
    outcome: str | None = None
    restarts: list[tuple[str, float]] = field(default_factory=list)  # before it: cause, time lost
    rates: list[tuple[int, float, float]] = field(default_factory=list)  # step, steps/s, samples/s

    def spent(self, kind: str) -> NDArray[np.float64]:
        """Return each rank's seconds of one kind."""
        return np.asarray(self.seconds[KINDS.index(kind)])


@dataclass
class History:
    """`curves` maps a metric to its steps and values."""

    jobs: list[Attempt]
    changes: list[dict[str, Any]]
    curves: dict[str, tuple[list[int], list[float]]]
    skipped: list[tuple[int, str, int, str, str]] = field(default_factory=list)  # see `_skip`
    sources: list[tuple[int, str, str, str]] = field(default_factory=list)  # see `_source_changes`

    @property
    def timed(self) -> Attempt | None:
        """The latest job that has timed any steps."""
        return next((job for job in reversed(self.jobs) if job.steps), None)


def _apply_event(job: Attempt, record: dict[str, Any]) -> None:
    job.last_step = record["step"]
    if record["event"] == "end":
        job.outcome = record["reason"]
    elif record["event"] == "restart":
        cause = record["cause"]
        if record["left_out"]:
            cause += f" (going on without {', '.join(record['left_out'])})"
        job.restarts.append((cause, float(record["seconds_lost"])))
    elif record["event"] == "timing" and len(record["ranks"]["data"]) == len(job.hosts):
        job.seconds += [record["ranks"][kind] for kind in KINDS]
        job.steps += record["steps"]
        if record["steps"]:
            step_rate = record["steps"] / record["seconds"]
            sample_rate = record["samples"] / record["seconds"]
            job.rates.append((record["step"], step_rate, sample_rate))


def _skip(record: dict[str, Any]) -> tuple[int, str, int, str, str]:
    """Return the report's row for a bad sample: step, source, sample, file and cause."""
    file = record["file"] or ""
    return record["step"], record["source"], record["sample"], file, record["cause"]


def _source_changes(record: dict[str, Any]) -> list[tuple[int, str, str, str]]:
    """Return the report's rows for a change to a mixture: step, loader, change and sources."""
    names = {kind: record.get(kind) for kind in ("added", "dropped", "returned")}
    names["renamed"] = [f"{old} to {new}" for old, new in record.get("renamed", {}).items()]
    changes = [(kind, ", ".join(each)) for kind, each in names.items() if each]
    if record.get("reordered"):
        changes.append(("reordered", ""))
    return [(record["step"], record["loader"], kind, text) for kind, text in changes]


def read_history(directory: Path) -> History:
    """Read the logs of a finished, live or crashed run."""
    history = History([], [], defaultdict(lambda: ([], [])))
    try:
        for record in logs.read(directory / logs.EVENTS):
            if record["event"] == "start":
                hosts = [host for host, ranks in record["hosts"] for _ in range(ranks)]
                step = record["step"]
                seconds = np.zeros((len(KINDS), len(hosts)))
                history.jobs.append(Attempt(record["time"], step, step, hosts, seconds))
                # Changes after the checkpoint were lost with the job that made them.
                history.changes = [each for each in history.changes if each["step"] <= step]
                continue
            if history.jobs:  # or else a crash has lost the start
                _apply_event(history.jobs[-1], record)
            if record["event"] == "skip":
                history.skipped.append(_skip(record))
            if record["event"] == "sources":
                history.sources += _source_changes(record)
            if record["event"] == "change":
                history.changes.append(record)
        for record in logs.read(directory / logs.METRICS):
            for name, value in record["metrics"].items():
                history.curves[name][0].append(record["step"])
                history.curves[name][1].append(float(value))
    except (KeyError, IndexError, TypeError) as error:
        raise DataError(
            f"The logs in {directory} are not as a run wrote them: {error!r}."
        ) from error
    return history
