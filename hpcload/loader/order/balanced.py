"""Assign each global batch so that the ranks' costs are even."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.errors import ArgumentError, amount, choice
from hpcload.kernels.balance import assign_evenly, cut_under
from hpcload.loader.order.epoch import Batching, Epoch, MicroBatch, Order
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


class BalancedEpoch(Epoch):
    """The same global batches, in micro-batches or single samples that go to the ranks whole.

    With a `budget`, a micro-batch has samples of like cost, and costs as if all were its dearest.
    """

    def __init__(
        self,
        order: Order,
        batching: Batching,
        start: int,
        rows: int,
        costs: NDArray[Any],
        budget: float | None,
    ) -> None:
        super().__init__(order, batching, start, rows)
        self._costs, self._budget = costs, budget
        self.grouped = self.grouped or budget is not None

    def _assign(self, position: int) -> tuple[Indices, Indices, Indices]:
        """Return the global batch in groups, and where this rank's start, and their sizes."""
        draws = self._order[np.arange(position, min(position + self.stride, self._length))]
        costs, micro = self._costs[self.samples_of(draws)].astype(np.float64), self._batching.micro
        if self._budget is None:
            bounds = np.append(np.arange(0, len(draws), micro or 1), len(draws))
            loads = np.add.reduceat(costs, bounds[:-1])
        else:
            falling = np.argsort(-costs, kind="stable")
            draws, costs = draws[falling], costs[falling]
            bounds = cut_under(costs, self._budget, micro or len(draws))
            loads = costs[bounds[:-1]] * np.diff(bounds)
        falling = np.argsort(-loads, kind="stable")
        ranks = assign_evenly(loads[falling], self._batching.size)
        mine = np.sort(falling[ranks == self._batching.rank])
        return draws, bounds[mine], bounds[mine + 1] - bounds[mine]

    def draws(self, position: int) -> Indices:
        draws, starts, sizes = self._assign(position)
        return draws[spread(starts, sizes)]

    def micro_batches(self, position: int, count: int) -> list[MicroBatch]:
        _, starts, sizes = self._assign(position)
        if not self.grouped:
            return [MicroBatch(0, count, position + int(starts[0]))] if len(starts) else []
        if count != sizes.sum():
            raise ArgumentError(
                f"micro_batches takes the batch just delivered, of {sizes.sum():,} rows, not one "
                f"of {count:,}."
            )
        bounds = itertools.pairwise(offsets_of(sizes).tolist())
        return [MicroBatch(*b, position + k) for b, k in zip(bounds, starts.tolist(), strict=True)]
