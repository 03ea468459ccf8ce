"""The base of epochs in which a rank's share depends on the whole global batch."""

import abc
import copy
from collections.abc import Iterator, Sequence

import numpy as np

from hpcload.loader.assignment.epoch import AT_ONCE, Epoch
from hpcload.loader.assignment.node_plans import Node, Plans
from hpcload.loader.batching import Batching
from hpcload.loader.orders.order import Order
from hpcload.store.schema import Indices, cuts

_SPARE_ROWS = 16  # in a plan, since small shares by cost vary the most
_LARGER_PIECES = 16  # times, for draws: a mixture makes one call for each source and piece


class AssignedEpoch(Epoch, abc.ABC):
    """Assigning a step is work for all its samples, so the ranks of a `node` share that work.

    A rank's *plan* for a step is an array of integers, whose layout is up to the subclass.
    """

    _WORDS = 1  # to allow in a plan, for each row of the largest even share

    def __init__(
        self, order: Order, batching: Batching, start: int, rows: int, node: Node | None
    ) -> None:
        super().__init__(order, batching, start, rows)
        if node is None:
            node = Node.of_one(batching.rank)
        positions = range(start, self.end, self.stride)
        words = self._WORDS * (self.largest_share + _SPARE_ROWS)
        name = f"{self.stride} {batching.micro}"
        self._plans = Plans(node, batching.rank, positions, words, name)

    def detached(self) -> Epoch:
        other = copy.copy(self)
        other._plans = self._plans.alone()  # noqa: SLF001 - of this class
        return other

    @abc.abstractmethod
    def _assign(self, position: int, ranks: Sequence[int]) -> list[Indices]:
        """Return a step's plan for each of some ranks of this node. Any thread may call it."""

    def rows(self, position: int) -> int:
        return len(self.draws(position))

    def _plan(self, position: int) -> Indices:
        plan = self._plans.get(position, self._assign)
        self._plans.work_ahead(position, self._assign)
        return plan

    def _pieces(self, position: int) -> Iterator[Indices]:
        """Yield all draws of a step, in pieces that fit the processor's cache."""
        piece = AT_ONCE
        if self._data_rows:
            piece *= _LARGER_PIECES
        for first, last in cuts(0, self._step_size(position), piece):
            yield self._order[np.arange(position + first, position + last)]
