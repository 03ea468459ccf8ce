"""When the batch last delivered may not be the one that the program trains on.

Nothing shows which batch a loss is of. With even shares that does not matter. With uneven ones a
share is marked `unsure`, so that a default weight is refused. No number depends on that mark.

The `Shares` of a world owns one `Doubts`, and asks it whenever a gradient has no explicit weight.
`Position.end` tells it of each pass that ends.
"""

from __future__ import annotations

import sys

from hpcload.loader.position.delivery import Delivery
from hpcload.loader.position.passes import Pass
from hpcload.steps import Share


def records_gradients() -> bool:
    """Tell whether the program is outside `torch.no_grad()`."""
    torch = sys.modules.get("torch")
    return torch is None or bool(torch.is_grad_enabled())


class Doubts:
    """Of one world, for the gradients that name no weight."""

    def __init__(self) -> None:
        self.size = 1
        self._left: Share | None = None  # for what the program may still hold of an ended pass
        self._cycled: Share | None = None  # the same, if it has trained on that pass
        self._next_step: int | None = None  # the clock of the first gradient since then

    def forget(self) -> None:
        """Called when the program has gone on to other data."""
        self._left = None
        self._cycled = None

    def judge(self, walk: Pass, share: Share, clock: int) -> Share:
        """Return the `share` of an open pass, with the doubts about it."""
        self.forget()
        if not walk.is_weighed:
            walk.is_weighed = True
            walk.is_read_ahead = _holds_earlier_batch(walk, clock)
            walk.is_looped_over = not walk.abandoned
        if walk.is_read_ahead:
            return self._of_any_batch(walk, share)
        if walk.is_looped_over and walk.abandoned:
            return share._replace(unsure=not self._is_even(share))
        return share

    def note_end(self, walk: Pass, may_be_kept: bool, thread: int) -> None:
        """Called when a pass has ended. `may_be_kept` says that it need not have been a look."""
        last = walk.delivery
        if last is None:
            return
        if walk.is_read_ahead:
            self._left = self._of_any_batch(walk, last.whole())
        elif last.thread != thread:
            self._left = self.equal_share(walk, last)
        elif walk.is_weighed or walk.followed:
            self._left = None
        elif may_be_kept:
            self._left = self.equal_share(walk, last)

    def note_possible_cycle(self, walk: Pass) -> None:
        """Called when a pass has ended outside `epochs`, as under `itertools.cycle`.

        One more step may be the program's own, as for a penalty.
        """
        if walk.is_weighed and walk.delivery is not None:
            share = self.equal_share(walk, walk.delivery)
            self._cycled = share if share.unsure else None
            self._next_step = None

    def equal_share(self, walk: Pass, last: Delivery) -> Share:
        """Return a share by which the ranks count equally, for any batch of a pass up to `last`."""
        share = self._of_any_batch(walk, last.whole())
        return Share(share.serial, 1, self.size, unsure=share.unsure)

    def after_end(self, clock: int) -> Share | None:
        """Return the share of a gradient that comes while no pass is open."""
        if self._next_step is None:
            self._next_step = clock
        if self._left is None and clock > self._next_step:
            return self._cycled
        return self._left

    def _of_any_batch(self, walk: Pass, share: Share) -> Share:
        """Return a share for a gradient that may be of any batch of the pass so far."""
        if share.micro is not None:  # its rows are those of the batch that the program passed
            return share
        first = share
        if walk.first is not None:
            first = walk.first.whole()
        walk.was_uneven |= not (self._is_even(first) and self._is_even(share))
        return share._replace(ahead=True, unsure=walk.was_uneven)

    def _is_even(self, share: Share) -> bool:
        return share.micro is not None or share.rows * self.size == share.total


def _holds_earlier_batch(walk: Pass, clock: int) -> bool:
    """Tell whether rows were delivered before the latest batch, with no gradient or step since."""
    first = walk.first
    if first is None or walk.runs_ahead:  # a DataLoader's lead is measured
        return False
    return first.clock == clock and first.whole().rows > 0
