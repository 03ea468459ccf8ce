"""Number a loader's passes, so that a rerun can tell the one that trains from the looks before.

Each `Position` owns an `Ordinals`. It numbers a pass at the first request for a batch, and a Run's
checkpoint stores the number of the pass at which to resume.
"""

from typing import Any

from hpcload.loader.position.feed import Feed
from hpcload.loader.position.passes import Pass


class _Count:
    """A count that starts again whenever some clock has moved on."""

    def __init__(self) -> None:
        self._clock = -1
        self._count = 0

    def at(self, clock: int) -> int:
        if clock != self._clock:
            return 0
        return self._count

    def add_one(self, clock: int) -> int:
        self._count = self.at(clock) + 1
        self._clock = clock
        return self._count


class Ordinals:
    """Passes count from the start of the job, or of the latest epoch of any loader's `epochs`."""

    def __init__(self) -> None:
        self.entry = 0  # the ordinal of the first pass that was trained on
        self.lead_in = 1  # of the latest one, among the passes since the step before it
        self._in_epoch = _Count()
        self._in_round = _Count()
        self._trained = _Count()

    def asked(self, feed: Feed[Any]) -> int:
        """Return how many passes have been asked for a batch."""
        return self._in_epoch.at(feed.epochs_begun)

    def number(self, walk: Pass, feed: Feed[Any]) -> None:
        """Count a pass at its first request."""
        walk.ordinal = self._in_epoch.add_one(feed.epochs_begun)
        walk.lead_in = self._in_round.add_one(feed.round)

    def note_trained(self, walk: Pass, feed: Feed[Any]) -> None:
        """Called at the first step on a pass."""
        if not walk.ordinal:  # it stands in for one of an earlier job
            return
        self.lead_in = walk.lead_in
        is_first = self._trained.add_one(feed.epochs_begun) == 1
        if is_first:
            self.entry = walk.ordinal
        else:  # the one that seemed the first may have been a look within this one
            self.entry = min(self.entry, walk.ordinal)

    def resume(self, entry: int, feed: Feed[Any]) -> None:
        """Called when a rerun has come past the pass that an earlier job has trained on."""
        if entry and self.asked(feed):
            self.entry = entry
            self._trained.add_one(feed.epochs_begun)

    def in_rerun(self, walk: Pass, feed: Feed[Any]) -> int:
        """Return which pass a rerun will find in the place of `walk`."""
        if self._trained.at(feed.epochs_begun):
            return self.entry
        return walk.ordinal
