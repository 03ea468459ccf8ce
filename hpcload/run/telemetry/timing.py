"""Collect where each rank's time went, and optionally every span of it for Perfetto."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from hpcload.comm.channel import Channel
from hpcload.kernels import timer

KINDS = ("data", "computing", "exchange", "waiting", "saving")
TRACE = "trace.json"
_END = b"\n]\n"


def _rank_labels(channel: Channel) -> list[dict[str, Any]]:
    """Return the trace's metadata events, which name each rank's track."""
    return [
        {"ph": "M", "name": "process_name", "pid": rank, "args": {"name": name}}
        for rank, name in enumerate(map(channel.topology.name, range(channel.size)))
    ]


class Timing:
    """Reads the timers of a world and of its part, from `step` on.

    Make it right after a collective call, which is the ranks' common time zero.
    """

    def __init__(
        self, channel: Channel, timers: list[timer.Timer], step: int, trace: Path | None
    ) -> None:
        self._channel = channel
        self._timer = channel.timer
        self._trace = trace
        self._timers = timers
        # The ranks' clocks differ, but they left that sync point together.
        self._began = self._since = self._traced_until = timer.now()
        self._recorded = self._seconds()
        self._step = step
        self._samples = timers[-1].samples
        if trace is not None:
            self._timer.spans = []
            if channel.rank == 0:
                trace.write_bytes(json.dumps(_rank_labels(channel))[:-1].encode() + _END)

    def _seconds(self) -> dict[str, float]:
        totals = {}
        for kind in self._timer.seconds:
            totals[kind] = sum(each.seconds[kind] for each in self._timers)
        return totals

    def due(self) -> bool:
        """Tell whether to record. Records grow rarer with the run's age and the rank count."""
        now = timer.now()
        by_age = min((now - self._began) / 10, 300)
        by_size = self._channel.size / 50
        return now - self._since > max(by_age, by_size)

    def record(self, step: int) -> dict[str, Any] | None:
        """Return on rank 0 all ranks' seconds since the last record. Collective."""
        now = timer.now()
        seconds = self._seconds()
        spent = {kind: seconds[kind] - self._recorded[kind] for kind in seconds}
        spent["computing"] = max(now - self._since - sum(spent.values()), 0)
        mine = np.array([spent[kind] for kind in KINDS])
        channel = self._channel
        receives = channel.rank == 0
        everyone = np.empty((channel.size * receives, len(KINDS)))
        with channel:
            channel.comm.Gather(mine, everyone)
        facts = {
            "seconds": now - self._since,
            "steps": step - self._step,
            "samples": self._timers[-1].samples - self._samples,
            "ranks": dict(zip(KINDS, everyone.T.round(5).tolist(), strict=True)),
        }
        self._since = now
        self._recorded = seconds
        self._step = step
        self._samples = self._timers[-1].samples
        if channel.rank:
            return None
        return facts

    def gather_spans(self) -> bytes:
        """Return on rank 0 all ranks' spans since the last call, as JSON. Collective."""
        if self._timer.spans is None:
            return b""
        spans = self._timer.spans
        self._timer.spans = []
        events = []
        for kind, name, start, stop in spans:
            # The time between two spans is the program's own.
            events.append(self._event("computing", "computing", self._traced_until, start))
            events.append(self._event(kind, f"{kind}: {name}", start, stop))
            self._traced_until = stop
        text = "".join(",\n" + json.dumps(event) for event in events if event["dur"] > 0)
        with self._channel:
            texts = self._channel.comm.gather(text)
        return "".join(texts or ()).encode()

    def _event(self, kind: str, name: str, start: float, stop: float) -> dict[str, Any]:
        """Return a span in the Trace Event Format, whose times are in microseconds."""
        return {
            "ph": "X",
            "cat": kind,
            "name": name,
            "ts": round((start - self._began) * 1e6, 3),
            "dur": round((stop - start) * 1e6, 3),
            "pid": self._channel.rank,
            "tid": self._channel.rank,
        }

    def write_spans(self, spans: bytes) -> None:
        """Add to the trace, which is whole JSON after every call."""
        if self._trace is not None and spans:
            with self._trace.open("r+b") as file:
                file.seek(-len(_END), os.SEEK_END)
                file.write(spans + _END)

    def close(self) -> None:
        """Stop tracing."""
        self._timer.spans = None
