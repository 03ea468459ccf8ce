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


class Timing:
    """Reads a world's and its part's `timers` from `step` on. Make it right after a sync point."""

    def __init__(
        self, channel: Channel, timers: list[timer.Timer], step: int, trace: Path | None
    ) -> None:
        self._channel, self._timer, self._trace = channel, channel.timer, trace
        self._timers = timers
        # The ranks' clocks differ, but they left that sync point together.
        self._began = self._since = self._traced = timer.now()
        self._booked, self._step = self._seconds(), step
        self._samples = timers[-1].samples
        if trace is not None:
            self._timer.spans = []
            if channel.rank == 0:
                names = [
                    {"ph": "M", "name": "process_name", "pid": rank, "args": {"name": name}}
                    for rank, name in enumerate(map(channel.topology.name, range(channel.size)))
                ]
                trace.write_bytes(json.dumps(names)[:-1].encode() + _END)

    def _seconds(self) -> dict[str, float]:
        return {k: sum(each.seconds[k] for each in self._timers) for k in self._timer.seconds}

    def due(self) -> bool:
        """Tell whether to record. Records grow rarer with the run's age and the rank count."""
        now = timer.now()
        return now - self._since > max(min((now - self._began) / 10, 300), self._channel.size / 50)

    def record(self, step: int) -> dict[str, Any] | None:
        """Return on rank 0 all ranks' seconds since the last record. Follows a sync point."""
        now, seconds = timer.now(), self._seconds()
        spent = {kind: seconds[kind] - self._booked[kind] for kind in seconds}
        spent["computing"] = max(now - self._since - sum(spent.values()), 0)
        mine, channel = np.array([spent[kind] for kind in KINDS]), self._channel
        everyone = np.empty((0 if channel.rank else channel.size, len(KINDS)))
        with channel:
            channel.comm.Gather(mine, everyone)
        facts = {
            "seconds": now - self._since,
            "steps": step - self._step,
            "samples": self._timers[-1].samples - self._samples,
            "ranks": dict(zip(KINDS, everyone.T.round(5).tolist(), strict=True)),
        }
        self._since, self._booked = now, seconds
        self._step, self._samples = step, self._timers[-1].samples
        return None if channel.rank else facts

    def gather_spans(self) -> bytes:
        """Return on rank 0 all ranks' spans since the last call, as JSON. Follows a sync point."""
        if self._timer.spans is None:
            return b""
        spans, self._timer.spans, events = self._timer.spans, [], []
        for kind, name, start, stop in spans:
            gap = "computing", "computing", self._traced, start
            for cat, label, a, b in gap, (kind, f"{kind}: {name}", start, stop):
                ts, dur = round((a - self._began) * 1e6, 3), round((b - a) * 1e6, 3)
                if dur > 0:
                    events.append({"ph": "X", "cat": cat, "name": label, "ts": ts, "dur": dur})
            self._traced = stop
        rank = self._channel.rank
        text = "".join(",\n" + json.dumps({**each, "pid": rank, "tid": rank}) for each in events)
        with self._channel:
            return "".join(self._channel.comm.gather(text) or ()).encode()

    def write_spans(self, spans: bytes) -> None:
        """Add to the trace, which is whole JSON after every call."""
        if self._trace is not None and spans:
            with self._trace.open("r+b") as file:
                file.seek(-len(_END), os.SEEK_END)
                file.write(spans + _END)

    def close(self) -> None:
        """Stop tracing."""
        self._timer.spans = None
