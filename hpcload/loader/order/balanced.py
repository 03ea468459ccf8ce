"""Assign each global batch so that the ranks' costs are even."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.errors import ArgumentError, amount, choice
from hpcload.kernels.balance import assign_evenly, cut_under, falling_order
from hpcload.loader.order.epoch import AssignedEpoch, Batching, MicroBatch, Order
from hpcload.loader.order.node_plans import Node
from hpcload.loader.order.per_sample import digest, per_sample
from hpcload.store.ragged import offsets_of, spread
from hpcload.store.rows import Rows
from hpcload.store.schema import Indices, Name


class Cost:
    """A loader's `cost` and `micro_batch_cost`, checked. Its `repr` is the same on all ranks."""

    def __init__(self, data: Any, cost: Any, budget: Any) -> None:
        if cost is None:
            raise ArgumentError("micro_batch_cost needs cost=, such as the name of a ragged field.")
        self.budget = None if budget is None else amount("micro_batch_cost", budget)
        self.values: Callable[[], NDArray[Any]]
        if not isinstance(cost, Name):
            values = per_sample("cost", cost, len(data))
            self.values, self._name = lambda: values, digest(values)
            return
        if not isinstance(data, Rows):
            raise ArgumentError(
                f"cost={cost!r} names a field, which only a Store has. Give numbers."
            )
        if not (info := data.schema[choice("cost", cost, data.schema)]).ragged:
            raise ArgumentError(
                f"cost names a ragged field, whose lengths it takes, but {cost!r} is {info}. "
                f"For its values give store.column({cost!r})."
            )
        self.values, self._name = lambda: data.lengths(cost), repr(cost)

    def __repr__(self) -> str:
        return f"{self._name} under {self.budget}"


class BalancedEpoch(AssignedEpoch):
    """The same global batches, in micro-batches or single samples that go to the ranks whole.

    With a `budget`, a micro-batch has samples of like cost, and costs as if all were its dearest.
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
        self._costs, self._budget = costs, budget
        self.grouped = self.grouped or budget is not None

    def _assign(self, position: int, ranks: Sequence[int]) -> list[Indices]:
        """A plan counts the batch's groups and the rank's, and then lists the rank's.

        It has where each starts in the batch, their sizes, their numbers, and the draws.
        """
        draws, micro = np.concatenate([*self._pieces(position)]), self._batching.micro
        costs = self._costs[self.samples_of(draws)].astype(np.float64)
        if self._budget is None:
            bounds = np.arange(0, len(draws) + (micro or 1), micro or 1)
            bounds[-1] = len(draws)
            loads = np.add.reduceat(costs, bounds[:-1]) if micro else costs
        else:
            falling = falling_order(costs)
            draws, costs = draws[falling], costs[falling]
            bounds = cut_under(costs, self._budget, micro or len(draws))
            loads = costs[bounds[:-1]] * np.diff(bounds)
        falling = falling_order(loads)
        takers = assign_evenly(loads[falling], self._batching.size)
        wanted = np.zeros(self._batching.size, bool)
        wanted[ranks] = True
        ours = np.flatnonzero(wanted[takers])
        groups, takers, plans = falling[ours], takers[ours], []
        for rank in ranks:
            mine = np.sort(groups[takers == rank])
            starts, sizes = bounds[mine], bounds[mine + 1] - bounds[mine]
            kept = len(mine) if self.grouped else min(len(mine), 1)  # only the first is asked for
            share = draws[spread(starts, sizes)]
            groups_kept = starts[:kept], sizes[:kept], mine[:kept]
            plans.append(np.concatenate([[len(loads), kept], *groups_kept, share]))
        return plans

    def draws(self, position: int) -> Indices:
        plan = self._plan(position)
        return plan[2 + 3 * plan[1] :]

    def count_micro_batches(self, position: int) -> int:
        return int(self._plan(position)[0]) if self.grouped else 0

    def micro_batches(self, position: int, count: int) -> list[MicroBatch]:
        plan = self._plan(position)
        starts, sizes, numbers = plan[2 : 2 + 3 * plan[1]].reshape(3, plan[1])
        if not self.grouped:
            return [MicroBatch(0, count, position + int(starts[0]), 0)] if len(starts) else []
        if count != sizes.sum():
            raise ArgumentError(
                f"micro_batches takes the batch just delivered, of {sizes.sum():,} rows, not one "
                f"of {count:,}."
            )
        bounds = itertools.pairwise(offsets_of(sizes).tolist())
        groups = zip(bounds, starts.tolist(), numbers.tolist(), strict=True)
        return [MicroBatch(*rows, position + start, number) for rows, start, number in groups]
