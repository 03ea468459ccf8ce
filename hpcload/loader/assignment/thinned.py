"""One step of an epoch, without some of its samples."""

import numpy as np
from numpy.typing import NDArray

from hpcload.errors import ArgumentError
from hpcload.loader.assignment.epoch import Epoch, MicroBatch
from hpcload.store.schema import Indices


class Thinned(Epoch):
    """Stands in for `planned` at one step, of which this rank has only the rows that are `kept`.

    The others keep their draws and their micro-batches. All ranks together have lost `lost` rows.
    A share of no rows takes its shapes from the sample `example`.
    """

    def __init__(
        self, planned: Epoch, kept: NDArray[np.bool_], lost: int = 0, example: int | None = None
    ) -> None:
        self.stride = planned.stride
        self.end = planned.end
        self.grouped = planned.grouped
        self._planned = planned
        self._kept = kept
        self._lost = lost
        self._example = example

    def samples_of(self, draws: Indices) -> Indices:
        return self._planned.samples_of(draws)

    @property
    def largest_share(self) -> int:
        return self._planned.largest_share

    def draws(self, position: int) -> Indices:
        return self._planned.draws(position)[self._kept]

    def samples(self, start: int, stop: int) -> int:
        return self._planned.samples(start, stop) - self._lost

    def rows(self, position: int) -> int:
        return int(self._kept.sum())

    def total(self, position: int) -> int:
        return self._planned.total(position) - self._lost

    def count_micro_batches(self, position: int) -> int:
        return self._planned.count_micro_batches(position)

    def first_sample(self, position: int) -> int:
        if self._example is None:
            return self._planned.first_sample(position)
        return self._example

    def micro_batches(self, position: int, count: int) -> list[MicroBatch]:
        if count != self.rows(position):
            raise ArgumentError(
                f"micro_batches takes the batch just delivered, of {self.rows(position):,} rows, "
                f"not one of {count:,}."
            )
        gone = np.flatnonzero(~self._kept)
        pieces = []
        for piece in self._planned.micro_batches(position, len(self._kept)):
            if self._kept[piece.start : piece.stop].any():
                start = piece.start - int(gone.searchsorted(piece.start))
                stop = piece.stop - int(gone.searchsorted(piece.stop))
                pieces.append(piece._replace(start=start, stop=stop))
        return pieces
