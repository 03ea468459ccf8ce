"""The interface of a way to get a pass's batches, and the simplest: on the loop's own thread."""

import abc
from typing import Any

from hpcload.loader.batches.collate import nbytes
from hpcload.loader.batches.maker import Maker
from hpcload.loader.stats import LoaderStats


class Prefetcher(abc.ABC):
    """Hands over the finished batches of one planned pass. All kinds give the same batches.

    The thread that iterates the pass calls `take`, with the position of each step in turn.
    """

    @abc.abstractmethod
    def take(self, position: int) -> Any:
        """Return the next batch, which is that at `position`.

        It raises the error that making that batch has met, or DeadlineError after the loader's
        `timeout`. Then the batch is still the next, and may be asked for again.
        """

    def update_stats(self) -> list[int]:
        """Bring the loader's statistics up to date, and return the lengths of its queues if any."""
        return []

    def close(self) -> None:  # noqa: B027 - not all have threads
        """Stop its threads. Any thread may call it, since a finalizer can run anywhere."""


class Inline(Prefetcher):
    """Makes each batch when it is asked for."""

    def __init__(self, maker: Maker, stats: LoaderStats) -> None:
        self._maker = maker
        self._stats = stats
        self._knows_peak = False

    def take(self, position: int) -> Any:
        batch = self._maker.make(position)
        if not self._knows_peak:
            self._stats.peak_buffer_bytes = max(self._stats.peak_buffer_bytes, nbytes(batch))
            self._knows_peak = self._maker.builder.even
        return batch
