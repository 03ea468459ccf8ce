"""A pass of a `Sampler`, which a DataLoader with workers asks ahead of the loop.

Such a DataLoader first asks for some batches to keep in flight, and then for one more whenever
the loop takes one, even past the end. So the loop has taken as many batches as were asked for,
less that *lead*, which is the DataLoader's prefetch depth. It is measured at the first two steps:
with 5 requests before the first and 6 before the second, a step takes 1 batch and the lead is 4.

`Sampler` makes one for each pass, and reports each request on the thread that iterates the
DataLoader.
"""

from __future__ import annotations

from typing import Any, SupportsIndex

from hpcload.loader.position.delivery import Delivery
from hpcload.loader.position.passes import TRANSITIONS, Event, Pass, Place


class Indices(list[int]):
    """A batch of indices that notes being sent to another process, as to a worker."""

    sent = False

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        self.sent = True
        return list, (list(self),)


class PrefetchedPass(Pass):
    """It is an ordinary pass unless its first batch has gone to a worker."""

    _first: Indices | None = None
    _requests = 0
    _clock = 0  # the feed's, at the latest request
    _at_steps: tuple[int, ...] = ()  # `_requests` at each of its first two steps
    _at_work = 0  # `_requests` when the loop began to work on its first batch, if before a step
    _in_hand: Delivery | None = None  # the batch that the loop has, and not the last requested
    lost_prefetched = False  # whether a restore has moved it while workers held its batches

    def jump(self, place: Place) -> None:
        self.lost_prefetched = self.runs_ahead
        super().jump(place)
        self._first = None
        self._start = place
        self._requests = 0
        self._at_steps = ()
        self._at_work = 0
        self._in_hand = None

    def note_request(self, batch: Indices | None, clock: int) -> None:
        """Count a request, which has got `batch`, or None past the end."""
        if not self._requests:
            self._first = batch
        self._clock = clock
        self._requests += 1

    def reopen(self, round_: int) -> bool:
        """Handle a request after StopIteration, and return whether the pass goes on.

        It does if the loop has stepped since, and so is still taking the prefetched batches.
        """
        if self.runs_ahead and round_ != self.round and not self.cut:
            self.state = TRANSITIONS[self.state][Event.DELIVER]
            return True
        self._requests += 1
        return False

    def note(self, event: Event) -> None:
        super().note(event)
        counts = self._at_steps
        if event is Event.STEP and len(counts) < 2 and self._requests not in (0, *counts):
            self._at_steps = (*counts, self._requests)

    @property
    def requested(self) -> int:
        """The offset that its requests have reached, counting those past the end."""
        return self._start.offset + self._requests * self.stride

    @property
    def runs_ahead(self) -> bool:
        at_first_step = self._at_steps[0] if self._at_steps else self._requests
        return self._first is not None and self._first.sent and at_first_step > 1

    @property
    def is_exact(self) -> bool:
        return not self.runs_ahead or len(self._at_steps) == 2

    def in_hand(self, asked: bool) -> Delivery | None:
        latest = self.delivery
        if latest is None or not self.runs_ahead:
            return super().in_hand(asked)
        if asked and not (self._at_work or self._at_steps):
            self._at_work = self._requests
        if self._at_work:
            taken = self._requests - self._at_work + 1
        elif self._at_steps:
            taken = self.place().batches - self._start.batches
        else:
            taken = 1
        offset = self._start.offset + (taken - 1) * self.stride
        if offset >= self.end:
            return None
        if self._in_hand is None or self._in_hand.offset != offset:
            self._in_hand = Delivery(latest.cuts, offset, self._clock)
            self._in_hand.thread = latest.thread
        return self._in_hand

    def place(self) -> Place:
        counts = self._at_steps
        if not (self.runs_ahead and counts):
            return super().place()
        # Until the second step, assume one batch a step. `is_exact` is false meanwhile.
        each_step = counts[1] - counts[0] if len(counts) == 2 else 1
        lead = max(counts[0] - each_step, 0)
        taken = self._requests - lead
        offset = min(self._start.offset + taken * self.stride, self.end)
        return Place(self.epoch, offset, None, self._start.batches + taken, offset >= self.end)
