"""When `save_seconds` makes a save due.

`run.step` asks `due` once `soonest` has passed, and `Saver` calls `restart` after each save. It is
local: the `Messenger` of `notices.py` tells the other ranks.
"""

import math
from collections.abc import Callable

from hpcload.errors import ArgumentError, amount

_TIME_SHARE = 0.008  # of the time: under 1%, though saves vary
_FIRST_COST = 0.01  # seconds that a save is taken to cost before one has been measured


class SaveInterval:
    """A fixed number of seconds, or "auto": as few as keep saving under 1% of the time.

    A save costs its pause, and the processor time of the thread that writes it. `written` returns
    that thread's total, or None while it is at work.
    """

    def __init__(
        self, seconds: float | str | None, rank: int, written: Callable[[], float | None]
    ) -> None:
        if isinstance(seconds, str) and seconds != "auto":
            raise ArgumentError(f'save_seconds must be a number or "auto", not {seconds!r}.')
        # Rank 0 judges for all, since it does most of a save.
        self.automatic = seconds == "auto"
        self._auto = seconds == "auto" and rank == 0
        self._written = written
        self._seconds = math.inf
        if seconds not in (None, "auto"):
            self._seconds = amount("save_seconds", seconds)
        self._ended = 0.0
        self._pause = 0.0
        self._written_before = 0.0
        self.cost = _FIRST_COST
        self.soonest = math.inf

    def restart(self, now: float, pause: float = 0.0) -> None:
        """Count from `now`, when a run begins or a save's `pause` ends."""
        self._ended = now
        self._pause = pause
        interval = self._seconds
        if self._auto:
            interval = (pause or self.cost) / _TIME_SHARE
        self.soonest = now + interval

    def measure(self) -> bool:
        """Update `cost` from the last save. Return false if that is still being written."""
        if self._auto and self._pause:
            total = self._written()
            if total is None:
                return False
            self.cost = self._pause + total - self._written_before
            self._written_before = total
            self.restart(self._ended)
        return True

    def due(self, now: float) -> bool:
        """Tell whether to save. It never is before `soonest`."""
        return self.measure() and now > self.soonest
