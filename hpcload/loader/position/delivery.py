"""A batch that a loader has handed over, and how much of it this rank has.

A loader's iterator or a `Sampler` makes a `Delivery` for each batch, and keeps it on the pass.
`Shares` reads it when a gradient or a logged value needs its default weight.
"""

from __future__ import annotations

from threading import get_ident
from typing import Any, Protocol

from numpy.typing import NDArray

from hpcload.steps import Share


class Cuts(Protocol):
    """What a delivery needs of an epoch, for the step that begins at `position`.

    `Epoch` implements it, and any thread may call it.
    """

    stride: int
    end: int

    def share(self, position: int) -> NDArray[Any]:
        """Return the samples that this rank takes."""

    def rows(self, position: int) -> int:
        """Return how many samples this rank takes."""

    def total(self, position: int) -> int:
        """Return how many samples all ranks take."""

    def count_micro_batches(self, position: int) -> int:
        """Return how many micro-batches all ranks take, or 0 if the loader makes none."""


class Delivery:
    """One is made for every batch, so its share is worked out only when that is asked for.

    `clock` is the feed's count of steps, at the delivery of the batch or its latest micro-batch.
    """

    __slots__ = ("_micro", "_whole", "clock", "cuts", "earlier", "offset", "thread")

    def __init__(self, cuts: Cuts, offset: int, clock: int) -> None:
        self.cuts = cuts
        self.offset = offset
        self.clock = clock
        self.thread = get_ident()
        self.earlier: Delivery | None = None  # if all its samples were bad, the last with rows
        self._whole: Share | None = None
        self._micro: Share | None = None

    def whole(self) -> Share:
        """Return the share of the batch."""
        if self._whole is None:
            cuts = self.cuts
            offset = self.offset
            # No count of deliveries, since one rank alone may have looked at a batch.
            serial = hash((self.clock, offset, cuts.stride, cuts.end))
            count = cuts.count_micro_batches(offset)
            self._whole = Share(serial, cuts.rows(offset), cuts.total(offset), None, count)
            if self.earlier is not None:
                self._whole = self._whole._replace(earlier=self.earlier.whole())
        return self._whole

    def share(self) -> Share:
        """Return the share of the micro-batch under way, or else of the batch."""
        return self._micro or self._whole or self.whole()

    def enter_micro_batch(self, number: int, rows: int, clock: int) -> None:
        """Note that a micro-batch is handed over."""
        whole = self.whole()
        serial = hash((whole.serial, number, clock))
        self._micro = Share(serial, rows, whole.total, number, whole.micro_batches)
        self.clock = clock

    def leave_micro_batches(self) -> None:
        """Note that the last micro-batch is done with."""
        self._micro = None
