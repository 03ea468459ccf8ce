"""Prefetch on worker threads that steal work from each other.

The loop's thread admits at most `prefetch` batches at a time. The worker that begins a batch cuts
it into ranges of rows and pushes those on its own deque, from which idle workers steal. Whoever
completes the last range finishes the batch.
"""

import itertools
import os
import threading
from collections import deque
from time import perf_counter
from typing import Any

from hpcload.errors import DeadlineError, HpcloadError
from hpcload.kernels.pool import Queues
from hpcload.kernels.shards import block
from hpcload.loader.batches.builder import Work
from hpcload.loader.batches.collate import nbytes
from hpcload.loader.batches.device import this_threads_gpu
from hpcload.loader.batches.maker import Maker
from hpcload.loader.prefetch.prefetcher import Prefetcher
from hpcload.loader.stats import LoaderStats

_RANGES_A_WORKER = 4
_RANGES_A_BATCH = 1 << 16  # at most. A task is a batch's number times this, plus a range's number
_POLL_SECONDS = 0.1  # between checks that the workers are alive


class _Pending:
    """A batch that has been admitted and not yet handed over."""

    work: Work

    def __init__(self, position: int) -> None:
        self.position = position
        self.ranges = 1
        self.ranges_left = 1
        self.errors: dict[int, BaseException] = {}  # by range
        self.batch: Any = None
        self.began = 0.0
        self.seconds = 0.0
        self.nbytes = 0
        self.done = threading.Event()


