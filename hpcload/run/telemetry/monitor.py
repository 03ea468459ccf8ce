"""A run's periodic bookkeeping: metric logs, timing, batch-size readings and the progress bar.

`Run` calls `Monitor.flush` about once a second, so that an ordinary step writes nothing.
"""

import contextlib
import itertools
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hpcload.comm.channel import Channel
from hpcload.comm.shared import node_memory
from hpcload.errors import CheckpointError
from hpcload.run.telemetry.advice import Advisor
from hpcload.run.telemetry.log_buffer import LogBuffer, union
from hpcload.run.telemetry.logs import EVENTS, Logs, read
from hpcload.run.telemetry.progress import Progress
from hpcload.run.telemetry.timing import TRACE, Timing

_WHAT = "writing the run's logs"


def _sample_of(record: dict[str, Any]) -> tuple[Any, ...]:
    return record["data"], record["source"], record["sample"], record["file"]


def _maxima(one: tuple[float, ...], other: tuple[float, ...]) -> tuple[float, ...]:
    return tuple(map(max, one, other))


class Monitor:
    """Every rank has one, used on the program's thread. Only rank 0 has `logs` and a display."""

    def __init__(self, channel: Channel, directory: Path) -> None:
        self._channel = channel
        self._directory = directory
        self.log_buffer = LogBuffer()
        self.advisor = Advisor()
        self.logs: Logs | None = None
        self._progress: Progress | None = None
        self._timing: Timing | None = None
        self._length = 0  # of the metrics log, in bytes
        # The bad samples in the event log, read on first use.
        self._skipped: set[tuple[Any, ...]] | None = None
        self.timers = [channel.timer]  # the last belongs to the world that the loaders use

    def state(self) -> dict[str, Any]:
        """Return what a checkpoint keeps. Call it right after `flush`."""
        unwritten = self.log_buffer.restored | self.log_buffer.open
        return {"length": self._length, "unwritten": unwritten, "advisor": self.advisor.state()}

    def restore(self, state: dict[str, Any], same_ranks: bool) -> None:
        """Load a `state`. The advisor's readings hold only for the same number of ranks."""
        self._length = state["length"]
        self.log_buffer.restored = state["unwritten"]
        if same_ranks:
            self.advisor.restore(state["advisor"])

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Make a failure to write in the directory an error of all ranks. Collective."""
        with self._channel.together(_WHAT):
            try:
                yield
            except OSError as error:
                raise CheckpointError(f"{self._directory} takes no logs: {error}.") from error

    def start(
        self, step: int, total: int | None, tensorboard: bool, trace: bool, progress: bool
    ) -> None:
        """Open the logs where the checkpoint left them. Collective."""
        channel = self._channel
        with self.writing():
            if channel.rank == 0:
                self.logs = Logs(self._directory, step, self._length, tensorboard)
                names = map(channel.topology.host, range(channel.size))
                hosts = [[host, len(list(ranks))] for host, ranks in itertools.groupby(names)]
                self.logs.event("start", step, hosts=hosts)
                if progress:
                    self._progress = Progress(step, total)
        trace_path = None
        if trace:
            trace_path = self._directory / TRACE
        with self.writing():
            self._timing = Timing(channel, self.timers, step, trace_path)
        self._read_at = time.monotonic(), self.timers[-1].samples, step

    def _reading(self, step: int) -> tuple[float, float]:
        """Return the throughput since the last reading, and the used fraction of the node's memory.

        Rank 0 measures the first and each node's first rank the second. Others give 0, so a maximum
        over the ranks finds both.
        """
        channel = self._channel
        now = time.monotonic()
        last_time, last_samples, last_step = self._read_at
        if step == last_step:
            return 0.0, 0.0
        samples = self.timers[-1].samples
        self._read_at = now, samples, step
        if channel.topology.local_rank:
            return 0.0, 0.0
        memory = node_memory(channel.topology)
        throughput = 0.0
        if channel.rank == 0:
            work = samples - last_samples
            if not work:  # no loader has counted samples
                work = step - last_step
            throughput = work / (now - last_time)
        return throughput, memory.used / memory.limit

    def flush(self, step: int, epoch: int | None, *, last: bool = False) -> None:
        """Write the metrics of the steps before `step`, and all else that is due. Collective."""
        channel = self._channel
        timing = self._timing
        assert timing is not None
        is_timing_due = last or (channel.rank == 0 and timing.due())
        mine: tuple[float, ...] = (*self._reading(step), is_timing_due)
        throughput, memory, timed = channel.merge(_WHAT, mine, _maxima)
        if throughput:
            self.advisor.read(throughput, memory)
        with channel.together(_WHAT):  # a weight on a device is checked only now
            taken = self.log_buffer.take()
        with channel:
            entries = channel.comm.reduce(taken, union)
        facts = None
        if timed:
            facts = timing.record(step)
        spans = timing.gather_spans()
        with self.writing():
            if self.logs is not None:
                self.logs.write(self.log_buffer.finished(entries or {}, step))
                self._length = self.logs.metrics.stat().st_size
                timing.write_spans(spans)
                if facts:
                    self.logs.event("timing", step, **facts)
        if self._progress is not None and not last:
            self._progress.show(step, epoch, self.log_buffer.latest, False)

    def event(self, kind: str, step: int, **facts: Any) -> None:
        """Record something that happened, on rank 0."""
        if self.logs is not None:
            self.logs.event(kind, step, **facts)

    def skipped(self, step: int, record: dict[str, Any]) -> None:
        """Record a bad sample, unless this job or an earlier one has."""
        if self.logs is None:
            return
        if self._skipped is None:
            events = read(self._directory / EVENTS)
            self._skipped = {_sample_of(each) for each in events if each["event"] == "skip"}
        if _sample_of(record) not in self._skipped:
            self._skipped.add(_sample_of(record))
            self.logs.event("skip", step, **record)

    def finish(self, step: int, epoch: int | None) -> None:
        """Write the last step's metrics. A resume truncates that line, and may write it anew."""
        if self.logs is not None:
            self.logs.write(self.log_buffer.finished({}, step + 1))
        if self._progress is not None:
            self._progress.show(step, epoch, self.log_buffer.latest, True)

    def close(self) -> None:
        """Close the files and the display."""
        for each in self._progress, self.logs, self._timing:
            if each is not None:
                each.close()
