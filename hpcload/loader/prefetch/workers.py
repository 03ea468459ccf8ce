"""Threads that make batches ahead of the step and hand them over in order.

Work is bounded when it is admitted. A worker that begins a batch cuts it into ranges of rows on
its own deque, from which idle workers steal.
"""

import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

from hpcload.errors import DeadlineError, HpcloadError
from hpcload.kernels.pool import Queues
from hpcload.kernels.shards import block
from hpcload.loader.batches.builder import Work
from hpcload.loader.batches.collate import nbytes
from hpcload.loader.batches.device import this_threads_gpu
from hpcload.loader.stats import LoaderStats

_RANGES_A_WORKER = 4
_RANGE_BITS = 16
_LOOK_EVERY = 0.1  # seconds between looks at whether the workers live


class _Job:
    work: Work

    def __init__(self, position: int) -> None:
        self.position, self.ranges, self.left = position, 1, 1
        self.errors: dict[int, BaseException] = {}
        self.batch: Any = None
        self.began = self.seconds = 0.0
        self.nbytes = 0
        self.done = threading.Event()


class Workers:
    """The threads of one pass. `begin` starts on the batch at a position.

    Until `run_ahead`, they make only the batch that is waited for.
    """

    def __init__(
        self,
        begin: Callable[[int], Work],
        positions: Iterator[int],
        prefetch: int,
        stats: LoaderStats,
    ) -> None:
        self._begin, self._positions, self._stats = begin, positions, stats
        self._count = count = len(stats.workers)
        self._queues = Queues(count, prefetch + _RANGES_A_WORKER * count)
        self._jobs: dict[int, _Job] = {}
        self._admitted: deque[int] = deque()
        self._numbers = itertools.count()
        self._lock, self._held = threading.Lock(), 0
        self._select_gpu = this_threads_gpu()
        self._death: BaseException | None = None
        self._threads = [
            threading.Thread(target=self._serve, args=(k,), name=f"hpcload-loader-{k}", daemon=True)
            for k in range(count)
        ]
        self._prefetch = prefetch
        self.is_ahead = False
        for thread in self._threads:
            thread.start()

    def run_ahead(self) -> None:
        """Keep `prefetch` batches ready from now on."""
        if not self.is_ahead:
            self.is_ahead = True
            for _ in range(self._prefetch - len(self._admitted)):
                self._admit()

    def positions(self) -> list[int]:
        """Return where the batches begin that the threads have been given, and not handed over."""
        return [self._jobs[number].position for number in self._admitted]

    def _admit(self) -> None:
        if (position := next(self._positions, None)) is not None:
            number = next(self._numbers)
            self._jobs[number] = _Job(position)
            self._admitted.append(number)
            self._queues.push(self._count, number << _RANGE_BITS)

    def _serve(self, worker: int) -> None:
        stats = self._stats.workers[worker]
        try:
            self._select_gpu()
            if stats.cpu is not None:
                os.sched_setaffinity(0, {stats.cpu})
            while taken := self._queues.take(worker):
                began = perf_counter()
                self._do(worker, taken[0], began)
                stats.tasks += 1
                stats.stolen += taken[1]
                stats.busy_seconds += perf_counter() - began
        except BaseException as error:
            self._death = error

    def _do(self, worker: int, task: int, began: float) -> None:
        job, part = self._jobs[task >> _RANGE_BITS], task & ((1 << _RANGE_BITS) - 1)
        try:
            if part == 0:
                job.began, job.work = began, self._begin(job.position)
                if job.work.divisible and self._count > 1:
                    # Each range costs some Python, and a batch that waits evens out the load too.
                    each = 1 if self._queues.backlog() else _RANGES_A_WORKER
                    job.left = job.ranges = max(min(job.work.rows, each * self._count), 1)
                for other in range(job.ranges - 1, 0, -1):
                    self._queues.push(worker, task + other)
            job.work.run(*block(job.work.rows, job.ranges, part))
        except Exception as error:
            job.errors[part] = error
        with self._lock:
            job.left -= 1
            if job.left:
                return
        try:
            if not job.errors:
                job.batch = job.work.finish()
                del job.work
                self._hold(job)
        except Exception as error:
            job.errors[0] = error
        job.done.set()

    def _hold(self, job: _Job) -> None:
        job.nbytes, job.seconds = nbytes(job.batch), perf_counter() - job.began
        with self._lock:
            self._held += job.nbytes
            self._stats.peak_buffer_bytes = max(self._stats.peak_buffer_bytes, self._held)

    def next(self, timeout: float) -> Any:
        """Return the oldest batch. After an error or a time-out it is still the oldest."""
        if not self._admitted:
            self._admit()
        job, deadline = self._jobs[self._admitted[0]], perf_counter() + timeout
        while not job.done.wait(min(_LOOK_EVERY, deadline - perf_counter())):
            if self._death is not None:
                raise HpcloadError(f"A loader thread died: {self._death!r}") from self._death
            if perf_counter() > deadline:
                raise DeadlineError(
                    f"The batch at position {job.position:,} of the epoch was not ready within "
                    f"{timeout:g} s. Nothing is skipped: ask again to wait longer."
                )
        if job.errors:
            raise job.errors[min(job.errors)]
        del self._jobs[self._admitted.popleft()]
        with self._lock:
            self._held -= job.nbytes
        self._stats.batch_seconds += job.seconds
        if self.is_ahead:
            self._admit()
        batch, job.batch = job.batch, None
        return batch

    def settle(self) -> list[int]:
        """Return the lengths of the queues. The statistics are always up to date."""
        return self._queues.lengths()

    def close(self, patience: float = 1) -> None:
        """Stop the threads. One that is stuck in the user's code ends when that returns."""
        self._queues.close()
        deadline = perf_counter() + patience
        if threading.current_thread() not in self._threads:  # the collector can run anywhere
            for thread in self._threads:
                thread.join(min(max(deadline - perf_counter(), 0), threading.TIMEOUT_MAX))
