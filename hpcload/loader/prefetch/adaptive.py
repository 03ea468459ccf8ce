"""Make batches inline for as long as that is quicker than having a thread hand them over.

A hand-over takes the GIL from the loop several times. That costs more than copying a small batch
from a cache or from the page cache, but much less than waiting for a slow disk. Only timing tells
the two apart. The choice changes no batch.
"""

from collections.abc import Callable
from time import perf_counter
from typing import Any

from hpcload.loader.prefetch.prefetcher import Prefetcher

_SLOW_SECONDS = 250e-6  # for a batch: several times the cost of a hand-over
_SLOW_ENOUGH = 4  # more slow batches than quick ones, so that one pause decides nothing


class Pace:
    """Whether a loader's batches have proved slow to make. It lasts from pass to pass."""

    def __init__(self) -> None:
        self.is_slow = False
        self._lead = 0  # of the slow batches over the quick ones

    def note(self, seconds: float) -> None:
        """Count a batch that was made inline."""
        if seconds > _SLOW_SECONDS:
            self._lead += 1
            self.is_slow = self._lead >= _SLOW_ENOUGH
        elif self._lead:
            self._lead -= 1


class Adaptive(Prefetcher):
    """Begins `inline`. `start_threads` is given the position from which threads are to go on."""

    def __init__(
        self, inline: Prefetcher, start_threads: Callable[[int], Prefetcher], pace: Pace
    ) -> None:
        self._inline = inline
        self._start_threads = start_threads
        self._pace = pace
        self._threads: Prefetcher | None = None

    def take(self, position: int) -> Any:
        if self._pace.is_slow:
            if self._threads is None:
                self._threads = self._start_threads(position)
            return self._threads.take(position)
        began = perf_counter()
        batch = self._inline.take(position)
        self._pace.note(perf_counter() - began)
        return batch

    def update_stats(self) -> list[int]:
        if self._threads is None:
            return []
        return self._threads.update_stats()

    def close(self) -> None:
        if self._threads is not None:
            self._threads.close()
