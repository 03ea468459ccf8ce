"""A run's JSON Lines files. Rank 0 writes them, and reading needs no MPI."""

import json
import math
import os
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hpcload.errors import DataError
from hpcload.run.telemetry.tensorboard import TensorBoard

VERSION = 1
METRICS = "metrics.jsonl"
EVENTS = "events.jsonl"
_HEAD = b'{"version": '
_BLOCK = 1 << 20  # bytes


def read(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the records of a log. A live or killed job may have left the last one unfinished."""
    with path.open("rb") as file:
        for number, whole in enumerate(file, 1):
            _, hole, line = whole.rpartition(b"\0")
            if hole:
                text = f"Line {number:,} of {path} has NUL bytes, where a crash has lost records."
                warnings.warn(text, RuntimeWarning, stacklevel=2)
            is_complete = line.endswith(b"\n")
            lacks_start = hole and not line.startswith(_HEAD)
            if not is_complete or lacks_start or not line.strip():
                continue
            try:
                record = json.loads(line)
                version = record["version"]
            except (ValueError, KeyError, TypeError) as error:
                raise DataError(f"Line {number:,} of {path} is no record of a run.") from error
            if version != VERSION:
                raise DataError(f"{path} has format version {version!r}. Upgrade hpcload.")
            yield record


def _append(path: Path, records: list[dict[str, Any]]) -> None:
    # One `dumps` of the list is several times as fast as one a record. Quotes are escaped, and
    # only records begin with this key, so it marks where to break the lines.
    text = json.dumps(records)[1:-1].replace(', {"version": ', '\n{"version": ')
    with path.open("a") as file:
        if records:
            file.write(text + "\n")


def _for_json(value: float) -> float | str:
    """JSON has no NaN or infinity, so they are written as text."""
    if math.isfinite(value):
        return value
    return str(value)


def _whole_lines(path: Path, most: float) -> int:
    """Return the length of the whole lines within the first `most` bytes."""
    with path.open("rb") as file:
        end = int(min(file.seek(0, os.SEEK_END), most))
        while end:
            start = max(end - 65536, 0)
            file.seek(start)
            newline = file.read(end - start).rfind(b"\n")
            if newline >= 0:
                return start + newline + 1
            end = start
    return 0


class Logs:
    """Rank 0's writer of the metrics log, the event log and TensorBoard's file.

    The metrics are truncated to `length` bytes, as they were at the checkpoint of `step`. Events
    are only ever appended.
    """

    def __init__(self, directory: Path, step: int, length: int, tensorboard: bool) -> None:
        self.metrics = directory / METRICS
        self._events = directory / EVENTS
        self._board: TensorBoard | None = None
        if tensorboard:
            self._board = TensorBoard(directory / "tensorboard", step)
        for path, most in (self.metrics, length), (self._events, math.inf):
            path.touch()
            os.truncate(path, _whole_lines(path, most))

    def event(self, kind: str, step: int, **facts: Any) -> None:
        """Record something that happened."""
        _append(
            self._events,
            [{"version": VERSION, "event": kind, "step": step, "time": time.time(), **facts}],
        )

    def write(self, steps: dict[int, dict[str, float]]) -> None:
        """Record the metrics of finished steps."""
        records = []
        for step, values in steps.items():
            metrics = {name: _for_json(value) for name, value in values.items()}
            records.append({"version": VERSION, "step": step, "metrics": metrics})
        _append(self.metrics, records)
        if self._board is not None:
            self._board.write(steps)

    def close(self) -> None:
        """Close TensorBoard's file."""
        if self._board is not None:
            self._board.close()
            self._board = None


def _set_aside(log: Path) -> str:
    """Rename a log that holds anything. Return a sentence that says so, or nothing."""
    if not log.exists() or not log.stat().st_size:
        return ""
    kept = log.rename(log.with_stem(f"metrics-{log.stat().st_mtime_ns}"))
    return f" Its metrics are now {kept.name}."


def keep_old_log(directory: Path) -> str:
    """Move aside the metrics of a job that left no checkpoint. Return what to say, if anything."""
    if not (directory / EVENTS).exists():
        return ""
    text = f"an earlier job left no checkpoint in {directory}, so this one starts afresh."
    return text + _set_aside(directory / METRICS)


def _blocks(path: Path, length: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        for start in range(0, length, _BLOCK):
            yield file.read(min(_BLOCK, length - start))


def inherit_log(directory: Path, parent: Path | None, length: int) -> int:
    """Begin a branch's metrics with the first `length` bytes of those in the run `parent`.

    Return how many bytes that has given: fewer if the parent's log is shorter or gone.
    """
    log = directory / METRICS
    if parent is None or not (parent / METRICS).exists():
        _set_aside(log)
        return 0
    source = parent / METRICS
    length = _whole_lines(source, length)
    # An earlier start of this branch has copied them, and `Logs` truncates what it added.
    if length and log.exists():
        pairs = zip(_blocks(source, length), _blocks(log, length), strict=True)
        if all(theirs == ours for theirs, ours in pairs):
            return length
    _set_aside(log)
    partial = log.with_suffix(".partial")
    with partial.open("wb") as file:
        file.writelines(_blocks(source, length))
    partial.rename(log)
    return length
