"""One pass over a loader."""

from typing import Any, Self

from hpcload.errors import HpcloadError
from hpcload.loader.batches.collate import nbytes
from hpcload.loader.batches.collated import Collated
from hpcload.loader.batches.faults import with_retries
from hpcload.loader.batches.tolerant import Short
from hpcload.loader.ledger import Ledger
from hpcload.loader.order.epoch import Epoch
from hpcload.loader.pipeline import Pipeline, Threads
from hpcload.loader.position import randomness
from hpcload.loader.position.delivery import Delivery
from hpcload.loader.position.passes import Pass
from hpcload.loader.prefetch.gather_threads import GatherThreads
from hpcload.loader.prefetch.look_ahead import LookAhead
from hpcload.streams.rank_streams import STREAMS

AWAITED = "the loader"
_RETRY_STEPS = 32  # at most, between two looks at whether the data has become worth expecting


class Reader:
    """Makes the batches of a pass, inline or on threads. It moves no position."""

    workers: Threads | None = None
    _pass: Pass

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._closes = pipeline.closes

    def _plan(self) -> None:
        pipeline = self._pipeline
        self._stop_workers()
        self._batching = pipeline.batching
        self._measured = False
        self._held: list[Any] = []  # a batch that is made, until all ranks have theirs
        self._epoch = pipeline.plan(self._pass)
        self._look: LookAhead | None = None
        self._look_gap = 1  # steps
        self._look_at = 0  # the position of the next look
        self._look_ahead()
        self.workers = pipeline.start(self._pass, self._epoch)

    def _look_ahead(self) -> None:
        walk = self._pass
        if self._look is None or self._look.is_closed:
            self._look = self._pipeline.look_ahead(walk, self._epoch)
        if self._look is not None:
            self._look.advance(walk)
            return
        self._look_at = walk.position + self._look_gap * self._epoch.stride
        self._look_gap = min(2 * self._look_gap, _RETRY_STEPS)

    def _batch(self) -> Any:
        pipeline, walk, epoch = self._pipeline, self._pass, self._epoch
        if walk.position >= self._look_at:
            self._look_ahead()
        if self.workers is None:
            batch = pipeline.builder.build(epoch, walk.position, walk.seed, walk.epoch)
            if not self._measured:
                stats, self._measured = pipeline.stats, pipeline.builder.even
                stats.peak_buffer_bytes = max(stats.peak_buffer_bytes, nbytes(batch))
        else:
            batch = self.workers.next(pipeline.timeout)
        if (pipeline.device or pipeline.pad) and isinstance(self.workers, GatherThreads | None):
            batch = pipeline.complete(batch, epoch, walk.position, walk.seed, walk.epoch)
        return batch

    def _agreed_batch(self, ledger: Ledger) -> tuple[Any, Epoch, float]:
        """Return the batch, its step without the bad samples, and when the wait began. Collective.

        An error on any rank raises on all, and the next call is for the same batch.
        """
        pipeline = self._pipeline
        ledger.check_thread()
        try:
            began = pipeline.timer.begin_wait(AWAITED)
            try:
                self._held = self._held or [self._batch()]
            finally:
                pipeline.timer.end_wait(AWAITED)
            if type(self._held[0]) is Short:
                pipeline.check_reads()  # a file that has changed may look like a bad sample
        except Exception as error:
            ledger.fail(error)
        batch, epoch = ledger.settle(self._held[0], self._epoch, self._pass.position)
        self._held = []
        return batch, epoch, began

    def _stop_workers(self) -> None:
        if self.workers is not None:
            self._pipeline.stop(self.workers)
            self.workers = None


class LoaderIterator(Reader):
    """Delivers an epoch's batches. No generator, so that it outlives an error or a time-out."""

    def __init__(self, pipeline: Pipeline, in_steps: bool = False) -> None:
        super().__init__(pipeline)
        self._finished = False
        self._pass = pipeline.position.begin(Pass, in_steps)
        if randomness.applies(pipeline.position):
            randomness.begin_pass(pipeline.position, self._pass)
            self._plan()
            STREAMS.go_on()
        else:
            self._plan()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        pipeline = self._pipeline
        position = pipeline.position
        walk = self._pass
        if self._finished:
            raise StopIteration
        if self._closes != pipeline.closes:
            raise HpcloadError("The loader was closed or restored during this pass. Begin another.")
        feed = position.feed
        updates = feed.updates
        if updates.listeners:
            updates.before_delivery()
        has_peers = randomness.applies(position)
        if has_peers:
            STREAMS.before_request(walk.token)
        if self._batching is not pipeline.batching:
            self._plan()
        position.request(walk)
        if not walk.cut and (not walk.planned or self._batching is not pipeline.batching):
            self._plan()
        epoch = self._epoch
        offset = walk.position
        if offset >= epoch.end or walk.cut:
            pipeline.check_reads()
            self._finished = True
            self._stop_workers()
            position.end(walk)
            if has_peers:
                randomness.after_end(position, walk)
            raise StopIteration
        if pipeline.ledger is None:
            began = pipeline.timer.begin_wait(AWAITED)
            try:
                batch = with_retries(self._batch)
            finally:
                pipeline.timer.end_wait(AWAITED)
        else:
            batch, epoch, began = self._agreed_batch(pipeline.ledger)
            walk.was_uneven |= epoch is not self._epoch
        if pipeline.device:
            pipeline.device.receive(batch)
        if type(batch) is Collated:
            batch, pipeline.pieces = pipeline.unwrap(batch)
        reached = offset + epoch.stride
        if reached > epoch.end:
            reached = epoch.end
        position.deliver(walk, reached)
        walk.delivery = position.delivery = Delivery(epoch, offset, feed.clock)
        if pipeline.ledger is not None and walk.moves:
            self._link(walk.delivery)
        pipeline.latest = epoch, offset, walk.epoch
        for listener in updates.on_indices:
            listener(epoch.share(offset))
        stats = pipeline.stats
        stats.batches += 1
        samples = epoch.samples(offset, reached)
        stats.wait_seconds += pipeline.timer.deliver(position, samples, began)
        if has_peers:
            sparse = samples < feed.size * (pipeline.batching.micro or 1)
            sparse |= epoch is not self._epoch
            randomness.after_delivery(position, walk, reached, sparse)
        return batch

    def _link(self, delivery: Delivery) -> None:
        """A step after a batch with no good sample may still have gradients of earlier ones."""
        if delivery.cuts.total(delivery.offset):
            self._pipeline.last_with_rows = delivery
        else:
            delivery.earlier = self._pipeline.last_with_rows

    def __del__(self) -> None:
        self._stop_workers()
        if hasattr(self, "_pass"):
            self._pass.abandoned = True
