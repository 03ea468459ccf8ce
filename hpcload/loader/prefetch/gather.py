"""Prefetch small, plain copies from this node's memory, on threads that never take the GIL."""

import os
import threading
from typing import Any

from hpcload.kernels.gather_queue import GatherQueue
from hpcload.loader.batches.collate import nbytes
from hpcload.loader.batches.from_rows import FromRows
from hpcload.loader.batches.maker import Maker
from hpcload.loader.prefetch.prefetcher import Prefetcher
from hpcload.loader.stats import LoaderStats

_JOIN_SECONDS = 1


class GatherThreads(Prefetcher):
    """The loop's thread gathers too while it waits. A copy cannot stall, so nothing times out."""

    def __init__(self, maker: Maker, positions: range, prefetch: int, stats: LoaderStats) -> None:
        assert isinstance(maker.builder, FromRows)
        self._maker = maker
        self._builder = maker.builder
        self._stats = stats
        self._knows_peak = False
        self._unfinished: Any = None  # a batch that is gathered, and whose `finish` has raised
        self._queue = GatherQueue(self._builder.copies(), prefetch + 1, len(stats.workers))
        for position in positions[:prefetch]:
            self._queue.admit(self._builder.slots(maker.epoch, position))
        self._positions = positions
        self._admitted = prefetch
        self._threads = [self._start_thread(worker) for worker in range(len(stats.workers))]

    def _start_thread(self, worker: int) -> threading.Thread:
        name = f"hpcload-loader-{worker}"
        thread = threading.Thread(target=self._queue.serve, args=(worker,), name=name, daemon=True)
        thread.start()
        cpu = self._stats.workers[worker].cpu
        if cpu is not None and thread.native_id is not None:
            os.sched_setaffinity(thread.native_id, {cpu})
        return thread

    def take(self, position: int) -> Any:
        maker = self._maker
        if self._unfinished is None:
            if self._admitted < len(self._positions):
                self._queue.admit(self._builder.slots(maker.epoch, self._positions[self._admitted]))
                self._admitted += 1
            self._unfinished = self._queue.take()
        batch = self._unfinished
        if not self._knows_peak:
            held = nbytes(batch) * (len(self._queue) + 1)
            self._stats.peak_buffer_bytes = max(self._stats.peak_buffer_bytes, held)
            self._knows_peak = True
        if maker.pads or maker.device:
            batch = maker.finish(batch, position)
        self._unfinished = None
        return batch

    def update_stats(self) -> list[int]:
        tasks = self._queue.tasks
        busy_ns = self._queue.busy_ns
        for k, worker in enumerate(self._stats.workers):
            worker.tasks += tasks[k]
            worker.busy_seconds += busy_ns[k] / 1e9
        self._stats.batch_seconds += sum(busy_ns) / 1e9
        tasks[:] = [0] * len(tasks)
        busy_ns[:] = [0] * len(busy_ns)
        return [0] * len(self._threads) + [self._queue.unbegun()]

    def close(self) -> None:
        self._queue.close()
        self.update_stats()
        for thread in self._threads:
            thread.join(_JOIN_SECONDS)
