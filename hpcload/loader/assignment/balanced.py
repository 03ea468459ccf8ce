"""Assign each global batch so that the ranks' costs are even."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpcload.errors import ArgumentError
from hpcload.kernels.balance import assign_evenly, cut_under, falling_order
from hpcload.loader.assignment.assigned import AssignedEpoch
from hpcload.loader.assignment.epoch import MicroBatch
from hpcload.loader.assignment.node_plans import Node
from hpcload.loader.batching import Batching
from hpcload.loader.orders.order import Order
from hpcload.store.ragged import offsets_of, spread
from hpcload.store.schema import Indices


class _Groups(NamedTuple):
    """A global batch in groups that go to a rank whole: micro-batches, or else single samples."""

    draws: Indices
    bounds: Indices  # where each group starts among the draws, and where the last ends
    costs: NDArray[np.float64]  # of each group


class _Share(NamedTuple):
    """A rank's groups of one step. Packed, it is the plan that `AssignedEpoch` passes around."""

    groups_of_all_ranks: int
    starts: Indices  # of each group, in the global batch
    sizes: Indices
    numbers: Indices
    draws: Indices

    def pack(self) -> Indices:
        counts = [self.groups_of_all_ranks, len(self.starts)]
        return np.concatenate([counts, self.starts, self.sizes, self.numbers, self.draws])

    @classmethod
    def unpack(cls, plan: Indices) -> "_Share":
        groups = int(plan[1])
        draws_start = 2 + 3 * groups
        starts, sizes, numbers = plan[2:draws_start].reshape(3, groups)
        return cls(int(plan[0]), starts, sizes, numbers, plan[draws_start:])


class BalancedEpoch(AssignedEpoch):
    """The costliest group goes first, each to the rank with the least cost so far.

    With a `budget`, a micro-batch holds samples of similar cost. It is charged as if all cost as
    much as its costliest, since that is what padding does.
    """

    _WORDS = 5

    def __init__(
        self,
        order: Order,
        batching: Batching,
        start: int,
        rows: int,
        costs: NDArray[Any],
        budget: float | None,
        node: Node | None = None,
    ) -> None:
        super().__init__(order, batching, start, rows, node)
        self._costs = costs
        self._budget = budget
        if budget is not None:
            self.grouped = True

    def _group(self, position: int) -> _Groups:
        draws = np.concatenate(list(self._pieces(position)))
        costs = self._costs[self.samples_of(draws)].astype(np.float64)
        micro = self._batching.micro
        if self._budget is not None:
            by_cost = falling_order(costs)
            costs = costs[by_cost]
            bounds = cut_under(costs, self._budget, micro or len(draws))
            return _Groups(draws[by_cost], bounds, costs[bounds[:-1]] * np.diff(bounds))
        if micro is None:
            return _Groups(draws, np.arange(len(draws) + 1), costs)
        bounds = np.append(np.arange(0, len(draws), micro), len(draws))
        return _Groups(draws, bounds, np.add.reduceat(costs, bounds[:-1]))

    def _assign(self, position: int, ranks: Sequence[int]) -> list[Indices]:
        groups = self._group(position)
        by_cost = falling_order(groups.costs)
        takers = assign_evenly(groups.costs[by_cost], self._batching.size)
        # Set the other nodes' groups aside once, so that no rank searches all of them.
        is_wanted = np.zeros(self._batching.size, bool)
        is_wanted[ranks] = True
        wanted = np.flatnonzero(is_wanted[takers])
        numbers = by_cost[wanted]
        takers = takers[wanted]
        return [self._share(groups, np.sort(numbers[takers == rank])).pack() for rank in ranks]

    def _share(self, groups: _Groups, numbers: Indices) -> _Share:
        starts = groups.bounds[numbers]
        sizes = groups.bounds[numbers + 1] - starts
        draws = groups.draws[spread(starts, sizes)]
        listed = len(numbers) if self.grouped else 1  # `micro_batches` needs no more
        return _Share(len(groups.costs), starts[:listed], sizes[:listed], numbers[:listed], draws)

    def draws(self, position: int) -> Indices:
        return _Share.unpack(self._plan(position)).draws

    def count_micro_batches(self, position: int) -> int:
        if not self.grouped:
            return 0
        return _Share.unpack(self._plan(position)).groups_of_all_ranks

    def micro_batches(self, position: int, count: int) -> list[MicroBatch]:
        share = _Share.unpack(self._plan(position))
        places = (position + share.starts).tolist()
        if not self.grouped:
            return [MicroBatch(0, count, place, 0) for place in places]
        if count != len(share.draws):
            raise ArgumentError(
                f"micro_batches takes the batch just delivered, of {len(share.draws):,} rows, not "
                f"one of {count:,}."
            )
        bounds = offsets_of(share.sizes).tolist()
        return [
            MicroBatch(bounds[k], bounds[k + 1], places[k], number)
            for k, number in enumerate(share.numbers.tolist())
        ]
