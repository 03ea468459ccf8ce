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
        self._count = len(stats.workers)
        self._admitted: deque[int] = deque()
        self._numbers = itertools.count()
        self._lock, self._held = threading.Lock(), 0
        self._select_gpu = this_threads_gpu()
        self._death: BaseException | None = None
        self._threads: list[threading.Thread] = []
        self._prefetch = prefetch
        self.is_ahead = False
        self._has_failed = False
        self._start()

    def _start(self) -> None:
        # New ones, since a thread from before a failure may still be in the user's code.
        self._queues = Queues(self._count, self._prefetch + _RANGES_A_WORKER * self._count)
        self._jobs: dict[int, _Job] = {}
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        for k in range(self._count):
            given = k, self._queues, self._jobs
            name = f"hpcload-loader-{k}"
            thread = threading.Thread(target=self._serve, args=given, name=name, daemon=True)
            thread.start()
            self._threads.append(thread)

    def _fail(self, job: _Job) -> BaseException:
        """End the threads, since the pass may never be asked again. Return the batch's error."""
        self._has_failed = True
        self.close()
        error = job.errors[min(job.errors)]
        job.errors.clear()  # its traceback would keep the pass alive
        return error

    def _start_again(self) -> None:
        """Make all admitted batches anew: what failed the first may have failed the others."""
        positions = self.positions()
        self._has_failed = False
        self._admitted.clear()
        self._held = 0
        self._start()
        for position in positions:
            self._push(position)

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
            self._push(position)

    def _push(self, position: int) -> None:
        number = next(self._numbers)
        self._jobs[number] = _Job(position)
        self._admitted.append(number)
        self._queues.push(self._count, number << _RANGE_BITS)

    def _serve(self, worker: int, queues: Queues, jobs: dict[int, _Job]) -> None:
        stats = self._stats.workers[worker]
        try:
            self._select_gpu()
            if stats.cpu is not None:
                os.sched_setaffinity(0, {stats.cpu})
            while taken := queues.take(worker):
                began = perf_counter()
                self._do(worker, queues, jobs[taken[0] >> _RANGE_BITS], taken[0], began)
                stats.tasks += 1
                stats.stolen += taken[1]
                stats.busy_seconds += perf_counter() - began
        except BaseException as error:
            self._death = error

    def _do(self, worker: int, queues: Queues, job: _Job, task: int, began: float) -> None:
        part = task & ((1 << _RANGE_BITS) - 1)
        try:
            if part == 0:
                job.began, job.work = began, self._begin(job.position)
                if job.work.divisible and self._count > 1:
                    # Each range costs some Python, and a batch that waits evens out the load too.
                    each = 1 if queues.backlog() else _RANGES_A_WORKER
                    job.left = job.ranges = max(min(job.work.rows, each * self._count), 1)
                for other in range(job.ranges - 1, 0, -1):
                    queues.push(worker, task + other)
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
        """Return the oldest batch. After a time-out it is still the oldest.

        So it is after an error, and the next call makes it again.
        """
        if self._has_failed:
            self._start_again()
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
            raise self._fail(job)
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
