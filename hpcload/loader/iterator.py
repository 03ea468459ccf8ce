"""One pass over a loader."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Self

from hpcload.errors import HpcloadError
from hpcload.kernels.timer import now
from hpcload.loader.batches.builder import Work
from hpcload.loader.batches.collate import nbytes
from hpcload.loader.prefetch.gather_threads import GatherThreads
from hpcload.loader.prefetch.workers import Workers

if TYPE_CHECKING:
    from hpcload.loader.loader import Loader


class LoaderIterator:
    """Delivers an epoch's batches. No generator, so that it outlives an error or a time-out."""

    workers: Workers | GatherThreads | None = None
    _end = math.inf  # until the epoch is planned, which a user's order can fail

    def __init__(self, loader: Loader) -> None:
        self._loader, self._cursor = loader, (cursor := loader._cursor)
        self._found = cursor.begin()
        self._seed, self._number, self._restores = cursor.seed, cursor.epoch, cursor.restores
        self._position, self._delivered, self._steps = cursor.start, 0, loader._world._steps
        self._closed = self._finished = self._measured = False
        self._plan()

    def _plan(self) -> None:
        loader, seed, number = self._loader, self._seed, self._number
        self._stop_workers()
        self._batching, self._measured = loader._batching, False
        self._epoch = epoch = loader._planner.epoch(self._cursor, self._batching, self._position)
        builder, device, self._end = loader._builder, loader._device, epoch.end
        positions = range(self._position, epoch.end, epoch.stride)
        self._sends = device is not None
        if loader._stats.workers and (small := loader._small_copies()):
            self.workers = GatherThreads(small, epoch, positions, loader._prefetch, loader._stats)
        elif loader._stats.workers:
            self._sends = False

            # The threads must not refer to the pass, or dropping it would not stop them.
            def begin(position: int) -> Work:
                work = builder.begin(epoch, position, seed, number)
                return work._replace(finish=lambda: device.send(work.finish())) if device else work

            self.workers = Workers(begin, iter(positions), loader._prefetch, loader._stats)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        loader, cursor, position = self._loader, self._cursor, self._position
        if self._finished:
            raise StopIteration
        if self._closed or self._restores != cursor.restores:
            raise HpcloadError("The loader was closed or restored during this pass. Begin another.")
        if self._batching is not loader._batching and cursor.epoch == self._number:
            self._plan()
        epoch, stats, device = self._epoch, loader._stats, loader._device
        if position >= epoch.end:
            self._finished = True
            self._stop_workers()
            cursor.finish(self._number)
            raise StopIteration
        began = now()
        if self.workers is None:
            batch = loader._builder.build(epoch, position, self._seed, self._number)
            if not self._measured:
                stats.peak_buffer_bytes = max(stats.peak_buffer_bytes, nbytes(batch))
                self._measured = loader._even_batches
        else:
            batch = self.workers.next(loader._timeout)
        if device:
            batch = device.send(batch) if self._sends else batch
            device.receive(batch)
        reached = position + epoch.stride
        self._position = reached = reached if reached < epoch.end else epoch.end
        cursor.reach(self._number, position, reached, epoch.end)
        self._delivered += 1
        loader._latest = epoch, position, self._number
        stats.batches += 1
        stats.wait_seconds += loader._timer.deliver(loader, epoch.samples(position, reached), began)
        return batch

    def _stop_workers(self) -> None:
        if self.workers is not None:
            self.workers.close()
            self.workers = None

    def close(self) -> None:
        """Stop the threads, and refuse to go on."""
        self._closed = True
        self._stop_workers()

    def __del__(self) -> None:
        self._stop_workers()
        cursor = self._cursor
        mine = self._number, self._restores, self._position
        if mine != (cursor.epoch, cursor.restores, cursor.position):
            return
        if self._delivered == 1 and self._steps == self._loader._world._steps:
            cursor.before_peek = self._found
        elif self._position >= self._end:
            cursor.finish(self._number)
