"""Get the batches of one pass. The loader's iterator and the trainers' both build on this."""

from typing import Any

from hpcload.loader.assignment.epoch import Epoch
from hpcload.loader.batches.tolerant import Short
from hpcload.loader.ledger import Ledger
from hpcload.loader.pipeline import Pipeline
from hpcload.loader.position.passes import Pass
from hpcload.loader.prefetch.look_ahead import LookAhead
from hpcload.loader.prefetch.prefetcher import Prefetcher

AWAITED = "the loader"  # what the watchdog says that a rank is waiting for
_LONGEST_GAP = 32  # steps between two checks of whether the store has a use for a look-ahead


class Reader:
    """For the thread that iterates the pass. It moves no position.

    A subclass sets `_pass` and calls `_plan`. It moves the pass on after each `_batch`, and calls
    `_plan` again if the pass has jumped or the batch size has changed.
    """

    _pass: Pass

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._closes = pipeline.closes
        self._prefetcher: Prefetcher | None = None

    def _plan(self) -> None:
        """Plan the rest of the pass, and start prefetching it."""
        pipeline = self._pipeline
        walk = self._pass
        self._stop_prefetching()
        self._batching = pipeline.batching
        self._epoch = pipeline.plan(walk)
        self._batch_taken: Any = None  # the latest, until it has been delivered
        self._taken_at = -1  # its position
        self._look_ahead: LookAhead | None = None
        self._look_gap = 1  # steps
        self._look_at = 0  # the position at which to call `_advance_look_ahead` next
        self._advance_look_ahead()
        positions = range(walk.position, self._epoch.end, self._epoch.stride)
        maker = pipeline.maker(walk, self._epoch)
        self._prefetcher = pipeline.executor.start(maker, positions, self._batching)

    def _advance_look_ahead(self) -> None:
        walk = self._pass
        if self._look_ahead is None or self._look_ahead.is_closed:
            self._look_ahead = self._pipeline.look_ahead(walk, self._epoch)
        if self._look_ahead is not None:
            self._look_ahead.advance(walk)
            return
        # Local files may yet prove to be cold, so ask again, but less and less often.
        self._look_at = walk.position + self._look_gap * self._epoch.stride
        self._look_gap = min(2 * self._look_gap, _LONGEST_GAP)

    def _batch(self) -> Any:
        """Return the batch at the pass's position.

        It is kept until the subclass clears `_batch_taken`. So if an error stops the delivery, the
        next call returns the same batch, and not the prefetcher's next.
        """
        position = self._pass.position
        if position != self._taken_at:
            if position >= self._look_at:
                self._advance_look_ahead()
            assert self._prefetcher is not None
            self._batch_taken = self._prefetcher.take(position)
            self._taken_at = position
        return self._batch_taken

    def _agreed_batch(self, ledger: Ledger) -> tuple[Any, Epoch, float]:
        """Return the batch, its step without the bad samples, and when the wait began. Collective.

        An error on any rank raises on all, and the next call is for the same batch.
        """
        pipeline = self._pipeline
        ledger.check_thread()
        try:
            began = pipeline.timer.begin_wait(AWAITED)
            try:
                made = self._batch()
            finally:
                pipeline.timer.end_wait(AWAITED)
            if type(made) is Short:
                pipeline.check_reads()  # a file that has changed may look like a bad sample
        except Exception as error:
            ledger.fail(error)
        batch, epoch = ledger.settle(made, self._epoch, self._pass.position)
        return batch, epoch, began

    def _stop_prefetching(self) -> None:
        if self._prefetcher is not None:
            self._pipeline.executor.stop(self._prefetcher)
            self._prefetcher = None
