"""One pass over a loader for a trainer, which may fetch as far ahead as it likes.

`Batches.train` and `Batches.evaluate` make it, and the trainer iterates it on the thread of its
loop, on every rank.
"""

import contextlib
from collections import deque
from dataclasses import dataclass
from typing import Any, Self

from hpcload.errors import HpcloadError
from hpcload.loader.assignment.epoch import Epoch
from hpcload.loader.batches.collated import Collated, Pieces
from hpcload.loader.batches.faults import with_retries
from hpcload.loader.pipeline import Pipeline
from hpcload.loader.position.passes import Pass, Place
from hpcload.loader.reader import AWAITED, Reader
from hpcload.probe.draws.draws import DRAWS
from hpcload.probe.probe import PROBE


@dataclass(slots=True)
class Step:
    """This rank's part of a global batch."""

    batch: Any  # never empty: with no rows it is a filler, of one real sample
    rows: int  # this rank's, which is 0 for a filler
    total: int  # all ranks', which is 0 if all samples were bad
    after: Place
    epoch: Epoch
    offset: int
    pieces: Pieces | None


def _aside() -> contextlib.AbstractContextManager[object]:
    """Keep the loader's own draws from `hpcload verify`, since no rank count changes them."""
    return contextlib.nullcontext() if PROBE is None else DRAWS.aside()


class Steps(Reader):
    """Yields the steps from `start` to the end of its epoch. Collective to make with a sampler.

    It moves no position. `trains` is False for a pass that must leave a user's sampler as it is.
    """

    def __init__(self, pipeline: Pipeline, start: Place, trains: bool) -> None:
        super().__init__(pipeline)
        self._pass = Pass(pipeline.position.seed, start, trains)
        self._offsets = range(0)
        if not start.at_end:
            with _aside():
                self._plan()
            self._offsets = range(start.offset, self._epoch.end, self._epoch.stride)
        self._taken = 0
        self._ahead: deque[Step] = deque()  # read for `totals`, and not yet taken
        self._totals: dict[int, int] = {}  # by offset, of the steps that have lost samples

    def __len__(self) -> int:
        """Count all its steps, whether or not they have been fetched."""
        return len(self._offsets)

    def totals(self, first: int, count: int) -> list[int]:
        """Return the sizes of up to `count` global batches, from its step `first`.

        Only reading a batch shows its bad samples, so with `skip_bad` this is collective.
        """
        offsets = self._offsets[first : first + count]
        if self._pipeline.ledger is not None:
            while self._taken + len(self._ahead) < first + len(offsets):
                self._ahead.append(self._fetch())
        return [self._totals.get(offset, self._epoch.total(offset)) for offset in offsets]

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Step:
        pipeline = self._pipeline
        if self._taken == len(self._offsets):
            self.close()
            pipeline.check_reads()
            raise StopIteration
        step = self._ahead.popleft() if self._ahead else self._fetch()
        self._taken += 1
        return step

    def _fetch(self) -> Step:
        pipeline = self._pipeline
        if self._closes != pipeline.closes or self._batching is not pipeline.batching:
            raise HpcloadError(
                "The loader was closed, restored or resized while a trainer was in a pass over it. "
                "Do that between two calls of the trainer."
            )
        with _aside():
            if pipeline.ledger is None:
                epoch = self._epoch
                began = pipeline.timer.begin_wait(AWAITED)
                try:
                    step = self._step(with_retries(self._batch), epoch)
                finally:
                    pipeline.timer.end_wait(AWAITED)
            else:
                batch, epoch, began = self._agreed_batch(pipeline.ledger)
                step = self._step(batch, epoch)
        if epoch is not self._epoch:
            self._totals[step.offset] = step.total
        stats = pipeline.executor.stats
        stats.batches += 1
        stats.wait_seconds += pipeline.timer.deliver(pipeline.position, step.total, began)
        return step

    def _step(self, batch: Any, epoch: Epoch) -> Step:
        pipeline = self._pipeline
        walk = self._pass
        offset = walk.position
        rows = epoch.rows(offset)
        if not rows:
            batch = pipeline.maker(walk, epoch).filler(offset)
        if pipeline.device:
            pipeline.device.receive(batch)
        pieces = None
        if type(batch) is Collated:
            batch, pieces = pipeline.unwrap(batch)
        walk.position = min(offset + epoch.stride, epoch.end)
        walk.batches += 1
        self._batch_taken = None
        return Step(batch, rows, epoch.total(offset), walk.place(), epoch, offset, pieces)

    def close(self) -> None:
        """Stop its threads. It yields no more."""
        self._taken = len(self._offsets)
        self._ahead.clear()
        self._stop_prefetching()

    def __del__(self) -> None:
        self._stop_prefetching()
