"""Notice that the job must stop soon: a signal, or the end of its wall time."""

import math
import os
import signal
import threading
import time
from typing import Any

from hpcload.comm import children
from hpcload.comm.children import SIGNALS
from hpcload.comm.watchdog import Wait, Watchdog
from hpcload.comm.world import PREEMPTED
from hpcload.kernels.alarm import forget_signal, note_signal, noted_signal

_MARGIN = 30.0  # seconds, or a tenth of the time if that is less
_listening: list["Preemption"] = []


def _drop_handlers() -> None:
    """Give a forked child the program's own handlers back, or a Pool could not end it."""
    while _listening:
        _listening[-1].release(False)


children.watch_forks(_drop_handlers)


class Unhandled:
    """A world's attribute that holds a signal which came too late for one Run, to stop the next."""

    signal = ""


class Stopped(SystemExit):
    """Raised on every rank when work has stopped early, so that a rerun can resume it."""

    def __init__(self, reason: str) -> None:
        super().__init__(PREEMPTED)
        self.reason = reason


def listener() -> "Preemption | None":
    """Return the innermost `Preemption` that is catching signals, such as an open Run's."""
    if not _listening:
        return None
    return _listening[-1]


class Preemption:
    """Tells one rank when to stop. `listen` and `release` belong on the main thread.

    `began` is when `time_limit` started to count, on the monotonic clock. `signalled` names a
    signal that has already arrived, or is "". The watchdog's thread calls `_wait`.
    """

    def __init__(self, began: float, time_limit: float | None, signalled: str) -> None:
        ends = math.inf
        if time_limit is not None:
            ends = began + time_limit
        slurm_ends = int(os.environ.get("SLURM_JOB_END_TIME", 0))
        if slurm_ends:
            ends = min(ends, time.monotonic() + slurm_ends - time.time())
        self._stop_at = ends - min(_MARGIN, abs(ends - began) / 10)
        self._previous: dict[int, Any] = {}
        self._last = time.monotonic()
        self._longest_gap = 0.0
        self.longest_save = 0.0
        self.reason = self.signalled = signalled

    def listen(self, watchdog: Watchdog) -> None:
        """Catch the signals. Only the main thread can."""
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._catch) for number in SIGNALS}
            for number in SIGNALS:
                note_signal(number)
            watchdog.stopping = self._wait
            children.guard()
            _listening.append(self)
        self._last = time.monotonic()

    def arrived(self) -> str:
        """Name a stop signal that has reached this rank, even if its handler has yet to run.

        Ask before `release`. Without a signal it returns "".
        """
        number = noted_signal()
        if number and not self.signalled:
            return signal.Signals(number).name
        return self.signalled

    def _wait(self) -> Wait | None:
        name = self.arrived()
        if not name or not self._previous:
            return None
        return Wait(f"since {name} for a step to stop at", (self._last,))

    def _catch(self, number: int, _: object) -> None:
        if self.signalled != "SIGTERM":  # which `hpcload launch` may repeat as SIGUSR1
            self.reason = self.signalled = signal.Signals(number).name

    def look(self, now: float) -> str:
        """Return a reason to stop, or "". Call it once a step, to learn how long steps take.

        The time limit is a reason once there may be no time for another step and a save.
        """
        gap = now - self._last
        self._last = now
        if gap > self._longest_gap:
            self._longest_gap = gap
        if now + self._longest_gap + 2 * self.longest_save > self._stop_at:
            self.reason = self.reason or "the time limit"
        return self.reason

    def release(self, leaving: bool) -> None:
        """Stop catching. A job that is `leaving` ignores repeats, so that it keeps its status."""
        for number, handler in self._previous.items():
            if leaving:
                signal.signal(number, signal.SIG_IGN)
            else:
                signal.signal(number, handler or signal.SIG_DFL)
        self._previous = {}
        if self in _listening:
            _listening.remove(self)
            forget_signal()
            if not _listening:
                children.release(leaving)
