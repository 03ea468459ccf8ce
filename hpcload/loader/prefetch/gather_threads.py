"""The threads of a pass whose batches are small, plain copies from this node's memory."""

import os
import threading
from typing import Any

from hpcload.kernels.gather_queue import GatherQueue
from hpcload.loader.batches.collate import nbytes
from hpcload.loader.batches.from_rows import FromRows
from hpcload.loader.order.epoch import Epoch
from hpcload.loader.stats import LoaderStats


class GatherThreads:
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
        self._queue = queue = GatherQueue(builder.copies(), prefetch + 1, len(stats.workers))
        self._measured, self._admitted = False, prefetch
        for position in positions[:prefetch]:
            queue.admit(builder.slots(epoch, position))
        self._threads = [
            threading.Thread(target=queue.serve, args=(k,), name=f"hpcload-loader-{k}", daemon=True)
            for k in range(len(stats.workers))
        ]
        for thread, worker in zip(self._threads, stats.workers, strict=True):
            thread.start()
            if worker.cpu is not None and thread.native_id is not None:
                os.sched_setaffinity(thread.native_id, {worker.cpu})

    def next(self, timeout: float) -> Any:
        """Return the oldest batch. A copy cannot stall, so there is nothing to time out."""
        queue = self._queue
        if self._admitted < len(self._positions):
            queue.admit(self._builder.slots(self._epoch, self._positions[self._admitted]))
            self._admitted += 1
        batch = queue.take()
        if not self._measured:
            self._measured, stats = True, self._stats
            stats.peak_buffer_bytes = max(stats.peak_buffer_bytes, nbytes(batch) * (len(queue) + 1))
        return batch

    def settle(self) -> list[int]:
        """Bring the statistics up to date, and return the lengths of the queues."""
        tasks, busy_ns = self._queue.tasks, self._queue.busy_ns
        for worker, count, ns in zip(self._stats.workers, tasks, busy_ns, strict=False):
            worker.tasks += count
            worker.busy_seconds += ns / 1e9
        self._stats.batch_seconds += sum(busy_ns) / 1e9
        tasks[:] = busy_ns[:] = [0] * len(tasks)
        return [0] * len(self._threads) + [self._queue.unbegun()]

    def close(self, patience: float = 1) -> None:
        """Stop the threads."""
        self._queue.close()
        self.settle()
        for thread in self._threads:
            thread.join(patience)
