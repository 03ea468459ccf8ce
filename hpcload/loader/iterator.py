"""The iterator of a loader: it delivers one pass's batches, and moves the saved position."""

from typing import Any, Self

from hpcload.errors import HpcloadError
from hpcload.loader.batches.collated import Collated
from hpcload.loader.batches.faults import with_retries
from hpcload.loader.pipeline import Pipeline
from hpcload.loader.position import randomness
from hpcload.loader.position.delivery import Delivery
from hpcload.loader.position.passes import Pass
from hpcload.loader.reader import AWAITED, Reader
from hpcload.streams.rank_streams import STREAMS


class LoaderIterator(Reader):
    """It is no generator, so that it can go on after an error or a time-out.

    `__next__` runs at every step, so it is written as one function with few calls.
    """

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
            self._stop_prefetching()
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
        self._batch_taken = None
        walk.delivery = Delivery(epoch, offset, feed.clock)
        position.delivery = walk.delivery
        if pipeline.ledger is not None and walk.moves:
            self._link(walk.delivery)
        pipeline.latest = (epoch, offset, walk.epoch)
        for listener in updates.on_indices:
            listener(epoch.share(offset))
        stats = pipeline.executor.stats
        stats.batches += 1
        samples = epoch.samples(offset, reached)
        stats.wait_seconds += pipeline.timer.deliver(position, samples, began)
        if has_peers:
            has_lost_samples = epoch is not self._epoch
            too_few_for_all = samples < feed.size * (pipeline.batching.micro or 1)
            randomness.after_delivery(position, walk, reached, has_lost_samples or too_few_for_all)
        return batch

    def _link(self, delivery: Delivery) -> None:
        """Link a batch whose samples were all bad to the last that had some.

        A step after it may still have accumulated gradients from that one.
        """
        if delivery.cuts.total(delivery.offset):
            self._pipeline.last_with_rows = delivery
        else:
            delivery.earlier = self._pipeline.last_with_rows

    def __del__(self) -> None:
        self._stop_prefetching()
        if hasattr(self, "_pass"):
            self._pass.abandoned = True
