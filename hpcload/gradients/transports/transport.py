"""What a window needs of the way between the ranks' sums."""

from typing import Protocol


class Transport(Protocol):
    """Turns the sums of the accumulator that it was made with into the mean of all ranks.

    Only its `Window` calls it, on the program's thread, after `Accumulator.seal` and the step's
    sync point.
    """

    def exchange(self) -> float:
        """Leave the clipped mean in the accumulator's `results`. Collective.

        Return its norm before clipping, with the same bits on all ranks. If that is not finite,
        the accumulator's `not_finite` is up to date.
        """


class EarlyTransport(Protocol):
    """Sends buckets while the backward pass still computes the others.

    Only its `Window` calls it, on the program's thread, but for `offer`, which follows
    `Accumulator.put` on the thread of that. Ranks may differ in whether they `start`. If any has,
    all end the step with `finish` or `abandon`, in place of `Transport.exchange`.
    """

    started: bool  # in this step, on this rank

    def start(self, total: float) -> None:
        """Treat the add that has just begun as the last. It does not wait."""

    def offer(self, k: int) -> bool:
        """Array `k` has been put. Return false if its bucket had been sent already."""

    def discard(self) -> None:
        """Called after `start`, if the accumulator is about to be cleared."""

    def prepare(self) -> None:
        """Called once the sums are sealed, just before the sync point. It may `start`."""

    def finish(self, stale: bool) -> float:
        """As `Transport.exchange`. If `stale`, some rank's sums changed after its `start`."""

    def abandon(self) -> None:
        """Wait for all buckets, and make no mean of them. Collective."""

    def close(self) -> None:
        """Stop any threads. No bucket is on its way. Collective."""
