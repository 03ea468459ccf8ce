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
        """Take the add that has just begun for the last. It does not wait."""

    def offer(self, k: int) -> bool:
        """Hear that array `k` has been put. Return false if its bucket had left already."""

    def discard(self) -> None:
        """Hear that the accumulator is about to be cleared, after `start`."""

    def prepare(self) -> None:
        """Hear that the sums are sealed, and that the sync point comes next. It may `start`."""

    def finish(self, spoilt: bool) -> float:
        """As `Transport.exchange`. If `spoilt`, some rank's sums changed after its `start`."""

    def abandon(self) -> None:
        """Wait for all buckets, and make no mean of them. Collective."""

    def close(self) -> None:
        """Stop any threads. No bucket is on its way. Collective."""
