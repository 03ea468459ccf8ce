"""Default weights for adds, and errors that one rank detects but all must raise.

Such errors wait for the next reduction, whose sync point shows that there is one.
"""

from hpcload.comm.channel import Channel, shared_by_all
from hpcload.errors import ArgumentError
from hpcload.steps import Share, Updates

MIXED = (
    "Two loaders feed this step, and a rank has other fractions of their batches, so no one weight "
    "fits. Add each loss by itself, and pass its rows as weight=."
)
UNSURE = (
    "The rows of this gradient are not known, and the batches are uneven: the program reads ahead "
    "of its steps, trains on a list or a cycle of batches, or has left a loader's loop. Pass the "
    "rows that the loss is the mean of, as in opt.backward(loss, weight=len(x)) or "
    "grads.add(arrays, weight=len(x)). To pass over a loader's first batches, use loader.skip(n)."
)
_LISTED = (
    "Several gradients with no weight were added for one batch, outside the loop over "
    "loader.micro_batches(batch), so their rows are not known. Add each within that loop, or pass "
    "its rows as weight=."
)
_PIECES = (
    "Gradients with no weight were added {fewest:,} times for one share of a batch, and {most:,} "
    "times for another, so they cannot each be the mean over a share. Pass the samples that each "
    "is the mean of as weight=."
)


class Review:
    """Collects one update's findings. It costs no message unless a rank has one.

    Before each reduction give the window a `stamp`, and afterwards call `settle`.
    """

    def __init__(self, channel: Channel, updates: Updates, what: str) -> None:
        self._channel = channel
        self._updates = updates
        self._what = what
        self._objection: Exception | None = None
        self._adds: dict[Share, int] = {}  # with no weight
        self._stamped: tuple[Exception | None, dict[Share, int]] = (None, {})
        self._has_report = False
        self._rows_ahead: set[int] = set()  # of shares that may be a later batch's
        updates.on_trainer()

    def object(self, error: Exception) -> None:
        """Have all ranks raise `error` at the coming update."""
        if self._objection is None:
            self._objection = error

    def default_weight(self) -> float:
        """Return the weight of an add that names none: the rows of the loader, or else 1."""
        share = self._updates.weighed_share()
        if share is None:
            return 1.0
        if share.mixed:
            self.object(ArgumentError(MIXED))
        if share.unsure:
            self.object(ArgumentError(UNSURE))
        self.note(share)
        if share.rows:
            count = self._adds.get(share, 0) + 1
            self._adds[share] = count
            if count > 1 and share.micro_batches and share.micro is None:
                self.object(ArgumentError(_LISTED))
        return float(share.rows)

    def note(self, share: Share | None) -> None:
        """Record that `share` weights an add. If the program reads ahead, all must be equal."""
        if share is not None and share.ahead:
            self._rows_ahead.add(share.rows)
            if len(self._rows_ahead) > 1:
                self.object(ArgumentError(UNSURE))

    def forget_adds(self) -> None:
        """Call this when the adds so far have been discarded."""
        self._adds = {}
        self._rows_ahead.clear()

    def stamp(self, common: tuple[float, ...] = ()) -> int:
        """Return a hash that differs between ranks if `common` does, or if one has a finding."""
        self._has_report = self._objection is not None or self._may_be_pieces()
        self._stamped = (self._objection, self._adds)
        self._objection = None
        self.forget_adds()
        if self._has_report:
            return hash((common, self._channel.rank + 1))
        return hash(common)

    def _may_be_pieces(self) -> bool:
        """Tell whether repeated adds, were they of single samples, would be weighted unequally."""
        adds = self._adds
        if len(adds) == sum(adds.values()):
            return False
        size = self._channel.size
        is_even = all(each.micro is None and each.rows * size == each.total for each in adds)
        return not is_even or len({each.rows for each in adds}) > 1

    def settle(self, stamps_agree: bool) -> bool:
        """Raise what any rank has found. Return whether the stamps were all equal. Collective."""
        if stamps_agree and not self._has_report:
            return True
        objection, adds = self._stamped
        mine = {(share.rows, count) for share, count in adds.items()}
        reports = self._channel.gather(self._what, (objection, mine))
        for error, _ in reports:
            if error is not None:
                raise shared_by_all(error)
        rows = {rows for _, each in reports for rows, _ in each}
        counts = {count for _, each in reports for _, count in each}
        if len(rows) > 1 and len(counts) > 1:
            text = _PIECES.format(fewest=min(counts), most=max(counts))
            raise shared_by_all(ArgumentError(text))
        return False
