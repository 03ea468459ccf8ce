"""The reproducible mode: sums of whole-number digits, which no order or grouping changes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.comm.shared import allocate_rows
from hpcload.comm.world import World, channel_of
from hpcload.errors import ArgumentError
from hpcload.gradients.layout import Layout
from hpcload.kernels.accumulate import accumulate
from hpcload.kernels.bins import MAX_TERMS, deposit

_ONE = np.ones(1)
_NO_OVERFLOW = 1e200  # as the weight of any float32


class Bins:
    """The sums of `length` elements, and room for their mean. Collective to make.

    The arrays named `all_` have a row for each rank of the node. The others are this rank's.
    """

    def __init__(self, world: World, what: str, length: int, dtype: np.dtype[Any]) -> None:
        channel = channel_of(world)
        depth = 2 if dtype.itemsize == 4 else 3
        self.all_levels = allocate_rows(channel, length, what)[:, :length]
        digits = allocate_rows(channel, 8 * depth * length, what).view(np.float64)
        self.all_digits = digits[:, : depth * length].reshape(len(digits), depth, length)
        means = allocate_rows(channel, length * dtype.itemsize, what).view(dtype)
        self.all_means = means[:, :length]
        self.levels = self.all_levels[world.local_rank]
        self.digits = self.all_digits[world.local_rank]
        self.mean = self.all_means[world.local_rank]


class BinnedAccumulator:
    """An `Accumulator` that sums the weights in the same way as the gradients. Collective to make.

    If it `defers`, a rank's first add is only copied, and turned into digits once a second comes
    or as it is reduced. Digits take four times the room, and many steps have just one add.
    """

    def __init__(self, world: World, what: str, layout: Layout, defers: bool) -> None:
        self._local = world.local_rank
        self._most_adds = MAX_TERMS // world.size
        self._defers = defers
        self.total = Bins(world, what, 1, np.dtype(np.float64))
        self.bins = {dtype: Bins(world, what, n, dtype) for dtype, n in layout.lengths.items()}
        spans = [(self.bins[dtype], slice(start, stop)) for dtype, start, stop in layout.slots]
        self._sums = [(bins.levels[span], bins.digits[:, span]) for bins, span in spans]
        self.results = [bins.mean[span] for bins, span in spans]
        self.all_lone = allocate_rows(channel_of(world), 8, what).view(np.float64)[:, 0]
        self.clear()

    def clear(self) -> None:
        self.not_finite: int | None = None
        self._adds = 0
        self._filled = [False] * len(self.results)
        self._lone = 0.0  # the weight of the add that `results` hold, if they hold one

    def begin(self, weight: float, total: float) -> None:
        if self._adds >= self._most_adds:
            raise ArgumentError(
                f"A reproducible step takes {self._most_adds:,} adds a rank at most."
            )
        deposit(self.total.levels, self.total.digits, _ONE, weight, self._adds == 0)
        if self._lone:
            for k, filled in enumerate(self._filled):
                if filled:
                    deposit(*self._sums[k], self.results[k], self._lone, True)
        self._lone = 0.0
        self._adds += 1
        self._weight = weight

    def put(self, k: int, values: NDArray[Any], scale: float = 1.0) -> None:
        weight = self._weight * scale
        if self._defers and self._adds == 1 and 0 < weight < _NO_OVERFLOW:
            self._lone = weight
            finite = accumulate(self.results[k], values, 0, 1)
        else:
            finite = deposit(*self._sums[k], values, weight, not self._filled[k])
        self._filled[k] = True
        if not finite and self.not_finite is None:
            self.not_finite = k

    put_stable = put

    def flush(self) -> None:
        """Do nothing, since `put` holds no array."""

    def seal(self, total: float) -> None:
        if not all(self._filled):
            for k, (levels, digits) in enumerate(self._sums):
                if not self._filled[k]:
                    levels[:] = 0
                    digits[:] = 0
                    self.results[k][:] = 0
        self.all_lone[self._local] = self._lone
        if not self._adds:
            self.total.levels[:] = 0
            self.total.digits[:] = 0
