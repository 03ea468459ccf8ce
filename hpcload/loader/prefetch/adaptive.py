"""Make batches inline for as long as that is quicker than having a thread hand them over.

A hand-over takes the GIL from the loop several times. That costs more than copying a small batch
from a cache or from the page cache. Threads pay only if a batch takes a while and the loop has work
to overlap that with, or if it takes so long that several are best made at once. Only timing tells.
The choice changes no batch.
"""

import math
from collections.abc import Callable
from time import perf_counter
from typing import Any

from hpcload.loader.prefetch.prefetcher import Prefetcher

_WORTH_OVERLAPPING = 250e-6  # seconds: several times the cost of a hand-over
_WORTH_PARALLEL = 2e-3  # seconds
_SLOW_ENOUGH = 4  # more slow batches than quick ones, so that one pause decides nothing


class Pace:
    """Whether a loader's batches have proved slow to make. It lasts from pass to pass."""

    def __init__(self) -> None:
        self.is_slow = False
        self._lead = 0  # of the slow batches over the quick ones

    def note(self, making: float, training: float) -> None:
        """Count a batch that was made inline, given its seconds and those of the step before."""
        if min(making, training) > _WORTH_OVERLAPPING or making > _WORTH_PARALLEL:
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
        self._handed_over = math.inf  # when the last batch was

    def take(self, position: int) -> Any:
        if self._pace.is_slow:
            if self._threads is None:
                self._threads = self._start_threads(position)
            return self._threads.take(position)
        began = perf_counter()
        batch = self._inline.take(position)
        ended = perf_counter()
        self._pace.note(ended - began, began - self._handed_over)
        self._handed_over = ended
        return batch

    def update_stats(self) -> list[int]:
        if self._threads is None:
            return []
        return self._threads.update_stats()

    def close(self) -> None:
        if self._threads is not None:
            self._threads.close()
