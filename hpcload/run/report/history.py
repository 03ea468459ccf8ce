"""A run as its logs tell it."""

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
class Job:
    """One start of a run. `seconds` has a row for each of `KINDS` and a column for each rank."""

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

    jobs: list[Job]
    changes: list[dict[str, Any]]
    curves: dict[str, tuple[list[int], list[float]]]
    skipped: list[tuple[int, str, int, str, str]] = field(default_factory=list)  # see `_skip`
    sources: list[tuple[int, str, str, str]] = field(default_factory=list)  # see `_source_changes`

    @property
    def timed(self) -> Job | None:
        """The latest job that has timed any steps."""
        return next((job for job in reversed(self.jobs) if job.steps), None)


def _add(job: Job, record: dict[str, Any]) -> None:
    job.last_step = record["step"]
    if record["event"] == "end":
        job.outcome = record["reason"]
    elif record["event"] == "restart":
        without = ", ".join(record["left_out"])
        cause = record["cause"] + f" (going on without {without})" * bool(without)
        job.restarts.append((cause, float(record["seconds_lost"])))
    elif record["event"] == "timing" and len(record["ranks"]["data"]) == len(job.hosts):
        job.seconds += [record["ranks"][kind] for kind in KINDS]
        job.steps += record["steps"]
        if record["steps"]:
            rates = (record[key] / record["seconds"] for key in ("steps", "samples"))
            job.rates.append((record["step"], next(rates), next(rates)))


def _skip(record: dict[str, Any]) -> tuple[int, str, int, str, str]:
    file = record["file"] or ""
    return record["step"], record["source"], record["sample"], file, record["cause"]


def _source_changes(record: dict[str, Any]) -> list[tuple[int, str, str, str]]:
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
                step, seconds = record["step"], np.zeros((len(KINDS), len(hosts)))
                history.jobs.append(Job(record["time"], step, step, hosts, seconds))
                history.changes = [each for each in history.changes if each["step"] <= step]
                continue
            if history.jobs:  # or else a crash has lost the start
                _add(history.jobs[-1], record)
            if record["event"] == "skip":
                history.skipped.append(_skip(record))
            if record["event"] == "sources":
                history.sources += _source_changes(record)
            history.changes += [record] * (record["event"] == "change")
        for record in logs.read(directory / logs.METRICS):
            for name, value in record["metrics"].items():
                history.curves[name][0].append(record["step"])
                history.curves[name][1].append(float(value))
    except (KeyError, IndexError, TypeError) as error:
        raise DataError(
            f"The logs in {directory} are not as a run wrote them: {error!r}."
        ) from error
    return history
