"""When `save_seconds` makes a save due."""

import math
from collections.abc import Callable

from hpcload.errors import ArgumentError, amount

_SHARE = 0.008  # of the time: under 1%, though saves vary
_FIRST = 0.01  # seconds that a save is taken to cost before one has been measured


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
        self._auto, self._written = seconds == "auto" and rank == 0, written
        self._seconds = math.inf if seconds in (None, "auto") else amount("save_seconds", seconds)
        self._ended, self._pause, self._before = 0.0, 0.0, 0.0
        self.cost, self.soonest = _FIRST, math.inf

    def restart(self, now: float, pause: float = 0.0) -> None:
        """Count from `now`, when a run begins or a save's `pause` ends."""
        self._ended, self._pause = now, pause
        self.soonest = now + ((pause or self.cost) / _SHARE if self._auto else self._seconds)

    def measure(self) -> bool:
        """Take in the cost of the last save. Return false if that is still being written."""
        if self._auto and self._pause:
            if (total := self._written()) is None:
                return False
            self.cost, self._before = self._pause + total - self._before, total
            self.restart(self._ended)
        return True

    def due(self, now: float) -> bool:
        """Tell whether to save. It never is before `soonest`."""
        return self.measure() and now > self.soonest
