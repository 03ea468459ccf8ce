"""One epoch's steps as one rank sees them. Each is a pure function of its position."""

import copy
import sys
from typing import NamedTuple

import numpy as np

from hpcload.loader.batching import Batching, divide_up
from hpcload.loader.orders.order import Order
from hpcload.store.schema import Indices

AT_ONCE = 16384  # indices to compute in one call: enough to pay for it, few enough to stay in cache
_STEP_OVERHEAD = 16  # what a step's array costs, in indices


class MicroBatch(NamedTuple):
    """Some rows of a rank's share."""

    start: int
    stop: int
    place: int  # of its first row in the epoch, whatever the rank count
    number: int  # among the micro-batches of the global batch


class Epoch:
    """The steps of an order from position `start` on. Each rank takes a contiguous share of each.

    Subclasses assign the samples of a step in other ways. None needs MPI, and any thread may call
    any method. A `position` is always that of a step's first sample. If the order consists of
    draws, `rows` is the length of the data, and otherwise it is 0.
    """

    def __init__(self, order: Order, batching: Batching, start: int, rows: int = 0) -> None:
        self._order = order
        self._batching = batching
        self._data_rows = rows
        self._length = len(order)
        self.stride = batching.total  # positions from one step to the next
        self.grouped = batching.micro is not None  # whether steps are cut into micro-batches
        left = max(self._length - start, 0)
        if batching.drop_last:
            left -= left % self.stride
        self.end = start + left
        self._cached: tuple[int, list[Indices]] = (0, [])  # a position, and the shares from there

    def detached(self) -> "Epoch":
        """Return the same steps with a cache of their own, for a thread that runs far ahead."""
        return copy.copy(self)  # the cache is replaced, and never changed in place

    def samples_of(self, draws: Indices) -> Indices:
        """Return the sample of each draw."""
        if self._data_rows:
            return draws % self._data_rows
        return draws

    def share(self, position: int) -> Indices:
        """Return this rank's samples of a step."""
        return self.samples_of(self.draws(position))

    @property
    def largest_share(self) -> int:
        """The most samples that any rank takes in a step."""
        unit = self._batching.micro or 1
        return divide_up(self.stride, unit * self._batching.size) * unit

    def draws(self, position: int) -> Indices:
        """Return this rank's draws of a step. The caller must not change them."""
        first, shares = self._cached
        step = (position - first) // self.stride
        if 0 <= step < len(shares):
            return shares[step]
        shares = self._compute_shares(position)
        self._cached = (position, shares)
        return shares[0]

    def _compute_shares(self, position: int) -> list[Indices]:
        """Return this rank's draws of a step, and of some steps of the same size after it."""
        mine = np.arange(*self._batching.share(self._step_size(position)))
        steps = self._steps_to_compute(position, len(mine) + _STEP_OVERHEAD)
        step_starts = position + self.stride * np.arange(steps)
        return list(self._order[step_starts[:, None] + mine])

    def _steps_to_compute(self, position: int, work_a_step: int) -> int:
        full_steps = (self._length - position) // self.stride
        return max(min(full_steps, AT_ONCE // work_a_step), 1)

    def _step_size(self, position: int) -> int:
        return min(self.stride, self._length - position)

    def samples(self, start: int, stop: int) -> int:
        """Return how many samples all ranks take between two positions."""
        return stop - start

    def rows(self, position: int) -> int:
        """Return how many samples this rank takes in a step."""
        first, last = self._batching.share(min(self.stride, self._length - position))
        return last - first

    def total(self, position: int) -> int:
        """Return how many samples all ranks take in a step."""
        return self.samples(position, min(position + self.stride, self._length))

    def count_micro_batches(self, position: int) -> int:
        """Return how many micro-batches all ranks take in a step, or 0 if it is not `grouped`."""
        micro = self._batching.micro
        if micro is None:
            return 0
        return divide_up(self.total(position), micro)

    def first_sample(self, position: int) -> int:
        """Return a sample of a step, from which a rank with no rows learns their shape."""
        draws = self._order[np.array([position])]
        return int(self.samples_of(draws)[0])

    def micro_batches(self, position: int, count: int) -> list[MicroBatch]:
        """Cut this rank's share of a step, which has `count` rows."""
        size = self._batching.micro or sys.maxsize
        place = self._first_place(position)
        first_number = self._first_number(position, size)
        return [
            MicroBatch(start, start + size, place + start, number)
            for number, start in enumerate(range(0, count, size), first_number)
        ]

    def _first_number(self, position: int, size: int) -> int:
        """Return how many micro-batches of `size` the lower ranks take in a step."""
        return (self._first_place(position) - position) // size

    def _first_place(self, position: int) -> int:
        """Return the place in the epoch of this rank's first row of a step."""
        first, _ = self._batching.share(self._step_size(position))
        return position + first
