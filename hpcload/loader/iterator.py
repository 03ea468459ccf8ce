"""One pass over a loader."""

import math
from typing import Any, Self

from hpcload.errors import HpcloadError
from hpcload.generators import Snapshot, global_generators
from hpcload.loader.batches.collate import nbytes
from hpcload.loader.pipeline import Pipeline
from hpcload.loader.prefetch.gather_threads import GatherThreads
from hpcload.loader.prefetch.workers import Workers

AWAITED = "the loader"


class LoaderIterator:
    """Delivers an epoch's batches. No generator, so that it outlives an error or a time-out."""

    workers: Workers | GatherThreads | None = None

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._restores = pipeline, pipeline.cursor.restores
        self._pass = pipeline.cursor.begin(self)
        self._closed = self._finished = False
        self._plan()

    def _plan(self) -> None:
        pipeline = self._pipeline
        self._stop_workers()
        self._batching, self._measured = pipeline.batching, False
        self._epoch = pipeline.planner.epoch(self._pass, self._batching)
        self._pass.plan(self._epoch.end)
        self._watching = (
            pipeline.unjudged and pipeline.builder.runs_python and pipeline.stats.workers
        )
        if not self._watching:
            self.workers = pipeline.start(self._pass, self._epoch)

    def _first_batch(self) -> Any:
        """Start the threads while this one waits, so that any random draw is theirs."""
        pipeline, before = self._pipeline, Snapshot(global_generators())
        self._watching, self.workers = False, pipeline.start(self._pass, self._epoch)
        if self.workers is not None:
            batch = self.workers.next(pipeline.timeout)
            if not pipeline.judge(before.drawn()):
                return batch
            self.workers.close(math.inf)
            before.restore()
            self.workers, pipeline.stats.workers = None, []
        return self._batch()

    def _batch(self) -> Any:
        pipeline, walk, epoch = self._pipeline, self._pass, self._epoch
        if self.workers is None:
            batch = pipeline.builder.build(epoch, walk.position, walk.seed, walk.epoch)
            if not self._measured:
                stats, self._measured = pipeline.stats, pipeline.builder.even
                stats.peak_buffer_bytes = max(stats.peak_buffer_bytes, nbytes(batch))
        else:
            batch = self.workers.next(pipeline.timeout)
        if (pipeline.device or pipeline.pad) and type(self.workers) is not Workers:
            batch = pipeline.complete(batch, epoch, walk.position, walk.seed, walk.epoch)
        return batch

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        pipeline, walk = self._pipeline, self._pass
        if self._finished:
            raise StopIteration
        if self._closed or self._restores != pipeline.cursor.restores:
            raise HpcloadError("The loader was closed or restored during this pass. Begin another.")
        if self._batching is not pipeline.batching:
            self._plan()
        epoch, stats, position = self._epoch, pipeline.stats, walk.position
        if position >= epoch.end:
            self._finished = True
            self._stop_workers()
            walk.finish()
            raise StopIteration
        began = pipeline.timer.begin_wait(AWAITED)
        try:
            batch = self._first_batch() if self._watching else self._batch()
        finally:
            pipeline.timer.end_wait(AWAITED)
        if pipeline.device:
            pipeline.device.receive(batch)
        reached = position + epoch.stride
        walk.advance(reached := reached if reached < epoch.end else epoch.end, epoch.end)
        pipeline.latest = epoch, position, walk.epoch
        stats.batches += 1
        samples = epoch.samples(position, reached)
        stats.wait_seconds += pipeline.timer.deliver(pipeline.cursor, samples, began)
        return batch

    def _stop_workers(self) -> None:
        if self.workers is not None:
            self.workers.close()
            self.workers = None

    def close(self) -> None:
        """Stop the threads, and refuse to go on."""
        self._closed = True
        self._stop_workers()

    __del__ = _stop_workers