class WorkerThreads(Prefetcher):
    """One thread for each entry of `stats.workers`.

    Until `run_ahead` is called, they make only the batch that the loop is waiting for.
    """

    def __init__(
        self, maker: Maker, positions: range, prefetch: int, timeout: float, stats: LoaderStats
    ) -> None:
        self.is_ahead = False
        self._maker = maker
        self._positions = iter(positions)  # those not yet admitted
        self._prefetch = prefetch
        self._timeout = timeout
        self._stats = stats
        self._workers = len(stats.workers)
        self._batch_numbers = itertools.count()
        self._admitted: deque[int] = deque()  # batch numbers, the oldest first
        self._lock = threading.Lock()  # guards `_held_bytes` and each batch's `ranges_left`
        self._held_bytes = 0
        self._select_gpu = this_threads_gpu()
        self._crash: BaseException | None = None  # of a worker itself, and not of a batch
        self._has_failed = False
        self._threads: list[threading.Thread] = []
        self._start()

    # The loop's thread

    def _start(self) -> None:
        # These are made anew, since a thread from before a failure may still be in the user's code.
        self._queues = Queues(self._workers, self._prefetch + _RANGES_A_WORKER * self._workers)
        self._pending: dict[int, _Pending] = {}
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        for worker in range(self._workers):
            thread = threading.Thread(
                target=self._serve,
                args=(worker, self._queues, self._pending),
                name=f"hpcload-loader-{worker}",
                daemon=True,
            )
            thread.start()
            self._threads.append(thread)

    def run_ahead(self) -> None:
        """Keep `prefetch` batches ready from now on."""
        if not self.is_ahead:
            self.is_ahead = True
            for _ in range(self._prefetch - len(self._admitted)):
                self._admit_next()

    def admitted_positions(self) -> list[int]:
        """Return the positions of the batches that the threads may have begun."""
        return [self._pending[number].position for number in self._admitted]

    def _admit_next(self) -> None:
        position = next(self._positions, None)
        if position is not None:
            self._admit(position)

    def _admit(self, position: int) -> None:
        number = next(self._batch_numbers)
        self._pending[number] = _Pending(position)
        self._admitted.append(number)
        self._queues.push(self._workers, number * _RANGES_A_BATCH)

    def take(self, position: int) -> Any:
        if self._has_failed:
            self._restart()
        if not self._admitted:
            self._admit_next()
        pending = self._pending[self._admitted[0]]
        if not pending.done.is_set():
            self._wait_for(pending)
        if pending.errors:
            raise self._fail(pending)
        del self._pending[self._admitted.popleft()]
        with self._lock:
            self._held_bytes -= pending.nbytes
        self._stats.batch_seconds += pending.seconds
        if self.is_ahead:
            self._admit_next()
        batch = pending.batch
        pending.batch = None  # a worker may still refer to `pending`, and buffers are recycled
        return batch

    def _wait_for(self, pending: _Pending) -> None:
        deadline = perf_counter() + self._timeout
        while not pending.done.wait(min(_POLL_SECONDS, deadline - perf_counter())):
            if self._crash is not None:
                raise HpcloadError(f"A loader thread died: {self._crash!r}") from self._crash
            if perf_counter() > deadline:
                raise DeadlineError(
                    f"The batch at position {pending.position:,} of the epoch was not ready within "
                    f"{self._timeout:g} s. Nothing is skipped: ask again to wait longer."
                )

    def _fail(self, pending: _Pending) -> BaseException:
        """Stop the threads, since the pass may never be asked again. Return the first error."""
        self._has_failed = True
        self.close()
        error = pending.errors[min(pending.errors)]
        pending.errors.clear()  # its traceback would keep the pass alive
        return error

    def _restart(self) -> None:
        """Make all admitted batches again: whatever failed the first may have failed the others."""
        positions = self.admitted_positions()
        self._has_failed = False
        self._admitted.clear()
        self._held_bytes = 0
        self._start()
        for position in positions:
            self._admit(position)

    def update_stats(self) -> list[int]:
        return self._queues.lengths()

    def close(self, patience: float = 1) -> None:
        """Wait `patience` seconds at most. A thread in the user's code ends when that returns."""
        self._queues.close()
        if threading.current_thread() in self._threads:
            return
        deadline = perf_counter() + patience
        for thread in self._threads:
            seconds_left = max(deadline - perf_counter(), 0)
            thread.join(min(seconds_left, threading.TIMEOUT_MAX))

    # The workers

    def _serve(self, worker: int, queues: Queues, batches: dict[int, _Pending]) -> None:
        stats = self._stats.workers[worker]
        try:
            self._select_gpu()
            if stats.cpu is not None:
                os.sched_setaffinity(0, {stats.cpu})
            while True:
                taken = queues.take(worker)
                if taken is None:
                    return
                task, was_stolen = taken
                began = perf_counter()
                self._run_task(worker, queues, batches[task // _RANGES_A_BATCH], task)
                stats.tasks += 1
                stats.stolen += was_stolen
                stats.busy_seconds += perf_counter() - began
        except BaseException as error:
            self._crash = error

    def _run_task(self, worker: int, queues: Queues, pending: _Pending, task: int) -> None:
        range_number = task % _RANGES_A_BATCH
        try:
            if range_number == 0:
                self._begin(worker, queues, pending, task)
            start, stop = block(pending.work.rows, pending.ranges, range_number)
            pending.work.run(start, stop)
        except Exception as error:
            pending.errors[range_number] = error
        with self._lock:
            pending.ranges_left -= 1
            is_last = pending.ranges_left == 0
        if is_last:
            if not pending.errors:
                self._finish(pending)
            pending.done.set()

    def _begin(self, worker: int, queues: Queues, pending: _Pending, task: int) -> None:
        """Begin a batch, and offer all its ranges but the first to the other workers."""
        pending.began = perf_counter()
        pending.work = self._maker.begin(pending.position)
        if not pending.work.divisible or self._workers == 1:
            return
        ranges = self._workers
        if not queues.backlog():  # or else waiting batches even out the load, with less overhead
            ranges *= _RANGES_A_WORKER
        pending.ranges = max(min(pending.work.rows, ranges), 1)
        pending.ranges_left = pending.ranges
        for range_number in range(pending.ranges - 1, 0, -1):
            queues.push(worker, task + range_number)

    def _finish(self, pending: _Pending) -> None:
        try:
            pending.batch = pending.work.finish()
            del pending.work
            pending.nbytes = nbytes(pending.batch)
        except Exception as error:
            pending.errors[0] = error
            return
        pending.seconds = perf_counter() - pending.began
        with self._lock:
            self._held_bytes += pending.nbytes
            self._stats.peak_buffer_bytes = max(self._stats.peak_buffer_bytes, self._held_bytes)
