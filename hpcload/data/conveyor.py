"""The threads of a pass whose batches are small, plain copies from this node's memory."""

import os
import threading
from typing import Any

from hpcload.data.collate import nbytes
from hpcload.data.epoch import Epoch
from hpcload.data.from_rows import FromRows
from hpcload.data.stats import LoaderStats
from hpcload.kernels.belt import Belt


class Conveyor:
    """Stands in for `Workers`. The consumer gathers too, so it never waits for a slow thread."""

    def __init__(
        self,
        builder: FromRows,
        epoch: Epoch,
        positions: range,
        prefetch: int,
        stats: LoaderStats,
    ) -> None:
        self._builder, self._epoch, self._positions, self._stats = builder, epoch, positions, stats
        self._belt = belt = Belt(builder.copies(), prefetch + 1, len(stats.workers))
        self._measured, self._admitted = False, prefetch
        for position in positions[:prefetch]:
            belt.admit(builder.slots(epoch, position))
        self._threads = [
            threading.Thread(target=belt.serve, args=(k,), name=f"hpcload-loader-{k}", daemon=True)
            for k in range(len(stats.workers))
        ]
        for thread, worker in zip(self._threads, stats.workers, strict=True):
            thread.start()
            if worker.cpu is not None and thread.native_id is not None:
                os.sched_setaffinity(thread.native_id, {worker.cpu})

    def next(self, timeout: float) -> Any:
        """Return the oldest batch. A copy cannot stall, so there is nothing to time out."""
        belt = self._belt
        if self._admitted < len(self._positions):
            belt.admit(self._builder.slots(self._epoch, self._positions[self._admitted]))
            self._admitted += 1
        batch = belt.take()
        if not self._measured:
            self._measured, stats = True, self._stats
            stats.peak_buffer_bytes = max(stats.peak_buffer_bytes, nbytes(batch) * (len(belt) + 1))
        return batch

    def settle(self) -> list[int]:
        """Bring the statistics up to date, and return the lengths of the queues."""
        tasks, busy_ns = self._belt.tasks, self._belt.busy_ns
        for worker, count, ns in zip(self._stats.workers, tasks, busy_ns, strict=False):
            worker.tasks += count
            worker.busy_seconds += ns / 1e9
        self._stats.batch_seconds += sum(busy_ns) / 1e9
        tasks[:] = busy_ns[:] = [0] * len(tasks)
        return [0] * len(self._threads) + [self._belt.unbegun()]

    def close(self) -> None:
        """Stop the threads."""
        self._belt.close()
        self.settle()
        for thread in self._threads:
            thread.join(1)
